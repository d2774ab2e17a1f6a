"""Registration with the Auto classes."""

from types import TracebackType
from typing import Any, Self

import transformers
from transformers import AutoConfig, AutoTokenizer, RobertaConfig, RobertaTokenizer

from . import modeling, plain_roberta
from .configuration import RobertaReproConfig


def register() -> None:
    AutoConfig.register(RobertaReproConfig.model_type, RobertaReproConfig, exist_ok=True)
    AutoTokenizer.register(RobertaReproConfig, RobertaTokenizer, exist_ok=True)
    for auto_class, name in modeling.AUTO_CLASSES.items():
        getattr(transformers, auto_class).register(RobertaReproConfig, getattr(modeling, name), exist_ok=True)


class RobertaOverride:
    """What `use_for_roberta` returns. Models that are already loaded keep their class after `undo`."""

    def __init__(self) -> None:
        self._replaced: list[tuple[dict[type, Any], Any]] = []
        for name, model_name in modeling.AUTO_CLASSES.items():
            auto_class = getattr(transformers, name)
            # Transformers has no public way to take a registration back.
            registered = auto_class._model_mapping._extra_content
            self._replaced.append((registered, registered.get(RobertaConfig)))
            auto_class.register(RobertaConfig, getattr(plain_roberta, model_name.replace("Repro", "")), exist_ok=True)

    def undo(self) -> None:
        """Put back whatever served `roberta` checkpoints before."""
        while self._replaced:
            registered, earlier = self._replaced.pop()
            registered.pop(RobertaConfig, None)
            if earlier is not None:
                registered[RobertaConfig] = earlier

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.undo()


def use_for_roberta() -> RobertaOverride:
    """Make the Auto classes load plain `roberta` checkpoints with our code.

    This takes effect at once. To end it, use the result in a `with` block or call its `undo()`.
    """
    return RobertaOverride()
