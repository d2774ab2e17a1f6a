"""What `Predictor`, `Embedder` and `MaskedLM` share: the choice of an engine, and loading again in another process."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from roberta_kernels.model import why_unfit
from tokenization.errors import InputError, needs_full_install

from ..checkpoints.config import INT8_TYPE, families
from ..checkpoints.description import Stamps, describe
from ..checkpoints.shapes import checked_weights
from ..checkpoints.weights import is_pickled, read_weights, weight_files
from ..machine import may_predict_on_gpu, why_no_compiled_kernels
from ..settings import LoadSettings
from ..tasks.shared.encoding import TextEncoder
from .engine import Engine
from .native_engine import NativeEngine

FORCED_SET = "ROBERTA_REPRO_KERNELS"  # Any set but `native` is one of the torch engine's.


class LoadedModel:
    """Making one checks all that it can without the weights, which are loaded when they are first needed."""

    head: ClassVar[str | None] = None  # The head to load. None is the checkpoint's own.
    encoder: TextEncoder
    # Mapped weights load at once and are shared between processes, but do not outlast a change to their file.
    copies_weights = False

    def __init__(self, settings: LoadSettings) -> None:
        self.description = describe(settings.model)
        self.name, self.config = self.description.name, self.description.config
        self.precision = self._precision_for(settings.precision)
        self.device = self._device_for(settings.device or ("cpu" if self.precision.startswith("int") else None))
        # These name this very model to another process, and to the cache of `datasets`.
        commit = self.description.commit
        exact = str(self.name if commit else Path(self.name).resolve())
        self._settings = vars(settings) | {"model": exact, "revision": commit}

    @functools.cached_property
    def engine(self) -> Engine:
        engine = self._new_engine()
        self.description.check_unchanged()  # Or these weights would be read by another model's labels.
        return engine

    def load(self) -> Self:
        """Load the weights now."""
        _ = self.engine
        return self

    def _new_engine(self) -> Engine:
        model = self.description
        head, files = self.head or model.head, weight_files(model.name, model.config)
        if not is_pickled(files[0]):
            stored = read_weights(model.name, files)
            stored.arrays = checked_weights(model.name, stored.arrays, model.config, head)  # Also for torch's sake.
            if self.device == "cpu" and not self._why_torch():
                if self.copies_weights:
                    stored.copy_to_memory()
                return NativeEngine(model, stored, head, self.precision)
        with needs_full_install(f"{model.name}, whose weights are a pickle and not safetensors,"):
            from .torch_engine import TorchEngine
        return TorchEngine.load(model, head, self.device, self.precision)

    def _precision_for(self, asked: str | None) -> str:
        if self.config.model_type != INT8_TYPE:
            return asked or "fp32"
        if asked not in (None, "int8"):
            raise InputError(
                f"{self.name} is stored in int8, so it cannot run in {asked}. Leave `precision` out, or use the model "
                "that it was exported from."
            )
        return "int8"

    def _device_for(self, asked: str | None) -> str:
        """The device to run on. torch is asked only if it might be the one to run the model."""
        why_torch = self._why_torch()
        if not why_torch and (str(asked) == "cpu" or (asked is None and not may_predict_on_gpu())):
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
            return f"{FORCED_SET} is {forced!r}, which turns the compiled kernels off until you unset it."
        unfit = why_unfit(self.config, families.embedding_size(self.config))
        return unfit and f"The compiled kernels cannot run {self.name}, since {unfit}."

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded_again, (type(self), self._settings, self.description.stamps)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, device={self.device!r}, precision={self.precision!r})"


def _loaded_again(kind: Any, settings: dict[str, Any], stamps: Stamps) -> LoadedModel:
    """A model in another process. If its files are others by now, using it is an error.

    That is not raised here, since a pool of workers would wait for ever for one that fails to unpickle its job.
    """
    loaded: LoadedModel = kind(**settings)
    loaded.description = replace(loaded.description, stamps=stamps)
    return loaded
