"""What our commands did to a model, as its config.json stores it, and the fingerprints of the rows that it learned."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np

from tokenization.model_files import MODEL_MARKER, TRAINING_ROWS_FILE, damaged, find_file

from .config import Config

FORMAT_VERSION = 4
PROVENANCE = "roberta_repro"  # The field of the config.

# | | outer whitespace | <s> or [SEP] in a text | markers such as [E1], a pair's layout, token types, the cut side |
# | library | is kept | is a control token | are the tokenizer's |
# | ours | is stripped | is text | are the tokenizer's |
# | roberta | is stripped | is text | are RoBERTa's: markers are text, and the end is cut |
Rules = Literal["library", "ours", "roberta"]


@dataclass(frozen=True)
class Provenance:
    """The defaults are for a model that was made elsewhere."""

    rules: Rules = "library"  # By which it reads a text.
    has_template: bool = False  # Whether its tokenizer puts a few-shot template around each text.
    pooling_layer: int | None = None  # The number of a last layer that only takes the mean of the tokens.
    has_fixed_head: bool = False  # Whether its head was fitted before training, and is too steep to be trained.
    has_long_word_vectors: bool = False  # As the fast recipe's are, which hardly move at the usual rate.
    training_rows: int = 0  # How many fingerprints its `TRAINING_ROWS_FILE` has.
    has_unrecorded_rows: bool = False  # Whether we also trained it on rows of which we have no fingerprints.

    @classmethod
    def of_stored(cls, name: str, stored: Any) -> Self:
        if not isinstance(stored, dict):
            raise damaged(name, MODEL_MARKER, f"{PROVENANCE} is no object")
        facts = {key: value for key, value in stored.items() if key != "format_version"}
        types = {part.name: part.type for part in fields(cls)}
        for key, value in facts.items():
            kind: Any = types.get(key, ())
            if not (value in get_args(Rules) if key == "rules" else isinstance(value, kind)):
                raise damaged(name, MODEL_MARKER, f"{PROVENANCE} has the {key} {value!r:.60}")
        return cls(**facts)

    def as_stored(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def store_provenance(config: Config, provenance: Provenance) -> None:
    setattr(config, PROVENANCE, provenance.as_stored())


def write_fingerprints(folder: Path, fingerprints: Collection[int]) -> None:
    """They are sorted, so they keep nothing of the rows' order or labels."""
    if fingerprints:
        np.save(folder / TRAINING_ROWS_FILE, np.array(sorted(fingerprints), "<u8"))


def read_fingerprints(name: str) -> frozenset[int]:
    if not (file := find_file(name, TRAINING_ROWS_FILE)):
        return frozenset()
    try:
        return frozenset(np.load(file).astype("<u8").ravel().tolist())
    except (ValueError, EOFError, TypeError):
        raise damaged(name, TRAINING_ROWS_FILE, "it is no array of numbers") from None
