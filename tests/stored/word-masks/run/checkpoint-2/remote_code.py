"""What a checkpoint carries so that it loads without this package: our code, and the `auto_map` that names it."""

import os
from pathlib import Path

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from .configuration import RobertaReproConfig

AUTO_CLASSES = {
    "AutoModel": "RobertaReproModel",
    "AutoModelForMaskedLM": "RobertaReproForMaskedLM",
    "AutoModelForSequenceClassification": "RobertaReproForSequenceClassification",
    "AutoModelForTokenClassification": "RobertaReproForTokenClassification",
    "AutoModelForQuestionAnswering": "RobertaReproForQuestionAnswering",
    "AutoModelForMultipleChoice": "RobertaReproForMultipleChoice",
}
CONFIG_ENTRY = {"AutoConfig": "configuration.RobertaReproConfig"}
MODEL_ENTRIES = {auto_class: f"modeling.{name}" for auto_class, name in AUTO_CLASSES.items()}


def prepare_to_save(model: PreTrainedModel, base: type, folder: str | os.PathLike[str], writes: bool) -> None:
    """Transformers copies the file of a registered class, and lists that class alone. `base` is in our models' file."""
    config, is_registered = model.config, model._auto_class is not None
    if is_registered and type(model).__module__ == base.__module__:
        config.auto_map = CONFIG_ENTRY | MODEL_ENTRIES
        return
    listed = getattr(config, "auto_map", None) or {}
    theirs = {name: code for name, code in listed.items() if code != (CONFIG_ENTRY | MODEL_ENTRIES).get(name)}
    if config.model_type != RobertaReproConfig.model_type:
        if listed:
            config.auto_map = theirs
        return
    # The file of a registered subclass may have the name of ours.
    config.auto_map = CONFIG_ENTRY | theirs if is_registered else CONFIG_ENTRY | MODEL_ENTRIES
    if writes:
        Path(folder).mkdir(parents=True, exist_ok=True)
        custom_object_save(RobertaReproConfig if is_registered else base, folder)


def is_our_code(name: str) -> bool:
    return name.endswith(".py") and Path(__file__).with_name(name).exists()
