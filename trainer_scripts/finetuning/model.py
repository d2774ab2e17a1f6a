"""The model that `finetune` starts from, and the one that it ends with."""

import importlib.util
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from tokenization.errors import InputError

from ..checkpoints.loading import check_none_missing, load_config, load_weights, saved_head, weights_digest
from ..tasks.task import Task

HEAD_MODULES = ("classifier", "qa_outputs", "pooler")


def with_task_head(name: str, task: Task, seed: int) -> tuple[PreTrainedModel, str]:
    """The model, and a digest of its encoder. A head that was trained for the same labels is kept."""
    config = load_config(name)
    keeps_head = saved_head(config) == task.head and task.can_continue(config)
    keeps_head &= not task.encoder.has_template  # A few-shot head is too steep to be trained.
    config.update(task.config_fields())
    torch.manual_seed(seed)
    model, missing = load_weights(name, task.head, config=config, dtype=torch.float32, ignore_mismatched_sizes=True)
    check_none_missing(name, [key for key in missing if not _is_of_head(key)])
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and _is_of_head(path) and "pooler" not in path and not keeps_head:
            nn.init.normal_(module.weight, std=config.initializer_range)
            nn.init.zeros_(module.bias)
    return model, weights_digest({key: x for key, x in model.state_dict().items() if not _is_of_head(key)})


def check_can_use_lora() -> None:
    if not importlib.util.find_spec("peft"):
        raise InputError('`lora` needs peft. In the project\'s folder, run: pip install ".[lora]"')


def with_adapters(model: PreTrainedModel, rank: int, seed: int) -> PreTrainedModel:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    heads = [name for name in HEAD_MODULES if any(name in key.split(".") for key in model.state_dict())]
    settings = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["query", "value"], modules_to_save=heads)
    return get_peft_model(model, settings)


def restored(model: PreTrainedModel, checkpoint: Path) -> PreTrainedModel:
    """An ordinary model with the checkpoint's weights, and any adapters merged into them."""
    vars(model).pop("forward", None)  # Training wraps it, as in autocast.
    if isinstance(model, PreTrainedModel):
        model.load_state_dict(load_file(checkpoint / "model.safetensors"))
        return model
    from peft import set_peft_model_state_dict

    set_peft_model_state_dict(model, load_file(checkpoint / "adapter_model.safetensors"))
    return model.merge_and_unload()


def _is_of_head(key: str) -> bool:
    return not set(HEAD_MODULES).isdisjoint(key.split("."))
