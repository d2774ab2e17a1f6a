"""What `Predictor`, `Embedder` and `MaskedLM` share: the choice of an engine, and loading again in another process."""

import functools
import os
from pathlib import Path
from typing import Any, ClassVar, Self

import roberta_kernels
from roberta_kernels.model import why_unfit
from tokenization.errors import InputError, needs_full_install

from ..checkpoints.config import INT8_TYPE, read_config
from ..checkpoints.heads import head_of
from ..checkpoints.provenance import check_int8_version
from ..checkpoints.shapes import checked_weights
from ..checkpoints.weights import is_pickled, read_weights, weight_files
from ..machine import may_have_accelerator, why_no_compiled_kernels
from ..settings import LoadSettings
from ..tasks.shared.encoding import TextEncoder
from .engine import Engine
from .native_engine import NativeEngine

FORCED_SET = "ROBERTA_REPRO_KERNELS"  # Any set but `native` is one of the torch engine's.


class LoadedModel:
    """Making one checks all that it can without the weights, which are loaded when they are first needed."""

    head: ClassVar[str | None] = None  # The head to load. None is the checkpoint's own.
    encoder: TextEncoder

    def __init__(self, settings: LoadSettings) -> None:
        self.name, self.config = settings.model, read_config(settings.model)
        self.precision = self._precision_for(settings.precision)
        self.device = self._device_for(settings.device or ("cpu" if self.precision == "int8" else None))
        folder = Path(self.name)
        self._settings = vars(settings) | {"model": str(folder.resolve()) if folder.is_dir() else self.name}
        # So that `datasets` does not take a model that was trained again for the one in its cache.
        self._version = [file.stat().st_mtime_ns for file in sorted(folder.glob("*.safetensors"))]

    @functools.cached_property
    def engine(self) -> Engine:
        name, config = self.name, self.config
        head, files = self.head or head_of(name, config), weight_files(name, config)
        if not is_pickled(files[0]):
            stored = read_weights(name, files)
            stored.arrays = checked_weights(name, stored.arrays, config, head)  # Also for torch's sake.
            if self.device == "cpu" and not self._why_torch():
                return NativeEngine(name, stored, config, head, self.precision)
        with needs_full_install(f"{name}, whose weights are a pickle and not safetensors,"):
            from .torch_engine import TorchEngine
        return TorchEngine.load(name, config, head, self.device, self.precision)

    def load(self) -> Self:
        """Load the weights now."""
        _ = self.engine
        return self

    def _precision_for(self, asked: str | None) -> str:
        if self.config.model_type != INT8_TYPE:
            return asked or "fp32"
        check_int8_version(self.name, self.config)
        if asked not in (None, "int8"):
            raise InputError(
                f"{self.name} is stored in int8, so it cannot run in {asked}. Leave `precision` out, or use the model "
                "that it was exported from."
            )
        return "int8"

    def _device_for(self, asked: str | None) -> str:
        """The device to run on. torch is asked only if it might be the one to run the model."""
        why_torch = self._why_torch()
        if not why_torch and (str(asked) == "cpu" or (asked is None and not may_have_accelerator())):
            return "cpu"
        with needs_full_install(f"{why_torch} So this" if why_torch else f"`device` {asked}"):
            from .torch_engine import device_for
        # Without the kernels, a model that is stored in int8 is widened again.
        runs_in_torch = why_torch and self.config.model_type == INT8_TYPE and str(asked) == "cpu"
        return str(device_for(asked, "fp32" if runs_in_torch else self.precision))

    def _why_torch(self) -> str:
        """Why the native engine cannot run this model on the CPU. It is empty if it can."""
        if missing := why_no_compiled_kernels():
            return missing
        if (forced := os.environ.get(FORCED_SET)) and forced != "native":
            return f"{FORCED_SET} is {forced!r}."
        unfit = why_unfit(roberta_kernels.load(), self.config)
        return unfit and f"The compiled kernels cannot run {self.name}, since {unfit}."

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded_again, (type(self), self._settings, self._version)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, device={self.device!r}, precision={self.precision!r})"


def _loaded_again(kind: Any, settings: dict[str, Any], _version: list[int]) -> LoadedModel:
    loaded: LoadedModel = kind.from_pretrained(**settings)
    return loaded
