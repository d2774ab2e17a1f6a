"""The command line's grammar. It imports nothing heavy, so `--help` answers at once."""

import argparse
import math
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from ..settings import CHOICES, LOWEST, SEEDS, SHORTEST_TASK_INPUT, place

MODEL_HELP = "a folder or a Hub name"
CORPUS_HELP = "files, folders, quoted globs or a Hub data set (owner/name[:configuration])"
FILE_HELP = "CSV, TSV, Excel, JSON, JSON Lines, Parquet, CoNLL or a Hub data set (owner/name[:configuration][@split])"
TEXTS_HELP = "a text on each line, - for standard input, or a table in any format that finetune reads"
ENCODING_HELP = "for files that are not UTF-8 and have no byte order mark"
TRAINER_HELP = "Other flags go to TrainingArguments, as in --learning_rate 5e-5 or --report_to tensorboard."


class Parser(argparse.ArgumentParser):
    commands: dict[str, "Parser"]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {lowest}")
        return int(text)

    return parse


def seed(text: str) -> int:
    if at_least(0)(text) >= SEEDS:
        raise argparse.ArgumentTypeError(f"{text} is too large. Use a number below {SEEDS}")
    return int(text)


def path(text: str) -> Path:
    return Path(place("out", text))


def port(text: str) -> int:
    if at_least(0)(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is too large. Use a number up to 65535")
    return int(text)


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def build_parser() -> Parser:
    parser = Parser(
        prog="roberta-repro", description="Pretrain, fine-tune and run RoBERTa encoders.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("roberta-repro"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parser.commands = commands.choices

    def command(name: str, summary: str, epilog: str | None = None) -> Parser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print one JSON object, or one for each input row")
        return sub

    sub = command("quickstart", "Pretrain a tiny model on Python's own documentation, offline.")
    sub.add_argument("--out", type=path, default=Path("quickstart-model"), metavar="DIR", help="default: %(default)s")

    sub = command("tokenizer", "Train a byte-level BPE tokenizer, or extend one.")
    _add_corpus(sub)
    sub.add_argument("--vocab-size", type=at_least(1), metavar="N", help="default: 50265, or 8000 more with --extend")
    sub.add_argument("--extend", metavar="TOKENIZER", help="learn new merges on top of this one, keeping its ids")

    sub = command("prepare", "Tokenize a corpus and pack it into blocks.")
    _add_corpus(sub)
    sub.add_argument("--tokenizer", required=True, metavar="T", help=MODEL_HELP)
    _add_packing(sub, "512")

    sub = command(
        "pretrain",
        "Train a masked language model from raw text or prepared data. Run it again to resume.",
        epilog=TRAINER_HELP,
    )
    _add_corpus(sub, ", or one folder from `prepare`")
    _add_pretraining(sub)

    summary = "Train a model for a task on labelled rows. Run it again to resume."
    _add_finetuning(command("finetune", summary, epilog=TRAINER_HELP))

    summary = "Make a smaller model that gives the same answers, from unlabelled text. Run it again to resume."
    _add_shrinking(command("shrink", summary, epilog=TRAINER_HELP))

    sub = command("evaluate", "Score a fine-tuned model on labelled rows.")
    _add_rows(sub, FILE_HELP, "--text-pair", "--choices", "--label")
    _add_windows(sub)

    sub = command("predict", "Add a fine-tuned model's predictions to each row.")
    _add_rows(sub, TEXTS_HELP, "--text-pair", "--choices")
    formats = "a new .jsonl, .json, .csv, .tsv, .parquet or .xlsx file (default: JSON Lines on standard output)"
    sub.add_argument("--out", type=path, metavar="FILE", help=formats)
    sub.add_argument("--probabilities", action="store_true", help="add one for each label")
    _add_windows(sub)

    sub = command("embed", "Write a vector for each text.")
    _add_rows(sub, TEXTS_HELP)
    sub.add_argument("--out", type=path, required=True, metavar="FILE.npy", help="a new file")
    sub.add_argument(
        "--pooling", choices=CHOICES["pooling"], help="all tokens, or <s> (default: the model's own, or mean)"
    )
    sub.add_argument("--normalize", action="store_true", help="scale each vector to length 1")
    _add_windows(sub)

    _add_rows(command("score", "Give each text's pseudo-log-likelihood."), TEXTS_HELP)

    sub = command("fill-mask", "Show the likeliest tokens for each <mask> in a text.")
    sub.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    sub.add_argument("text", metavar="TEXT")
    sub.add_argument(
        "--top", type=at_least(1), metavar="N", help="candidates for each mask (default: 5, or all targets)"
    )
    sub.add_argument("--targets", nargs="+", metavar="WORD", help="rank these words instead of the whole vocabulary")
    _add_hardware(sub, "fp32", "bf16", "int8")

    sub = command("serve", "Answer HTTP requests.", epilog="Set ROBERTA_REPRO_API_KEY to require a bearer token.")
    sub.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    sub.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    sub.add_argument("--port", type=port, default=8080, help="0 takes a free one (default: %(default)s)")
    sub.add_argument("--max-inputs", type=at_least(1), metavar="N", help="in one request (default: 2048)")
    sub.add_argument("--no-key", action="store_true", help="let other machines in without a key")
    _add_windows(sub)
    _add_hardware(sub, "fp32", "bf16", "int8")

    sub = command("verify", "Compare our outputs and gradients with stock Transformers'.")
    sub.add_argument(
        "model", metavar="MODEL", nargs="?", default="FacebookAI/roberta-base", help="default: %(default)s"
    )
    _add_hardware(sub)

    sub = command("export", "Write a model as a plain roberta checkpoint or as ONNX.")
    sub.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    sub.add_argument("--to", required=True, choices=CHOICES["to"])
    sub.add_argument("--out", type=path, required=True, metavar="DIR", help="a new or empty folder")
    return parser


def _add_corpus(sub: Parser, more_help: str = "") -> None:
    sub.add_argument("corpus", nargs="+", metavar="CORPUS", help=CORPUS_HELP + more_help)
    sub.add_argument("--out", type=path, required=True, metavar="DIR", help="where the result goes")
    reading = sub.add_argument_group("reading a corpus")
    reading.add_argument("--text", metavar="COLUMN", help="a table's text column: its name, or its number from 1")
    reading.add_argument("--encoding", metavar="NAME", help=ENCODING_HELP)
    reading.add_argument(
        "--document", choices=CHOICES["document"], help="what makes a document (default: a file, or a row)"
    )


def _add_packing(sub: Parser, default_length: str) -> None:
    sub.add_argument("--packing", choices=CHOICES["packing"], help="may a block cross documents (default: full) or not")
    sub.add_argument(
        "--max-length",
        type=at_least(LOWEST["max_length"]),
        metavar="N",
        help=f"tokens a block (default: {default_length})",
    )


def _add_windows(sub: Parser) -> None:
    sub.add_argument("--windows", action="store_true", help="read a long text whole, in windows that are then pooled")


def _add_hardware(sub: Parser, *precisions: str, default: str = "fp32") -> None:
    sub.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:1, mps... (default: the accelerator, if any)")
    if precisions:
        sub.add_argument("--precision", choices=precisions, help=f"default: {default}")


def _add_pretraining(sub: Parser) -> None:
    start = sub.add_mutually_exclusive_group()
    start.add_argument("--size", choices=CHOICES["size"], help="default: small; base for paper")
    start.add_argument("--from", dest="start_from", metavar="MODEL", help="continue training this model")
    vocabulary = sub.add_mutually_exclusive_group()
    vocabulary.add_argument("--tokenizer", metavar="T", help="use this tokenizer instead of training one")
    vocabulary.add_argument("--vocab-size", type=at_least(1), metavar="N", help="default: the recipe's")
    sub.add_argument("--recipe", choices=CHOICES["recipe"], help="default: fast")
    _add_budget(sub, "default for fast: up to 10")
    _add_packing(sub, "the recipe's")
    sub.add_argument("--masking", choices=CHOICES["masking"], help="default: token")
    sub.add_argument("--save-every", type=at_least(1), metavar="N", help="in steps (default: every ten minutes)")
    sub.add_argument("--dry-run", action="store_true", help="prepare the data, time a few steps and print the plan")
    _add_training(sub)


def _add_budget(sub: Parser, default_minutes: str) -> None:
    budget = sub.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=at_least(1), metavar="N", help="optimizer steps")
    budget.add_argument("--minutes", type=minutes, metavar="M", help=f"training time ({default_minutes})")
    sub.add_argument("--batch-size", type=at_least(1), metavar="N", help="sequences a step, over all processes")


def _add_training(sub: Parser, default_type: str = "roberta-repro") -> None:
    sub.add_argument("--seed", type=seed, metavar="N", help="default: 0")
    sub.add_argument("--save-as", choices=CHOICES["save_as"], help=f"model type (default: {default_type})")
    sub.add_argument("--push-to-hub", metavar="REPO", help="upload the finished model; a new repository is private")
    _add_hardware(sub, "fp32", "bf16", default="bf16 where the hardware has it")


def _add_finetuning(sub: Parser) -> None:
    sub.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    sub.add_argument("--task", required=True, choices=CHOICES["task"])
    sub.add_argument("--train", required=True, metavar="FILE", help=FILE_HELP)
    sub.add_argument("--eval", metavar="FILE", help="rows to score (default: a tenth of --train is held out)")
    sub.add_argument("--out", type=path, required=True, metavar="DIR", help="where the model goes")
    sub.add_argument("--epochs", type=at_least(1), metavar="N", help="default: 2 to 10, by the size of data and model")
    sub.add_argument("--batch-size", type=at_least(1), metavar="N", help="examples a step (default: 16)")
    sub.add_argument(
        "--max-length",
        type=at_least(SHORTEST_TASK_INPUT),
        metavar="N",
        help="tokens an input (default: the model's limit)",
    )
    several = "whether a row may have several labels, as in a|b (default: what the file shows)"
    sub.add_argument("--multi-label", action=argparse.BooleanOptionalAction, help=several)
    sub.add_argument("--lora", action="store_true", help="train low-rank adapters, and merge them into the result")
    _add_windows(sub)
    sub.add_argument("--calibrate", action="store_true", help="fit the probabilities to rows that are set aside")
    few = sub.add_argument_group("classifying from a few dozen rows")
    few.add_argument("--few-shot", action="store_true", help="read the labels through the masked-LM head")
    few.add_argument("--template", metavar="TEXT", help='as in "This is <mask>: {text}" (default: the best of several)')
    few.add_argument("--label-words", nargs="+", metavar="LABEL=WORD", help="default: the labels' own names")
    _add_columns(sub, "--text-pair", "--choices", "--label")
    _add_training(sub)


def _add_shrinking(sub: Parser) -> None:
    sub.add_argument("model", metavar="MODEL", help=f"the teacher: {MODEL_HELP}")
    sub.add_argument(
        "texts",
        metavar="TEXTS",
        help="a text on each line, a table, a folder or quoted glob of those, or a Hub data set",
    )
    sub.add_argument("--out", type=path, required=True, metavar="DIR", help="where the student goes")
    sub.add_argument(
        "--layers", type=at_least(1), metavar="N", help="default: half, or all with --trim-vocabulary alone"
    )
    sub.add_argument("--trim-vocabulary", action="store_true", help="drop the pieces that the texts never use")
    sub.add_argument("--eval", metavar="FILE", help="labelled rows to score both on; for an embedder, scored pairs")
    _add_budget(sub, "default: up to 30")
    _add_columns(sub, "--text-pair", "--choices", "--label")
    _add_training(sub, "the teacher's")


def _add_rows(sub: Parser, file_help: str, *column_flags: str) -> None:
    sub.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    sub.add_argument("file", metavar="FILE", help=file_help)
    _add_columns(sub, *column_flags)
    _add_hardware(sub, "fp32", "bf16", "int8")


def _add_columns(sub: Parser, *flags: str) -> None:
    reading = sub.add_argument_group("reading a file", "A COLUMN is a name, or a number from 1 if there is no header.")
    reading.add_argument("--text", metavar="COLUMN", help="the text, the words or the question")
    if "--text-pair" in flags:
        reading.add_argument("--text-pair", metavar="COLUMN", help="the second text, or the context of a question")
    if "--choices" in flags:
        reading.add_argument("--choices", nargs="+", metavar="COLUMN", help="a column each, or one that holds a list")
    if "--label" in flags:
        reading.add_argument("--label", action="append", metavar="COLUMN", help="repeat it for columns of 1 and 0")
        reading.add_argument("--labels", nargs="+", metavar="NAME", help="what the labels 0, 1 and so on stand for")
    reading.add_argument("--encoding", metavar="NAME", help=ENCODING_HELP)
