"""The models' base class: first weights, freezing, and saving with the code that loads a checkpoint anywhere."""

import copy
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ModelOutput

from .configuration import RobertaReproConfig
from .families import FAMILIES, Family, family_of, stock_fields
from .freezing import freeze, is_frozen
from .frozen_linear import refuse_frozen
from .inputs import logger
from .kernels import MISSING
from .layers import Embeddings, LanguageModelHead

AUTO_CLASSES = {
    "AutoModel": "RobertaReproModel",
    "AutoModelForMaskedLM": "RobertaReproForMaskedLM",
    "AutoModelForSequenceClassification": "RobertaReproForSequenceClassification",
    "AutoModelForTokenClassification": "RobertaReproForTokenClassification",
    "AutoModelForQuestionAnswering": "RobertaReproForQuestionAnswering",
    "AutoModelForMultipleChoice": "RobertaReproForMultipleChoice",
}
CONFIG_ENTRY = {"AutoConfig": "configuration.RobertaReproConfig"}
OUR_FIELDS = ("model_type", "architectures", "auto_map", "sparse_prediction", "padding_free", "encoder_family")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
MODEL_ENTRIES = {auto_class: f"modeling.{name}" for auto_class, name in AUTO_CLASSES.items()}


class RobertaReproPreTrainedModel(PreTrainedModel):
    """What the encoder and the five heads share."""

    config: RobertaReproConfig
    base_model_prefix = "roberta"
    _auto_class: str | None = None
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _no_split_modules = ["Embeddings", "EncoderLayer"]
    # Official checkpoints hold these whether or not the loaded head uses them.
    _keys_to_ignore_on_load_unexpected = [r"embeddings\.position_ids$", r"(^|\.)pooler\.", r"^lm_head\."]
    _keys_to_ignore_on_load_unexpected += [
        f"^{start}" for family in FAMILIES.values() for start in family.unused_weights
    ]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Like a subclass of stock's, a user's is no remote code until they register it.
        if "_auto_class" not in vars(cls) and cls._auto_class is not None:
            cls._auto_class = None

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LanguageModelHead):
            initialization.zeros_(module.bias)
        elif isinstance(module, Embeddings):
            initialization.copy_(module.position_ids, torch.arange(module.position_ids.shape[-1])[None])
            initialization.zeros_(module.token_type_ids)

    def freeze_for_inference(self, precision: str = "fp32") -> Self:
        """Repack the encoder's weights, in place, for the fastest inference, and return the model.

        This cannot be undone: a frozen model cannot be trained, saved, copied, compiled or moved.

        Args:
            precision: "fp32", "bf16", "int16" or "int8". The last two run on a CPU alone.
        """
        freeze(self, precision)
        return self

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        info_wanted = kwargs.pop("output_loading_info", False)
        if (family := _stored_family(pretrained_model_name_or_path, kwargs)).names:
            kwargs["key_mapping"] = _key_mapping(family, _head_of(cls)) | (kwargs.get("key_mapping") or {})
        model, info = super().from_pretrained(pretrained_model_name_or_path, *args, output_loading_info=True, **kwargs)
        # Only the bare encoder has weights under this name.
        if any(key.startswith("pooler.") for key in info["missing_keys"]):
            logger.warning(
                f"{pretrained_model_name_or_path} holds no pooler, so pooler_output is random until you train it. "
                "Use last_hidden_state, and pass add_pooling_layer=False to leave the pooler out."
            )
        for reason in MISSING if model.device.type == "cpu" else ():
            logger.warning_once(reason)
        return (model, info) if info_wanted else model

    def train(self, mode: bool = True) -> Self:
        if mode and is_frozen(self):
            refuse_frozen("be trained")
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Refuse to change a frozen model's device or dtype. Every such change comes through here."""
        if is_frozen(self):
            before = next(self.parameters()).new_empty(0)
            if ((after := fn(before)).device, after.dtype) != (before.device, before.dtype):
                refuse_frozen("change its device or dtype")
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if is_frozen(self):
            refuse_frozen("take new weights")
        family, head = family_of(self.config), _head_of(type(self))
        if family.names and not prefix:  # `Trainer` resumes from a saved file's own names.
            state_dict.update({family.our_name(key, head): state_dict.pop(key) for key in list(state_dict)})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if is_frozen(self):
            refuse_frozen("be saved")
        if family_of(self.config).names:
            return _save_as_own_type(self, save_directory, *args, **kwargs)
        prepare_to_save(self, save_directory, kwargs.get("is_main_process", True))
        super().save_pretrained(save_directory, *args, **kwargs)
        return None

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        """The files that `push_to_hub=True` takes for old and skips. Our code is left out, so that it is uploaded."""
        return {name: at for name, at in super()._get_files_timestamps(working_dir).items() if not is_our_code(name)}

    def _returned(self, output: ModelOutput, options: dict[str, Any]) -> Any:
        """The output in the form that the caller asked for. A frozen model's loss explains why it has no gradient."""
        loss = getattr(output, "loss", None)
        if loss is not None and not loss.requires_grad and torch.is_grad_enabled() and is_frozen(self):
            loss.backward = lambda *_, **__: refuse_frozen("give gradients")
        return output if option(self.config, "return_dict", options) else output.to_tuple()


def prepare_to_save(model: PreTrainedModel, folder: str | os.PathLike[str], writes: bool) -> None:
    """Put our code and its `auto_map` into the checkpoint. Transformers would list only the saved class."""
    base = sys.modules[f"{__package__}.modeling"].RobertaReproModel  # That file imports this one.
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


def stock_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config as one of Transformers' own, of the model's family."""
    family = family_of(config)
    fields = {name: value for name, value in config.to_dict().items() if name not in OUR_FIELDS}
    return getattr(transformers, f"{family.class_prefix}Config")(**stock_fields(fields, family))


def _head_of(kind: type) -> str:
    """The name of the class of ours that `kind` is, or is made from."""
    return next((base.__name__ for base in kind.__mro__ if base.__name__ in AUTO_CLASSES.values()), "")


def _stored_family(name: Any, options: dict[str, Any]) -> Family:
    if isinstance(config := options.get("config"), PreTrainedConfig):
        return family_of(config)
    fields: dict[str, Any] = {}
    with suppress(OSError):  # Loading the model says what is wrong.
        hub = {option: options[option] for option in HUB_OPTIONS if option in options}
        fields = RobertaReproConfig.get_config_dict(config or name, **hub)[0]
    return FAMILIES[fields.get("encoder_family", "roberta")]


def _key_mapping(family: Family, head: str) -> dict[str, str]:
    mapping = {rf"\b{re.escape(theirs)}\b": ours for theirs, ours in family.renamings(head).items()}
    # The first checkpoints have TensorFlow's names, which Transformers knows only under `LayerNorm`.
    return mapping | {r"layer_norm\.gamma$": "layer_norm.weight", r"layer_norm\.beta$": "layer_norm.bias"}


def _save_as_own_type(model: PreTrainedModel, folder: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
    """Write a stock checkpoint of the model's family, through a stand-in that has stock's class name and config."""
    family, head = family_of(model.config), _head_of(type(model))
    weights = dict(kwargs.pop("state_dict", None) or model.state_dict())
    if family.stored_name("lm_head.bias", head) == "lm_head.bias":  # It stores that bias only as the decoder's.
        weights.pop("lm_head.bias", None)
    for tied, source in model.all_tied_weights_keys.items():
        if source in weights:
            weights.pop(tied, None)
    stand_in = copy.copy(model)
    stand_in.__class__ = type(head.replace("RobertaRepro", family.class_prefix), (type(model),), {})
    stand_in.config, stand_in._auto_class = stock_config(model.config), None
    kwargs["state_dict"] = {family.stored_name(key, head): weight for key, weight in weights.items()}
    PreTrainedModel.save_pretrained(stand_in, folder, *args, **kwargs | {"save_original_format": False})


def is_our_code(name: str) -> bool:
    return name.endswith(".py") and Path(__file__).with_name(name).exists()


def option(config: PreTrainedConfig, name: str, options: Mapping[str, Any]) -> Any:
    """A keyword of `forward` if it was given, and otherwise the config's field of that name."""
    given = options.get(name)
    return getattr(config, name) if given is None else given
