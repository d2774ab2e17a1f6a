"""What the two kinds of student share: one is cut from the teacher, and the other is a small pretrained model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoints.provenance import Provenance
from ..runs.batches import Sequences
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.task import Encoded
from .adapters import ModelAdapter
from .data import Batch, Texts

TEMPERATURE = 2.0


# From the student's outputs for a batch to the sum over its examples, so that a step is the same however it is split.
Loss = Callable[[Tensor, Batch], Tensor]


class Finished(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    provenance: Provenance
    training_rows: frozenset[int]


class Student(ABC):
    config: PreTrainedConfig  # Of the model that it starts from.
    encoder: TextEncoder
    kept_layers: list[int]  # The teacher's that it starts from, counted from 0.
    digest: str | None = None  # Of the weights that it starts from, unless those are the teacher's.
    learns: bool = True  # Otherwise it is the whole teacher, and is only trimmed.
    needs_logits_alone: bool = False

    @abstractmethod
    def encode(self, item: Any) -> Encoded: ...

    @abstractmethod
    def learning_rate(self, texts: Texts) -> float: ...

    @abstractmethod
    def described(self) -> dict[str, Any]:
        """What it is, for the plan that is printed."""

    @abstractmethod
    def new_model(self, seed: int) -> PreTrainedModel: ...

    @abstractmethod
    def learning_part(self, model: PreTrainedModel) -> PreTrainedModel:
        """What `Trainer` gets of the model, and what a checkpoint holds."""

    @abstractmethod
    def outputs(self, model: PreTrainedModel, sequences: Sequences) -> Tensor:
        """What is compared with the teacher's."""

    @abstractmethod
    def loss(self, model: PreTrainedModel, teacher: ModelAdapter, texts: Texts, sample: Batch, repeats: bool) -> Loss:
        """`repeats` says whether the run comes to the same examples again."""

    @abstractmethod
    def finish(self, model: PreTrainedModel, texts: Texts, scratch: Path) -> Finished:
        """Make the trained model ready to be saved."""


def softened_divergence(true: Tensor, given: Tensor) -> Tensor:
    """The summed Kullback-Leibler divergence between rows of logits, at a raised temperature (Hinton et al., 2015)."""
    true, given = ((logits / TEMPERATURE).log_softmax(1) for logits in (true, given))
    return functional.kl_div(given, true, reduction="sum", log_target=True) * TEMPERATURE**2
