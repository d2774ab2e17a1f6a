"""The model that `finetune` starts from, and the one that it ends with."""

import logging
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from modeling_roberta_repro.families import family_of

from ..arrays import Floats
from ..checkpoints.config import FINETUNING
from ..checkpoints.description import Description
from ..checkpoints.loading import load_config, load_weights, set_dropout, weights_digest
from ..checkpoints.shapes import check_none_missing
from ..files.columns import listed
from ..inference.engine import run_sequences
from ..inference.evaluation import run_examples
from ..inference.torch_engine import TorchEngine
from ..tasks.shared.examples import Example
from ..tasks.shared.task import Task
from .origin import Origin
from .used_rows import restore_whole_table

log = logging.getLogger(__name__)

TASK_MODULES = ("classifier", "qa_outputs", "pooler")
SAMPLE_ROWS = 32
FARTHEST_HEAD = 3.0  # In standard deviations of the targets.


def with_task_head(origin: Origin, task: Task, examples: list[Example], seed: int) -> tuple[PreTrainedModel, str]:
    """The model, and a digest of its encoder. Its head is the checkpoint's if the `origin` says so."""
    name = origin.model.name
    config = load_config(name)
    if not origin.keeps_head:
        config.update(task.config_fields())
    torch.manual_seed(seed)
    model, missing = load_weights(name, task.head, config=config, dtype=torch.float32, ignore_mismatched_sizes=True)
    check_none_missing(name, [key for key in missing if origin.keeps_head or not _is_of_head(key)])
    if origin.keeps_head:
        _add_label_rows(model, task, examples, origin.has_fixed_head)
        model.config.update(task.config_fields())
        _standardise_head(model, task, examples[:: math.ceil(len(examples) / SAMPLE_ROWS)])
    else:
        if origin.has_pooling_layer:  # It gives every token the same state, which serves only the head it was made for.
            del model.base_model.encoder.layer[-1]
            model.config.num_hidden_layers -= 1
        _draw_new_head(model, origin.model)
    return model, weights_digest({key: x for key, x in model.state_dict().items() if not _is_of_head(key)})


def _draw_new_head(model: PreTrainedModel, start: Description) -> None:
    """Give the head random weights. A pooler was pretrained and stays, unless few-shot training has replaced it."""
    for path, module in model.named_modules():
        is_pooler = "pooler" in family_of(model.config).stored_name(path, type(model).__name__)
        if isinstance(module, nn.Linear) and _is_of_head(path) and (start.provenance.has_fixed_head or not is_pooler):
            nn.init.normal_(module.weight, std=model.config.initializer_range)
            nn.init.zeros_(module.bias)


def _is_of_head(key: str) -> bool:
    return not set(TASK_MODULES).isdisjoint(key.split("."))


@torch.no_grad()
def _add_label_rows(model: PreTrainedModel, task: Task, examples: list[Example], is_fixed: bool) -> None:
    """Give the head a row for each new label: the mean of the others, with noise to tell new ones apart."""
    if not task.has_named_labels or (known := model.config.num_labels) == len(task.labels):
        return
    layer, added = _last_layer(model), len(task.labels) - known
    weight = layer.weight.mean(0) + model.config.initializer_range * torch.randn(added, layer.in_features)
    bias = layer.bias.mean().repeat(added)
    if is_fixed:
        weight, bias = _rows_from_examples(model, task, examples, known)
    layer.weight = nn.Parameter(torch.cat([layer.weight, weight]))
    layer.bias = nn.Parameter(torch.cat([layer.bias, bias]))
    layer.out_features = model.num_labels = len(task.labels)
    log.info(f"The head keeps its {known:,} labels, and gains {listed(task.labels[known:])}.")


def _rows_from_examples(
    model: PreTrainedModel, task: Task, examples: list[Example], known: int
) -> tuple[Tensor, Tensor]:
    """Rows for new labels of a few-shot head, which is never trained. Each points to its class's examples."""
    by_class = defaultdict[Any, list[Example]](list)
    for example in examples:
        for label in task.classes_of(example):
            by_class[label].append(example)
    sample = [example for group in by_class.values() for example in group[:SAMPLE_ROWS]]
    sequences = [task.encode(example.inputs).sequences[0] for example in sample]
    firsts = run_sequences(TorchEngine(model.eval()), task.encoder, sequences, "states", [[0]] * len(sample))
    states = model.classifier.dense(torch.from_numpy(np.concatenate(firsts))).tanh()
    classes = torch.tensor([label for label, group in by_class.items() for _ in group[:SAMPLE_ROWS]])
    centred = states - states.mean(0)
    old_logits = model.classifier.out_proj(states)
    directions = torch.stack([centred[classes == label].mean(0) for label in range(known, len(task.labels))])
    directions = directions.nan_to_num()  # A label may have no rows.
    # On its own examples, a new label starts level with the best of the old ones.
    lead = torch.stack(
        [(old_logits.amax(1) - old_logits.mean())[classes == n].mean() for n in range(known, len(task.labels))]
    )
    weight = directions * (lead.nan_to_num().clamp(min=1) / directions.square().sum(1).clamp(min=1e-12))[:, None]
    return weight, old_logits.mean() - weight @ states.mean(0)


@torch.no_grad()
def _standardise_head(model: PreTrainedModel, task: Task, sample: list[Example]) -> None:
    """Undo `fold_in_target_scale` for the new targets. A head on quite another scale is brought to theirs."""
    if (scale := task.target_scale()) is None:
        return
    mean, spread = scale
    numbers = np.stack([task.logits(x.outputs) for x in run_examples(TorchEngine(model.eval()), task, sample)])
    if np.sqrt(np.square(numbers - mean).mean()) > FARTHEST_HEAD * spread:
        mean, spread = float(numbers.mean()), float(numbers.std()) or 1.0
    _last_layer(model).weight.div_(spread)
    _last_layer(model).bias.sub_(mean).div_(spread)


@torch.no_grad()
def fold_in_target_scale(model: PreTrainedModel, scale: tuple[float, float] | None) -> None:
    """If the targets were standardised by a mean and a spread, let the last layer undo that."""
    if scale:
        mean, spread = scale
        _last_layer(model).weight.mul_(spread)
        _last_layer(model).bias.mul_(spread).add_(mean)


@torch.no_grad()
def shift_logits(model: PreTrainedModel, shift: Floats) -> None:
    _last_layer(model).bias += torch.from_numpy(shift).to(model.device)


def _last_layer(model: PreTrainedModel) -> Any:
    head = model.qa_outputs if hasattr(model, "qa_outputs") else model.classifier
    return getattr(head, "out_proj", head)


def train_layers_alone(model: PreTrainedModel) -> None:
    """Freeze all but the encoder's layers, for a head that was fitted beforehand and is too steep to be trained."""
    for name, parameter in model.named_parameters():
        if ".encoder." not in name:
            parameter.requires_grad_(False)
    model.config.classifier_dropout = 0.0  # It would drop states before they are centred.
    set_dropout(model.classifier, 0.0)


def with_adapters(model: PreTrainedModel, rank: int, seed: int, layers: int) -> PreTrainedModel:
    """With adapters in the first so many `layers`."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    heads = [name for name in TASK_MODULES if any(name in key.split(".") for key in model.state_dict())]
    targets = {"target_modules": ["query", "value"], "layers_to_transform": list(range(layers))}
    settings = LoraConfig(r=rank, lora_alpha=2 * rank, modules_to_save=heads, **targets)
    return get_peft_model(model, settings)


def restored(model: PreTrainedModel, checkpoint: Path) -> PreTrainedModel:
    """An ordinary model with the checkpoint's weights, and any adapters merged into them."""
    vars(model).pop("forward", None)  # Training wraps it, as in autocast.
    if isinstance(model, PreTrainedModel):
        model.load_state_dict(load_file(checkpoint / "model.safetensors"))
        restore_whole_table(model)
        return model
    from peft import set_peft_model_state_dict

    set_peft_model_state_dict(model, load_file(checkpoint / "adapter_model.safetensors"))
    return model.merge_and_unload()


def apply_temperature(model: PreTrainedModel, temperature: float) -> None:
    """Change a trained model's probabilities, and none of its answers."""
    divide_logits(model, temperature)
    getattr(model.config, FINETUNING)["temperature"] *= temperature


@torch.no_grad()
def divide_logits(model: PreTrainedModel, temperature: float) -> None:
    for parameter in _last_layer(model).parameters():
        parameter /= temperature
