"""Our models under stock's names and configs, which is what makes them save as plain `roberta` and its relatives.

The classes are this module's attributes, such as `RobertaForMaskedLM` and `CamembertModel`, for pickle to find.
"""

from typing import Any

from transformers import CamembertConfig, PreTrainedConfig, RobertaConfig, XLMRobertaConfig

from . import modeling
from .remote_code import AUTO_CLASSES

FAMILIES: dict[str, type[PreTrainedConfig]] = {
    "Roberta": RobertaConfig,
    "XLMRoberta": XLMRobertaConfig,
    "Camembert": CamembertConfig,
}


def _new_encoder(self: modeling.RobertaReproPreTrainedModel, add_pooling_layer: bool = False) -> Any:
    family = next(config for config in FAMILIES.values() if issubclass(type(self).config_class, config))
    return CLASSES[family, "AutoModel"](self.config, add_pooling_layer)


def _renamed(ours: str, family: str) -> type:
    fields = {"__module__": __name__, "config_class": FAMILIES[family], "_new_encoder": _new_encoder}
    return type(ours.replace("RobertaRepro", family), (getattr(modeling, ours),), fields)


CLASSES = {
    (config, auto_class): _renamed(name, family)
    for family, config in FAMILIES.items()
    for auto_class, name in AUTO_CLASSES.items()
}
globals().update({kind.__name__: kind for kind in CLASSES.values()})
