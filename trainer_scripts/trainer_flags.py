"""Flags that `pretrain` passes through to `TrainingArguments`."""

import argparse
import difflib
import math
from collections.abc import Sequence
from typing import Any, NoReturn

from transformers import HfArgumentParser, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from tokenization.errors import InputError, first_line

from .parser import pretrain_flags

_FIXED_ORDER = "the order of the data follows from --seed alone"
_RESUMING = "it would break resuming"
_OWN_UPLOAD = "use --push-to-hub REPO"
_SHARDING = "checkpoints are written whole by one process; use plain data parallelism"
REFUSED = {
    "output_dir": "use --out",
    "resume_from_checkpoint": "running the same command again resumes, and --from starts a new run from a checkpoint",
    **dict.fromkeys(["train_sampling_strategy", "data_seed", "ignore_data_skip", "dataloader_in_order"], _FIXED_ORDER),
    **dict.fromkeys(["save_only_model", "save_on_each_node", "enable_jit_checkpoint"], _RESUMING),
    **dict.fromkeys(["push_to_hub", "hub_model_id", "hub_strategy", "hub_always_push", "hub_revision"], _OWN_UPLOAD),
    **dict.fromkeys(["fsdp", "deepspeed", "parallelism_config"], _SHARDING),
    "auto_find_batch_size": "the micro-batch is worked out, and --per_device_train_batch_size lowers it",
    "load_best_model_at_end": "the result is always the last step, and earlier ones stay in DIR/checkpoint-N",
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


def parse_trainer_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Only the fields that were given."""
    parser = _Parser(TrainingArguments, allow_abbrev=False, add_help=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    given, unknown = parser.parse_known_args(flags)
    if unknown:
        flag = unknown[0].partition("=")[0]
        known = [*parser._option_string_actions, *pretrain_flags()]
        similar = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        remedy = f"Did you mean {similar[0]}?" if similar else "See `roberta-repro pretrain --help`."
        raise InputError(
            f"{flag} is neither a flag of pretrain nor a field of TrainingArguments. "
            + (remedy if flag.startswith("-") else "If it is part of the corpus, name it before the flags.")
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
    return vars(given)


def binding(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that decide what a run computes."""
    return {name: value for name, value in fields.items() if not name.startswith(FREE_PREFIXES)}


def training_arguments(**fields: Any) -> TrainingArguments:
    try:
        arguments = TrainingArguments(**fields)
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()  # Fails if its library is missing.
    except (ValueError, ImportError, RuntimeError, OSError) as error:
        raise InputError(f"TrainingArguments refuses these flags: {first_line(error)}.") from None
    return arguments
