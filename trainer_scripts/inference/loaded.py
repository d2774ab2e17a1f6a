"""What `Predictor`, `Embedder` and `MaskedLM` share: a model that threads can call, and processes load again."""

import functools
from pathlib import Path
from typing import Any, ClassVar, Self

from ..settings import LoadSettings
from ..tasks.shared.encoding import TextEncoder
from .engine import Engine
from .torch_engine import TorchEngine, device_for


class LoadedModel:
    """Making one checks all that it can without the weights, which are loaded when they are first needed."""

    head: ClassVar[str | None] = None  # The head to load. None is the checkpoint's own.
    encoder: TextEncoder

    def __init__(self, settings: LoadSettings) -> None:
        self.name, self.precision = settings.model, settings.precision
        self.device = device_for(settings.device, settings.precision)
        folder = Path(self.name)
        self._settings = vars(settings) | {"model": str(folder.resolve()) if folder.is_dir() else self.name}
        # So that `datasets` does not take a model that was trained again for the one in its cache.
        self._version = [file.stat().st_mtime_ns for file in sorted(folder.glob("*.safetensors"))]

    @functools.cached_property
    def engine(self) -> Engine:
        return TorchEngine.load(self.name, self.head, self.device, self.precision)

    def load(self) -> Self:
        """Load the weights now."""
        _ = self.engine
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded_again, (type(self), self._settings, self._version)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, device={str(self.device)!r}, precision={self.precision!r})"


def _loaded_again(kind: Any, settings: dict[str, Any], _version: list[int]) -> LoadedModel:
    loaded: LoadedModel = kind.from_pretrained(**settings)
    return loaded
