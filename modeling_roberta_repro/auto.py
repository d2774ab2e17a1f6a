"""Registration with the Auto classes, under our model type and, on request, under stock's.

The classes with stock's names, such as `RobertaForMaskedLM`, are attributes of this module so that pickle finds them.
"""

from types import TracebackType
from typing import Any, Self

import transformers
from transformers import (
    AutoConfig,
    AutoTokenizer,
    CamembertConfig,
    PreTrainedConfig,
    RobertaConfig,
    RobertaTokenizer,
    XLMRobertaConfig,
)

from . import modeling
from .configuration import RobertaReproConfig
from .pretrained import AUTO_CLASSES

STOCK_CONFIGS: dict[str, type[PreTrainedConfig]] = {
    "Roberta": RobertaConfig,
    "XLMRoberta": XLMRobertaConfig,
    "Camembert": CamembertConfig,
}


def _new_encoder(self: modeling.RobertaReproPreTrainedModel, add_pooling_layer: bool = False) -> Any:
    family = next(config for config in STOCK_CONFIGS.values() if issubclass(type(self).config_class, config))
    return CLASSES[family, "AutoModel"](self.config, add_pooling_layer)


def _renamed(ours: str, family: str) -> type:
    """A subclass of one of our models that has stock's name and config, and so saves as a plain checkpoint."""
    fields = {"__module__": __name__, "config_class": STOCK_CONFIGS[family], "_new_encoder": _new_encoder}
    return type(ours.replace("RobertaRepro", family), (getattr(modeling, ours),), fields)


CLASSES = {
    (config, auto_class): _renamed(name, family)
    for family, config in STOCK_CONFIGS.items()
    for auto_class, name in AUTO_CLASSES.items()
}
globals().update({kind.__name__: kind for kind in CLASSES.values()})


def register() -> None:
    AutoConfig.register(RobertaReproConfig.model_type, RobertaReproConfig, exist_ok=True)
    AutoTokenizer.register(RobertaReproConfig, RobertaTokenizer, exist_ok=True)
    for auto_class, name in AUTO_CLASSES.items():
        getattr(transformers, auto_class).register(RobertaReproConfig, getattr(modeling, name), exist_ok=True)


class RobertaOverride:
    """What `use_for_roberta` returns: a context manager. Models that are loaded keep their class after `undo`."""

    def __init__(self) -> None:
        self._replaced: list[tuple[dict[type, Any], type, Any]] = []
        for name in AUTO_CLASSES:
            auto_class = getattr(transformers, name)
            # Transformers has no public way to take a registration back, and 5.17 ignores one for its own configs.
            registered = auto_class._model_mapping._extra_content
            for config in STOCK_CONFIGS.values():
                self._replaced.append((registered, config, registered.get(config)))
                registered[config] = CLASSES[config, name]

    def undo(self) -> None:
        """Put back whatever served these checkpoints before."""
        while self._replaced:
            registered, config, earlier = self._replaced.pop()
            registered.pop(config, None)
            if earlier is not None:
                registered[config] = earlier

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.undo()


def use_for_roberta() -> RobertaOverride:
    """Make the Auto classes load `roberta`, `xlm-roberta` and `camembert` checkpoints with our code.

    This takes effect at once. To end it, use the result in a `with` block or call its `undo()`.
    """
    return RobertaOverride()
