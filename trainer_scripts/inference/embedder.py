"""A vector for each text."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config
from ..checkpoints.provenance import FINETUNING, trained_under
from ..checkpoints.sentence_modules import SentenceModules, load_modules
from ..files.columns import Columns
from ..files.in_memory import Rows
from ..settings import Place, setting
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.reader import SingleTexts, WholeTexts
from ..tasks.shared.task import Encoded
from .batching import CHUNK_ROWS, Batch, in_chunks, run_encoded
from .loaded import Loaded, marked, warn_of_blanks, warn_of_truncation


class Embedder(Loaded):
    """`from_pretrained` also takes `pooling` ("mean" or "first"), `normalize` and `windows`."""

    head = "Model"

    def __init__(
        self,
        model: Place,
        device: str | None = None,
        precision: str | None = None,
        pooling: str | None = None,
        normalize: bool = False,
        windows: bool = False,
    ) -> None:
        super().__init__(model, device, precision, pooling=pooling, normalize=normalize, windows=windows)
        config, self.normalize = load_config(self.name), normalize
        self.windows = windows or bool(getattr(config, FINETUNING, {}).get("windows"))
        self.modules = _pooling(pooling) or load_modules(self.name)
        self.encoder = TextEncoder(
            load_tokenizer(self.name), config, self.modules.text, trained_under(self.name, config)
        )

    def embed(
        self,
        rows: Rows,
        *,
        text: str | None = None,
        encoding: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        windows: bool = False,
    ) -> NDArray[np.float32]:
        """Row i belongs to row i of `rows`: a path, a Hub name, a list, a `DataFrame` or a `Dataset`.

        A row without text gets zeros.
        """
        windows = windows or self.windows
        inputs = (WholeTexts if windows else SingleTexts)(self.encoder).all_inputs(
            rows, Columns(setting("text", text)), encoding
        )
        warn_of_blanks(inputs)
        parts, truncated = [], list[bool]()
        for chunk in in_chunks(inputs or [None], CHUNK_ROWS, "Embedding"):  # With no row, the width is still needed.
            encoded = [self.encode(texts, windows) for texts in chunk]
            parts.append(self.vectors(encoded, pooling, normalize))
            truncated += [item.truncated for item in encoded]
        warn_of_truncation(marked(truncated), len(inputs), self.encoder, True)
        return np.concatenate(parts)[: len(inputs)]

    def encode(self, inputs: list[str] | None, windows: bool = False) -> Encoded:
        """A row without text has no sequence, and gets a vector of zeros."""
        if inputs is None:
            return Encoded([])
        return Encoded(*self.encoder.sequences(inputs[0], whole=windows or self.windows))

    def vectors(
        self, encoded: Sequence[Encoded], pooling: str | None = None, normalize: bool | None = None
    ) -> NDArray[np.float32]:
        modules = _pooling(pooling) or self.modules
        filled = [number for number, item in enumerate(encoded) if item.sequences]
        items = [encoded[number] for number in filled] or [
            self.encode([""])
        ]  # With no text, the width is still needed.
        found = over_windows(
            items, run_encoded(self.model, items, partial(pooled, encoder=self.encoder, modules=modules)), modules
        )
        vectors = torch.zeros(len(encoded), found.shape[1])
        vectors[filled] = found[: len(filled)]
        is_scaled = self.normalize if normalize is None else normalize
        return (functional.normalize(vectors) if is_scaled else vectors).numpy()


def pooled(model: PreTrainedModel, batch: Batch, encoder: TextEncoder, modules: SentenceModules) -> Tensor:
    states = model(
        **encoder.with_token_types(batch), _read="first" if modules.poolings == ["cls"] else None
    ).last_hidden_state
    return modules.vectors(states.float(), batch["attention_mask"])


def over_windows(encoded: Sequence[Encoded], outputs: list[list[Tensor]], modules: SentenceModules) -> Tensor:
    """A vector for each text: the mean of its windows', by their tokens."""

    def mean(item: Encoded, vectors: list[Tensor]) -> Tensor:
        tokens = torch.tensor([len(ids) for ids in item.sequences])
        vector = tokens / tokens.sum() @ torch.stack(vectors)
        return functional.normalize(vector, dim=0) if modules.steps[-1:] == [functional.normalize] else vector

    return torch.stack([mean(item, x) if x[1:] else x[0] for item, x in zip(encoded, outputs, strict=True)])


def _pooling(name: str | None) -> SentenceModules | None:
    return SentenceModules(["cls" if name == "first" else "mean"]) if setting("pooling", name) else None
