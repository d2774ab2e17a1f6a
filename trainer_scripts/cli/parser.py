"""The command line's grammar, made from settings.py. It imports nothing heavy, so --help answers at once."""

import argparse
import re
from inspect import Parameter
from typing import Any, NoReturn

from .. import settings
from ..declarations import Setting, Settings, declared
from ..tasks import TASK_NAMES

RESUMES = " Run it again to resume."
# Each command's summary, and the settings that it takes.
COMMANDS: dict[str, tuple[str, list[type[Settings]]]] = {
    "quickstart": ("Pretrain a tiny model on Python's own documentation, offline.", [settings.QuickstartSettings]),
    "finetune": ("Train a model for a task on labelled rows." + RESUMES, [settings.FinetuneSettings]),
    "evaluate": (
        "Score a model on labelled rows, or a pretrained one on text.",
        [settings.LoadSettings, settings.EvaluateSettings],
    ),
    "predict": (
        "Add a fine-tuned model's predictions to each row.",
        [settings.LoadSettings, settings.PredictionsFile, settings.PredictSettings],
    ),
    "serve": ("Answer HTTP requests.", [settings.PredictorSettings, settings.ServeSettings]),
    "shrink": (
        "Make a smaller model with the same answers, from unlabelled text." + RESUMES,
        [settings.ShrinkSettings],
    ),
    "embed": ("Write a vector for each text.", [settings.EmbedderSettings, settings.VectorsFile, settings.RowSettings]),
    "pretrain": ("Train a masked language model on raw text or prepared data." + RESUMES, [settings.PretrainSettings]),
    "tokenizer": ("Train a byte-level BPE tokenizer, or extend one.", [settings.TokenizerSettings]),
    "prepare": ("Tokenize a corpus and pack it into blocks.", [settings.PrepareSettings]),
    "fill-mask": ("Show the likeliest tokens for each <mask>.", [settings.LoadSettings, settings.FillSettings]),
    "score": ("Give each text's pseudo-log-likelihood.", [settings.LoadSettings, settings.RowSettings]),
    "verify": ("Compare outputs and gradients with those of Transformers' own RoBERTa.", [settings.VerifySettings]),
    "export": ("Write a model as a plain roberta checkpoint, as ONNX or in int8.", [settings.ExportSettings]),
}
# `from` is a keyword in Python, and in sentence-transformers `prompt` is the text itself.
OTHER_FLAGS = {"start_from": "--from", "prompt_name": "--prompt"}
SWITCH: dict[str, Any] = {"action": "store_true", "default": None}  # None is what `Given` takes for not given.
TRAINER_HELP = "Other flags go to TrainingArguments, as in --learning_rate 5e-5 or --report_to tensorboard."


class Given(argparse.Namespace):
    """Parsed flags, of which none overwrites another: a list is extended, and a second value is refused."""

    def __setattr__(self, name: str, value: Any) -> None:
        earlier = getattr(self, name, None)
        if isinstance(earlier, list):
            value = [*earlier, *value]
        elif earlier is not None and earlier != value:
            message = f"{self.flag_of(name)} is given twice, as {earlier} and as {value}, and takes one value. Keep one"
            raise argparse.ArgumentError(None, message)
        super().__setattr__(name, value)

    def flag_of(self, name: str) -> str:
        return flag_of(name)


class Parser(argparse.ArgumentParser):
    commands: dict[str, "Parser"]

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(args, namespace or Given())

    @property
    def version(self) -> str:
        from importlib.metadata import version  # It is slow, so only --version imports it.

        return version("roberta-repro")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def build_parser(first_word: str = "") -> Parser:
    """If the `first_word` is a command, the parser knows no other, which is quicker to build."""
    description = "Pretrain, fine-tune and run RoBERTa encoders."
    parser = Parser(prog="roberta-repro", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parser.commands = commands.choices
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        summary, classes = COMMANDS[name]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for setting in (setting for kind in classes for setting in declared(kind)):
            _add(command, setting)
        command.add_argument("--json", **SWITCH, help="Print one JSON object, or one for each input row.")
    return parser


def settings_of(command: str, flags: dict[str, Any]) -> list[Any]:
    """The command's settings objects, filled from its parsed flags."""
    return [kind(**{x.name: flags.get(x.name) for x in declared(kind)}) for kind in COMMANDS[command][1]]


def flag_of(name: str) -> str:
    return OTHER_FLAGS.get(name) or f"--{name.replace('_', '-')}"


def _add(command: Parser, setting: Setting) -> None:
    kind, is_required = setting.kind, setting.default is Parameter.empty
    if kind.several == "kwargs":
        command.epilog = TRAINER_HELP
        return
    text = re.sub(r" In Python, .*?\.(?= Default|$)", "", setting.help).replace("%", "%%")
    options: dict[str, Any] = {"help": re.sub(r"`(\w+)`", lambda name: flag_of(name[1]), text)}
    if setting.annotation is bool:
        options |= SWITCH
    elif setting.annotation == bool | None:
        options["action"] = argparse.BooleanOptionalAction
    elif choices := TASK_NAMES if setting.name == "task" else setting.choices:
        options["choices"] = choices
    else:
        options |= {"metavar": kind.metavar, "type": kind.parse}
    if kind.several:
        options["nargs"] = 1 if kind.several == "flags" else "+"
    if setting.is_positional:
        if not is_required:
            options.setdefault("nargs", "?")
        command.add_argument(setting.name, **options)
    else:
        command.add_argument(flag_of(setting.name), dest=setting.name, required=is_required, **options)
