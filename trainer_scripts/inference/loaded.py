"""What `Predictor`, `Embedder` and `MaskedLM` share: a frozen model that threads can call, and processes load again."""

import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import PreTrainedModel

from modeling_roberta_repro.freezing import DTYPES, check_can_freeze
from tokenization.errors import InputError

from ..checkpoints.loading import load_model
from ..hardware import choose_device, warn_of_missing_kernels
from ..isolation import quiet
from ..settings import Place, place, setting
from ..tasks.shared.encoding import TextEncoder

log = logging.getLogger(__name__)

MOST_NAMED = 10


class Loaded:
    head: ClassVar[str | None] = None
    encoder: TextEncoder

    def __init__(self, model: Place, device: str | None = None, precision: str | None = None, **options: Any) -> None:
        """Checks all that it can without the weights, which are loaded when they are first needed."""
        self.name, self.precision = place("model", model), setting("precision", precision) or "fp32"
        self._options = {"device": device, "precision": precision, **options}
        self.device = choose_device(device or ("cpu" if precision == "int8" else None))
        try:
            check_can_freeze(self.precision, self.device)
        except ValueError as error:
            raise InputError(f"`precision` {error}") from None
        folder = Path(self.name)
        self._whole_name = str(folder.resolve()) if folder.is_dir() else self.name
        # So that `datasets` does not take a model that was trained again for the one in its cache.
        self._version = [file.stat().st_mtime_ns for file in sorted(folder.glob("*.safetensors"))]

    @classmethod
    def from_pretrained(
        cls, model: Place, *, device: str | None = None, precision: str | None = None, **options: Any
    ) -> Self:
        """Load a folder or a Hub name, in the `precision` "fp32" (the default), "bf16" or "int8"."""
        with quiet():
            loaded = cls(model, device, precision, **options)
        loaded.model.eval()
        return loaded

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        warn_of_missing_kernels(self.device)
        with quiet():
            options = {"add_pooling_layer": False} if self.head == "Model" else {}
            model = load_model(self.name, self.head, dtype=DTYPES[self.precision], padding_free=True, **options)
        return model.to(self.device).freeze_for_inference(self.precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded_again, (type(self), self._whole_name, self._options, self._version)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, device={str(self.device)!r}, precision={self.precision!r})"


def _loaded_again(kind: type[Loaded], name: str, options: dict[str, Any], _version: list[int]) -> Loaded:
    return kind.from_pretrained(name, **options)


def marked(flags: Iterable[bool]) -> list[int]:
    """The positions of those that are true."""
    return [position for position, flag in enumerate(flags) if flag]


def warn_of_blanks(inputs: list[Any]) -> None:
    if blank := marked(texts is None for texts in inputs):
        log.warning(f"{len(blank):,} row(s) have no text, the first at position {blank[0]}. They keep their place.")


def warn_of_truncation(positions: Sequence[int], total: int, encoder: TextEncoder, windows_would_help: bool) -> None:
    if positions:
        remedy = " Give `windows` to read them whole." if windows_would_help else ""
        which = ", ".join(map(str, positions[:MOST_NAMED])) + (" and more" if len(positions) > MOST_NAMED else "")
        log.warning(
            f"{len(positions):,} of {total:,} inputs were truncated to fit {encoder.max_length} tokens, at position(s) "
            f"{which}.{remedy}"
        )
