"""The flags that the training commands pass through to `TrainingArguments`."""

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NoReturn

from transformers import HfArgumentParser, TrainingArguments

from tokenization.errors import InputError

from ..runs.options import REFUSED
from .parser import Given, build_parser

STRAY_WORD = {
    "pretrain": "If it is part of the corpus, name it before the flags.",
    "finetune": "If it is one more label column, repeat --label before it.",
    "shrink": "If it is one more file of texts, put them all in a folder and name that.",
}

# Flags of other commands and tools, and what does their job where they are unknown.
SYNONYMS = {"--lr": "--learning_rate", "--epochs": "--num_train_epochs", "--steps": "--max_steps"}


class _GivenFields(Given):
    def flag_of(self, name: str) -> str:
        return f"--{name}"


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See the documentation of TrainingArguments.")


def parse_trainer_flags(flags: Sequence[str], command: str) -> dict[str, Any]:
    parser = _Parser(TrainingArguments, allow_abbrev=False, add_help=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    given, unknown = parser.parse_known_args(flags, _GivenFields())
    if unknown:
        flag = unknown[0].partition("=")[0]
        known = [*parser._option_string_actions, *build_parser().commands[command]._option_string_actions]
        similar = difflib.get_close_matches(SYNONYMS.get(flag, flag), known, n=1, cutoff=0.8)
        remedy = f"Did you mean {similar[0]}?" if similar else f"See `roberta-repro {command} --help`."
        raise InputError(
            f"{flag} is neither a flag of {command} nor a field of TrainingArguments. "
            + (remedy if flag.startswith("-") else STRAY_WORD[command])
        )
    if refused := next((name for name in vars(given) if name in REFUSED), None):  # One has the name of a flag of ours.
        raise InputError(f"--{refused} cannot be set here: {REFUSED[refused]}.")
    return vars(given)
