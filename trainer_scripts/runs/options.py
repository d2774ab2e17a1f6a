"""How a run is carried out, and what it passes through to `TrainingArguments`."""

import dataclasses
import difflib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from modeling_roberta_repro.freezing import check_can_freeze
from tokenization.errors import InputError, first_line

from ..hardware import choose_device, gains_from_int16, has_bf16
from ..settings import TrainingSettings

_FIXED_ORDER = "the order of the data follows from `seed` alone"
_RESUMING = "it would break resuming"
_OWN_UPLOAD = "use `push_to_hub` REPO"
_OWN_SCORING = "every run trains, and then scores its held-out rows in its own way"
_SHARDING = "checkpoints are written whole by one process; use plain data parallelism"
REFUSED = {
    "output_dir": "use `out`",
    "resume_from_checkpoint": "the same call resumes",
    **dict.fromkeys(["train_sampling_strategy", "data_seed", "ignore_data_skip", "dataloader_in_order"], _FIXED_ORDER),
    **dict.fromkeys(["save_only_model", "save_on_each_node", "enable_jit_checkpoint"], _RESUMING),
    **dict.fromkeys(["push_to_hub", "hub_model_id", "hub_strategy", "hub_always_push", "hub_revision"], _OWN_UPLOAD),
    **dict.fromkeys(["fsdp", "deepspeed", "parallelism_config"], _SHARDING),
    "auto_find_batch_size": "the micro-batch is worked out, and `per_device_train_batch_size` lowers it",
    "load_best_model_at_end": "the last step is kept, unless finetune is given `metric_for_best_model`",
    "greater_is_better": "which way a score is better is known",
    "remove_unused_columns": "the data has no unused columns",
    **dict.fromkeys(["bf16_full_eval", "fp16_full_eval", "prediction_loss_only", "include_for_metrics"], _OWN_SCORING),
    **dict.fromkeys(["eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"], _OWN_SCORING),
    **dict.fromkeys(["batch_eval_metrics", "label_names", "do_train", "do_eval", "do_predict"], _OWN_SCORING),
    **dict.fromkeys(["length_column_name", "dataloader_drop_last"], _FIXED_ORDER),
    "logging_nan_inf_filter": "a run stops at the first NaN",
    "fsdp_config": _SHARDING,
    "use_liger_kernel": "this model has its own kernels",
    "average_tokens_across_devices": "the loss is always the mean over the whole step",
}
LAUNCHER_PRECISION = "ACCELERATE_MIXED_PRECISION"
MEANT = {"lr": "learning_rate", "train_dataset": "train", "eval_dataset": "eval"}

# These change how a run is carried out or watched, but not what it computes. They may differ on resuming.
FREE_PREFIXES = (
    *("logging_", "log_", "report_to", "run_name", "project", "trackio_", "disable_tqdm", "include_", "skip_memory"),
    *("eval_", "save_", "hub_", "dataloader_", "ddp_", "per_device_", "gradient_accumulation_steps"),
    *("activation_checkpointing", "gradient_checkpointing", "torch_", "use_cpu", "bf16", "tf32", "local_rank"),
)


@dataclass(frozen=True)
class Execution:
    """Where and on what a run is carried out."""

    out: Path
    device: str | None
    push_to_hub: str | None
    fields: dict[str, Any]  # Of `TrainingArguments`: those given, and those that stand for the device and precision.
    in_int16: bool  # `Trainer` knows nothing of this precision, and sees fp32.

    @classmethod
    def of(cls, settings: TrainingSettings) -> Self:
        given, device, push_to_hub = dict(settings.training_arguments or {}), settings.device, settings.push_to_hub
        check_fields(given, own_names=vars(settings))
        chosen = choose_device(
            "cpu" if given.get("use_cpu") else device or ("cpu" if settings.precision == "int16" else None)
        )
        if chosen.index:
            raise InputError(
                f"Training takes the first visible device. Set CUDA_VISIBLE_DEVICES={chosen.index} instead."
            )
        if not push_to_hub and (unused := [name for name in given if name.startswith("hub_")]):
            raise InputError(f"`{unused[0]}` is for `push_to_hub`. Add that, or leave it out.")
        if given.get("use_cpu") and device not in (None, "cpu"):
            raise InputError(f"`use_cpu` contradicts `device` {device}. Give only one.")
        precision = _asked_precision(settings.precision, given) or _fastest_precision(chosen)
        if precision == "int16":
            _check_has_int16(chosen)
        given |= {"bf16": precision == "bf16"} | ({} if precision in ("fp32", "int16") else {precision: True})
        hardware: dict[str, Any] = {"use_cpu": chosen.type == "cpu"}
        if chosen.type == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            hardware["ddp_backend"] = "gloo"
        return cls(Path(settings.out), device, push_to_hub, hardware | given, precision == "int16")


def _fastest_precision(device: torch.device) -> str:
    return "bf16" if has_bf16(device) else "int16" if gains_from_int16(device) else "fp32"


def _check_has_int16(device: torch.device) -> None:
    try:
        check_can_freeze("int16", device)
    except ValueError as error:
        raise InputError(f"`precision` {error}") from None


def _asked_precision(precision: str | None, given: dict[str, Any]) -> str | None:
    """The precision that the user gave. Its three sources must agree: our setting, the fields, and Accelerate."""
    launched = os.environ.get(LAUNCHER_PRECISION, "no")
    ways = {f"`precision` {precision}": precision, f"{LAUNCHER_PRECISION}={launched}": launched != "no" and launched}
    ways |= {f"`{name}`": name for name in ("bf16", "fp16") if given.get(name)}
    if given.get("bf16") is False and not given.get("fp16") and precision != "int16":
        ways["`bf16` false"] = "fp32"
    asked = {way: name for way, name in ways.items() if name}
    if len(names := set(asked.values())) > 1:
        raise InputError(f"{' and '.join(asked)} ask for different precisions. Keep one of them.")
    return next(iter(names), None)


def check_scores_in_own_batches(given: dict[str, Any]) -> None:
    if "per_device_eval_batch_size" in given:
        raise InputError(
            "`per_device_eval_batch_size` has no meaning here, as scoring fills batches by tokens. Leave it out."
        )


def check_keeps_last_step(given: dict[str, Any]) -> None:
    if "metric_for_best_model" in given or given.get("save_strategy") == "best":
        setting = "`metric_for_best_model`" if "metric_for_best_model" in given else "`save_strategy` best"
        raise InputError(f"{setting} has no meaning here, as the last step is kept. Leave it out.")


def check_fields(given: dict[str, Any], own_names: Iterable[str]) -> None:
    """Refuse a field of `TrainingArguments` that is unknown, out of range, or could not be applied."""
    known = [part.name for part in dataclasses.fields(TrainingArguments) if part.init]
    for name, value in given.items():
        if name in REFUSED:
            raise InputError(f"`{name}` cannot be set here: {REFUSED[name]}.")
        if name not in known:
            similar = difflib.get_close_matches(MEANT.get(name, name), [*known, *own_names], 1, 0.8)
            guess = f"Did you mean `{similar[0]}`?" if similar else "Leave it out."
            raise InputError(f"`{name}` is neither a setting of ours nor a field of TrainingArguments. {guess}")
        if name == "lr_scheduler_type" and getattr(value, "value", value) in ("reduce_lr_on_plateau", "greedy"):
            raise InputError(f"`{name}` {value} would let the held-out scores steer the run. Choose another schedule.")
        is_number = isinstance(value, int | float)
        is_count = name.startswith(("per_device_", "gradient_accumulation", "max_steps", "num_train_epochs"))
        if is_count and not (is_number and value > 0):
            raise InputError(f"`{name}` is {value!r}. Give a number above zero.")
        is_rate = name.startswith(("learning_rate", "weight_decay", "adam_", "warmup_"))
        if is_rate and not is_number:
            raise InputError(f"`{name}` is {value!r}, of type {type(value).__name__}. Give a number.")
        if is_rate and not (0 <= value < (1 if name.startswith("adam_") else math.inf)):
            raise InputError(f"`{name}` is {value!r}, which is out of range. Leave it out to get the recipe's value.")


def deciding_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that decide what a run computes."""
    return {name: value for name, value in fields.items() if not name.startswith(FREE_PREFIXES)}


def in_steps(fields: dict[str, Any], epoch_steps: int) -> dict[str, Any]:
    """The fields, with each "epoch" strategy turned into steps. To `Trainer`, the whole run is one epoch."""
    kinds = [kind for kind in ("eval", "save", "logging") if fields.get(f"{kind}_strategy") == "epoch"]
    return fields | {f"{x}_strategy": "steps" for x in kinds} | {f"{x}_steps": epoch_steps for x in kinds}


def sets_batch_size(fields: dict[str, Any]) -> bool:
    return {"per_device_train_batch_size", "gradient_accumulation_steps"} <= set(fields)


def check_one_budget(budgets: dict[str, Any], fields: dict[str, Any]) -> bool:
    """Whether the run's length was given, by one of our `budgets` or by a field. Two ways at once are refused."""
    ways = budgets | {name: fields.get(name) for name in ("max_steps", "num_train_epochs")}
    if len(given := [f"`{name}`" for name, value in ways.items() if value]) > 1:
        raise InputError(f"Give only one of {' and '.join(given)}.")
    return bool(given)


def requested(settings: dict[str, Any], fields: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """What a run's record stores of the request, to tell later whether another call asks for the same."""
    return settings | ({"batch_size": batch_size} if sets_batch_size(fields) else {}) | deciding_fields(fields)


def given_batch_size(given: int | None, fields: dict[str, Any], processes: int) -> int | None:
    """The batch size that the user asked for, directly or as a micro-batch times its accumulation."""
    if not sets_batch_size(fields):
        return given
    rows, accumulation = fields["per_device_train_batch_size"], fields["gradient_accumulation_steps"]
    if given and given != rows * accumulation * processes:
        raise InputError(
            f"`batch_size` {given} is not {rows} a device x {accumulation} accumulation steps x {processes} "
            "process(es). Leave out `gradient_accumulation_steps`, which is worked out."
        )
    return int(rows * accumulation * processes)


def check_one_device(hardware: TrainingArguments, device: str | None) -> None:
    is_alone = hardware.device.type == "cuda" and hardware.world_size == 1
    if is_alone and device != "cuda:0" and (cards := torch.cuda.device_count()) > 1:
        raise InputError(
            f"One process sees {cards} GPUs. Use them all by starting {cards} processes with torchrun, or one with "
            "`device` cuda:0."
        )


def training_arguments(**fields: Any) -> TrainingArguments:
    try:
        arguments = TrainingArguments(**fields)
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()  # Fails if its library is missing.
    except (ValueError, TypeError, ImportError, RuntimeError, OSError) as error:
        raise InputError(f"TrainingArguments refuses these settings: {first_line(error)}.") from None
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Otherwise `Trainer` would spread each batch over all that it sees.
    return arguments
