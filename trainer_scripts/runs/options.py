"""Flags that `pretrain` and `finetune` pass through to `TrainingArguments`."""

import argparse
import difflib
import math
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from transformers import HfArgumentParser, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from tokenization.errors import InputError, first_line

from ..cli.parser import flags_of
from ..hardware import choose_device, has_bf16

_FIXED_ORDER = "the order of the data follows from --seed alone"
_RESUMING = "it would break resuming"
_OWN_UPLOAD = "use --push-to-hub REPO"
_SHARDING = "checkpoints are written whole by one process; use plain data parallelism"
_STRAY_WORD = {
    "pretrain": "If it is part of the corpus, name it before the flags.",
    "finetune": "If it is one more label column, repeat --label before it.",
}
REFUSED = {
    "output_dir": "use --out",
    "resume_from_checkpoint": "running the same command again resumes",
    **dict.fromkeys(["train_sampling_strategy", "data_seed", "ignore_data_skip", "dataloader_in_order"], _FIXED_ORDER),
    **dict.fromkeys(["save_only_model", "save_on_each_node", "enable_jit_checkpoint"], _RESUMING),
    **dict.fromkeys(["push_to_hub", "hub_model_id", "hub_strategy", "hub_always_push", "hub_revision"], _OWN_UPLOAD),
    **dict.fromkeys(["fsdp", "deepspeed", "parallelism_config"], _SHARDING),
    "auto_find_batch_size": "the micro-batch is worked out, and --per_device_train_batch_size lowers it",
    "load_best_model_at_end": "pretrain always keeps the last step, and finetune the best epoch",
    "greater_is_better": "which way a score is better is known",
    "remove_unused_columns": "the data has no unused columns",
    "average_tokens_across_devices": "the loss is always the mean over the whole step",
}

# These change how a run is carried out or watched, but not what it computes. They may differ on resuming.
FREE_PREFIXES = (
    *("logging_", "log_", "report_to", "run_name", "project", "trackio_", "disable_tqdm", "include_", "skip_memory"),
    *("eval_", "save_", "hub_", "dataloader_", "ddp_", "per_device_", "gradient_accumulation_steps"),
    *("activation_checkpointing", "gradient_checkpointing", "torch_", "use_cpu", "bf16", "tf32", "local_rank"),
)


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See the documentation of TrainingArguments.")


def trainer_fields(options: argparse.Namespace) -> dict[str, Any]:
    """The fields that were given, and those that --device and --precision stand for."""
    fields = _parse(options.trainer_flags, options.command)
    device = choose_device("cpu" if fields.get("use_cpu") else options.device)
    if device.index:
        raise InputError(f"Training takes the first visible device. Set CUDA_VISIBLE_DEVICES={device.index} instead.")
    bf16 = options.precision == "bf16" if options.precision else has_bf16(device) and not fields.get("fp16")
    hardware = {"use_cpu": device.type == "cpu", "bf16": bf16}
    if device.type == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        hardware["ddp_backend"] = "gloo"
    return {**hardware, **fields}


def _parse(flags: Sequence[str], command: str) -> dict[str, Any]:
    parser = _Parser(TrainingArguments, allow_abbrev=False, add_help=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    given, unknown = parser.parse_known_args(flags)
    if unknown:
        flag = unknown[0].partition("=")[0]
        known = [*parser._option_string_actions, *flags_of(command)]
        similar = difflib.get_close_matches("--learning_rate" if flag == "--lr" else flag, known, n=1, cutoff=0.8)
        remedy = f"Did you mean {similar[0]}?" if similar else f"See `roberta-repro {command} --help`."
        raise InputError(
            f"{flag} is neither a flag of {command} nor a field of TrainingArguments. "
            + (remedy if flag.startswith("-") else _STRAY_WORD[command])
        )
    for name, value in vars(given).items():
        if name in REFUSED:
            raise InputError(f"--{name} cannot be set here: {REFUSED[name]}.")
        if name.startswith(("per_device_", "gradient_accumulation", "max_steps", "num_train_epochs")) and value <= 0:
            raise InputError(f"--{name} is {value}. Give a number above zero.")
        if name.startswith(("learning_rate", "weight_decay", "adam_", "warmup_")) and not 0 <= value < (
            1 if name.startswith("adam_") else math.inf
        ):
            raise InputError(f"--{name} is {value}, which is out of range. Leave it out to get the recipe's value.")
    saving, scoring = (getattr(given, f"{kind}_strategy", None) for kind in ("save", "eval"))
    if command == "finetune" and saving == "no" and scoring != "no":
        raise InputError("--save_strategy no would lose the best epoch. Add --eval_strategy no to keep the last.")
    return vars(given)


def binding(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that decide what a run computes."""
    return {name: value for name, value in fields.items() if not name.startswith(FREE_PREFIXES)}


def in_steps(fields: dict[str, Any], epoch_steps: int) -> dict[str, Any]:
    """To `Trainer`, the whole run is one epoch. So what is asked for each epoch is given to it in steps."""
    kinds = [kind for kind in ("eval", "save", "logging") if fields.get(f"{kind}_strategy") == "epoch"]
    return fields | {f"{x}_strategy": "steps" for x in kinds} | {f"{x}_steps": epoch_steps for x in kinds}


def sets_batch_size(fields: dict[str, Any]) -> bool:
    return {"per_device_train_batch_size", "gradient_accumulation_steps"} <= set(fields)


def given_batch_size(given: int | None, fields: dict[str, Any], processes: int) -> int | None:
    if not sets_batch_size(fields):
        return given
    rows, accumulation = fields["per_device_train_batch_size"], fields["gradient_accumulation_steps"]
    if given and given != rows * accumulation * processes:
        raise InputError(
            f"--batch-size {given} is not {rows} a device x {accumulation} accumulation steps x {processes} "
            "process(es). Leave out --gradient_accumulation_steps, which is worked out."
        )
    return int(rows * accumulation * processes)


def flag(name: str) -> str:
    """How a setting is typed: our flags have hyphens, and those of `TrainingArguments` underscores."""
    ours = "--from" if name == "start_from" else f"--{name.replace('_', '-')}"
    return ours if ours in flags_of("pretrain") + flags_of("finetune") else f"--{name}"


def check_one_device(hardware: TrainingArguments, options: argparse.Namespace) -> None:
    is_alone = hardware.device.type == "cuda" and hardware.world_size == 1
    if is_alone and options.device != "cuda:0" and (cards := torch.cuda.device_count()) > 1:
        raise InputError(
            f"One process sees {cards} GPUs. Use them all with `torchrun --nproc-per-node {cards} -m "
            f"trainer_scripts {options.command} ...`, or one with --device cuda:0."
        )


def training_arguments(**fields: Any) -> TrainingArguments:
    try:
        arguments = TrainingArguments(**fields)
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()  # Fails if its library is missing.
    except (ValueError, ImportError, RuntimeError, OSError) as error:
        raise InputError(f"TrainingArguments refuses these flags: {first_line(error)}.") from None
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Otherwise `Trainer` would spread each batch over all that it sees.
    return arguments
