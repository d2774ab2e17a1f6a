"""The command line's grammar, made from settings.py. It imports nothing heavy, so --help answers at once."""

import argparse
import re
from inspect import Parameter
from typing import Any, NamedTuple, NoReturn

from .. import settings
from ..declarations import Setting, Settings, declared
from ..tasks import TASK_NAMES


class Command(NamedTuple):
    summary: str
    example: str  # Its arguments in the commonest use.
    takes: list[type[Settings]]


BY_PURPOSE = {
    "fine-tune a model and use it": {
        "review": Command(
            "Mark the rows to label next, and the labels to check.",
            "sentence-transformers/all-MiniLM-L6-v2 tickets.csv --out round-1.xlsx",
            [settings.ReviewSettings],
        ),
        "finetune": Command(
            "Train a model for a task on labelled rows.",
            "FacebookAI/roberta-base --task classify --train reviews.csv --out classifier",
            [settings.FinetuneSettings],
        ),
        "predict": Command(
            "Add a fine-tuned model's predictions to each row.",
            "classifier more-reviews.csv --out predictions.xlsx",
            [settings.PredictorSettings, settings.PredictionsFile, settings.PredictSettings],
        ),
        "evaluate": Command(
            "Score a model on labelled rows, or a pretrained one on text.",
            "classifier more-reviews.csv",
            [settings.PredictorSettings, settings.EvaluateSettings],
        ),
        "serve": Command("Answer HTTP requests.", "classifier", [settings.PredictorSettings, settings.ServeSettings]),
        "shrink": Command(
            "Make a smaller model with the same answers, from unlabelled text.",
            "classifier unlabelled.csv --out small-classifier --minutes 10",
            [settings.ShrinkSettings],
        ),
    },
    "use a pretrained model": {
        "embed": Command(
            "Write a vector for each text.",
            "sentence-transformers/all-MiniLM-L6-v2 lines.txt --out vectors.npy",
            [settings.EmbedderSettings, settings.VectorsFile, settings.RowSettings],
        ),
        "fill-mask": Command(
            "Show the likeliest tokens for each <mask>.",
            'my-model "She opened the <mask>."',
            [settings.LoadSettings, settings.FillSettings],
        ),
        "score": Command(
            "Give each text's pseudo-log-likelihood.",
            "my-model lines.txt",
            [settings.LoadSettings, settings.RowSettings],
        ),
    },
    "pretrain on your own text": {
        "pretrain": Command(
            "Train a masked language model on raw text or prepared data.",
            "my-text --out my-model --minutes 10",
            [settings.PretrainSettings],
        ),
        "quickstart": Command(
            "Pretrain a tiny model on Python's own documentation, offline.", "", [settings.QuickstartSettings]
        ),
        "tokenizer": Command(
            "Train a byte-level BPE tokenizer, or extend one.",
            "my-text --out my-tokenizer",
            [settings.TokenizerSettings],
        ),
        "prepare": Command(
            "Tokenize a corpus and pack it into blocks.",
            "my-text --tokenizer my-tokenizer --out blocks",
            [settings.PrepareSettings],
        ),
    },
    "convert and check": {
        "export": Command(
            "Write a model as a plain checkpoint, as ONNX or in int8.",
            "classifier --to int8 --out classifier-int8",
            [settings.ExportSettings],
        ),
        "verify": Command(
            "Compare outputs and gradients with those of Transformers.", "my-model", [settings.VerifySettings]
        ),
    },
}
COMMANDS = {name: command for commands in BY_PURPOSE.values() for name, command in commands.items()}
# A command's help begins with the flags that are required, or in none of these groups.
FLAG_GROUPS = {
    "reading files": "text text_pair choices label multi_label encoding document",
    "few rows": "few_shot template label_words",
    "vocabulary": "tokenizer vocab_size fit_vocabulary extend trim_vocabulary",
    "training": "recipe epochs steps batch_size max_length packing masking lora class_weights calibrate seed dry_run",
    "saving": "save_as save_every push_to_hub",
    "loading and running": "revision device precision",
}
# `from` is a keyword in Python, and in sentence-transformers `prompt` is the text itself.
OTHER_FLAGS = {"start_from": "--from", "prompt_name": "--prompt"}
SWITCH: dict[str, Any] = {"action": "store_true", "default": None}  # None is what `Given` takes for not given.
TRAINER_HELP = """Other flags go to TrainingArguments, as in --learning_rate 5e-5.
If the run is interrupted, the same command resumes it."""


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
    layout: dict[str, Any] = {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = Parser(prog="roberta-repro", usage="%(prog)s COMMAND ...", description=_overview(), **layout)
    parser.add_argument("--version", action="version")
    commands = parser.add_subparsers(
        prog=parser.prog, dest="command", metavar="COMMAND", required=True, help=argparse.SUPPRESS
    )
    parser.commands = commands.choices
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        summary, example, classes = COMMANDS[name]
        description = f"{summary} For example:\n\n  roberta-repro {name} {example}"
        command = commands.add_parser(name, description=description, **layout)
        groups = {title: command.add_argument_group(title) for title in FLAG_GROUPS}
        needed = []
        for setting in {setting.name: setting for kind in classes for setting in declared(kind)}.values():
            if setting.kind.several == "kwargs":
                command.epilog = TRAINER_HELP
            elif setting.is_positional or setting.default is Parameter.empty:
                action = _add(command, setting)
                needed += [*action.option_strings, str(action.metavar or setting.name.upper())]
            else:
                _add(next((groups[x] for x in groups if setting.name in FLAG_GROUPS[x].split()), command), setting)
        command.add_argument("--json", **SWITCH, help="Print one JSON object, or one for each input row.")
        command.usage = " ".join(["%(prog)s", *needed, "[options]"])
    return parser


def _overview() -> str:
    lines = ["Pretrain, fine-tune and run RoBERTa encoders. For example:", ""]
    lines += [f"  roberta-repro {name} {COMMANDS[name].example}" for name in ("finetune", "predict")]
    for purpose, commands in BY_PURPOSE.items():
        lines += ["", f"{purpose}:", *(f"  {name:<12}{command.summary}" for name, command in commands.items())]
    return "\n".join([*lines, "", "`roberta-repro COMMAND --help` shows a command's flags."])


def settings_of(command: str, flags: dict[str, Any]) -> list[Any]:
    """The command's settings objects, filled from its parsed flags."""
    return [kind(**{x.name: flags.get(x.name) for x in declared(kind)}) for kind in COMMANDS[command].takes]


def flag_of(name: str) -> str:
    return OTHER_FLAGS.get(name) or f"--{name.replace('_', '-')}"


def _add(group: Any, setting: Setting) -> Any:
    kind, is_required = setting.kind, setting.default is Parameter.empty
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
        return group.add_argument(setting.name, **options)
    return group.add_argument(flag_of(setting.name), dest=setting.name, required=is_required, **options)
