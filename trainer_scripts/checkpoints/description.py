"""What a model is: its head, how it reads and pools a text, and what it has learned from.

Every command asks this description, and none looks at a model's files or weights to find out.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tokenization.errors import InputError
from tokenization.model_files import HubName, commit_of, find_file
from tokenization.saved_tokenizer import SavedTokenizer, control_id

from . import older_formats, sentence_modules
from .config import Config, read_config
from .heads import head_of, task_weights, weight_shapes
from .provenance import PROVENANCE, Provenance, Rules, read_fingerprints
from .sentence_modules import SentenceModules, TextSettings
from .tokenizer import tokenizer_of

SETFIT_HEAD = "model_head.pkl"
MODEL_FILES = ("config*.json", "tokenizer*.json", "modules.json", "*.safetensors", "pytorch_model*.bin")

Stamps = dict[str, tuple[int, int]]  # For each of a folder's files, its size and when it was last written.


@dataclass(frozen=True)
class Reading:
    """How a model reads a text, beyond what its tokenizer does. The defaults are for one that we train now."""

    rules: Rules = "ours"
    text: TextSettings = TextSettings()
    has_template: bool = False


@dataclass(frozen=True)
class Description:
    """Each part is read when it is first asked for, so that a command can refuse its input before any download."""

    name: str  # A folder, or a `HubName`.
    config: Config
    commit: str | None
    stamps: Stamps

    @functools.cached_property
    def head(self) -> str:
        """The end of its class name, such as "ForSequenceClassification"."""
        return head_of(self.name, self.config)

    @functools.cached_property
    def kind(self) -> Literal["fine-tuned", "embedder", "masked-LM"]:
        if self.head not in ("Model", "ForMaskedLM"):
            return "fine-tuned"
        return "embedder" if self.head == "Model" or self.has_modules else "masked-LM"

    @property
    def has_language_head(self) -> bool:
        return "lm_head.dense.weight" in weight_shapes(self.name, self.config)

    @property
    def has_task_weights(self) -> bool:
        """Whether it was trained for any task, even one that cannot be run here."""
        return self.is_setfit or bool(task_weights(weight_shapes(self.name, self.config)))

    @property
    def stored_task(self) -> dict[str, Any]:
        """What `finetune` stored of its task. It is empty for a model that was fine-tuned elsewhere."""
        return older_formats.stored_task(self.config)

    @functools.cached_property
    def tokenizer(self) -> SavedTokenizer:
        return tokenizer_of(self.name, self.config)

    @property
    def end_tokens(self) -> tuple[int, int]:
        """The ids that open and close a text. int8 is calibrated with them."""
        return control_id(self.tokenizer, "cls"), control_id(self.tokenizer, "sep")

    @functools.cached_property
    def provenance(self) -> Provenance:
        if hasattr(self.config, PROVENANCE):
            found = Provenance.of_stored(self.name, getattr(self.config, PROVENANCE))
        else:
            found = older_formats.older_provenance(self.name, self.config, lambda: self.tokenizer)
        # Other programs keep the config's fields as they are when they change a model.
        if found.pooling_layer != self.config.num_hidden_layers - 1:
            found = replace(found, pooling_layer=None)
        if found.rules != "library" and (self.has_modules or (self.kind == "fine-tuned" and not self.stored_task)):
            found = replace(found, rules="library")
        return found

    @functools.cached_property
    def reading(self) -> Reading:
        return Reading(self.provenance.rules, sentence_modules.text_settings(self.name), self.provenance.has_template)

    @property
    def depth(self) -> int:
        """Its layers, without one that only pools."""
        return int(self.config.num_hidden_layers) - (self.provenance.pooling_layer is not None)

    @functools.cached_property
    def has_modules(self) -> bool:
        """Whether sentence-transformers saved it."""
        return sentence_modules.has_modules(self.name)

    @functools.cached_property
    def modules(self) -> SentenceModules:
        return sentence_modules.load_modules(self.name)

    @property
    def poolings(self) -> list[str]:
        """How it was trained to make one vector of a text's states. The list is empty if it was not."""
        return sentence_modules.saved_poolings(self.name) if self.provenance.pooling_layer is None else ["mean"]

    @functools.cached_property
    def cross_encoder(self) -> sentence_modules.CrossEncoding:
        return sentence_modules.cross_encoding(self.name, self.config)

    @property
    def is_setfit(self) -> bool:
        return self.has_modules and find_file(self.name, SETFIT_HEAD) is not None

    @functools.cached_property
    def training_rows(self) -> frozenset[int]:
        """The fingerprints of the rows that we trained it on, or the models that it was made from."""
        return read_fingerprints(self.name) if self.provenance.training_rows else frozenset()

    @property
    def has_unrecorded_rows(self) -> bool:
        return self.provenance.has_unrecorded_rows or len(self.training_rows) < self.provenance.training_rows

    def after_learning(self, fingerprints: Collection[int]) -> tuple[Provenance, frozenset[int]]:
        """The provenance and the training rows of a model that is made from this one, and learns these rows too."""
        rows = self.training_rows.union(fingerprints)
        return replace(self.provenance, training_rows=len(rows), has_unrecorded_rows=self.has_unrecorded_rows), rows

    def check_has_no_other_head(self) -> None:
        """For a command that runs or copies the whole model, and so would lose a head that lies beside its weights."""
        if self.has_modules and self.kind != "fine-tuned":
            sentence_modules.check_head_is_not_in_modules(self.name)
        if self.is_setfit:
            raise InputError(
                f"{self.name} is a SetFit model, whose head in {SETFIT_HEAD} cannot be run or copied here. Use it with "
                "SetFit, or use only its encoder, to embed or to fine-tune."
            )

    def check_unchanged(self) -> None:
        if self.commit is None and _stamps(self.name) != self.stamps:
            raise changed_model(self.name)


def describe(name: str) -> Description:
    """The description of a folder or of a Hub repository."""
    if not isinstance(name, HubName) and not Path(name).is_dir():
        name = HubName(name)
    stamps = _stamps(name)
    config = read_config(name)
    older_formats.check_is_not_newer(name, config)
    return Description(name, config, commit_of(name), stamps)


def changed_model(name: str) -> InputError:
    return InputError(f"The files of {name} have changed since it was loaded. Load it again.")


def _stamps(name: str) -> Stamps:
    files = sorted(file for pattern in MODEL_FILES for file in Path(name).glob(pattern) if file.is_file())
    return {file.name: (file.stat().st_size, file.stat().st_mtime_ns) for file in files}
