"""The command line's grammar. It imports nothing heavy, so `--help` answers at once."""

import argparse
import math
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

MODEL_HELP = "a folder or a Hub name"
CORPUS_HELP = "files, folders, quoted globs or a Hub data set (owner/name[:configuration])"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {lowest}")
        return int(text)

    return parse


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def build_parser() -> Parser:
    parser = Parser(
        prog="roberta-repro", description="Pretrain, check and export RoBERTa encoders.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("roberta-repro"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, runs: str, epilog: str | None = None) -> Parser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        sub.set_defaults(runs=runs)
        return sub

    sub = command("quickstart", "Pretrain a tiny model on Python's own documentation, offline.", "quickstart:run")
    sub.add_argument("--out", type=Path, default=Path("quickstart-model"), metavar="DIR", help="default: %(default)s")

    sub = command("tokenizer", "Train a byte-level BPE tokenizer, or extend one.", "text_commands:run_tokenizer")
    _add_corpus(sub)
    sub.add_argument("--vocab-size", type=at_least(1), metavar="N", help="default: 50265, or 8000 more with --extend")
    sub.add_argument("--extend", metavar="TOKENIZER", help="learn new merges on top of this one, keeping its ids")

    sub = command("prepare", "Tokenize a corpus and pack it into blocks.", "text_commands:run_prepare")
    _add_corpus(sub)
    sub.add_argument("--tokenizer", required=True, metavar="T", help=MODEL_HELP)
    _add_packing(sub, "512")

    sub = command(
        "pretrain",
        "Train a masked language model from raw text or prepared data. Run it again to resume.",
        "pretrain:run",
        epilog="Other flags go to TrainingArguments, as in --learning_rate 5e-4 or --report_to tensorboard.",
    )
    _add_corpus(sub, ", or one folder from `prepare`")
    _add_pretraining(sub)

    sub = command("fill-mask", "Show the likeliest tokens for each <mask> in a text.", "fill_mask:run")
    sub.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    sub.add_argument("text", metavar="TEXT")
    sub.add_argument("--top", type=at_least(1), default=5, metavar="N", help="candidates for each mask (default: 5)")
    _add_hardware(sub, "fp32")

    sub = command("verify", "Compare our outputs and gradients with stock Transformers'.", "parity:run")
    sub.add_argument(
        "model", metavar="MODEL", nargs="?", default="FacebookAI/roberta-base", help="default: %(default)s"
    )
    _add_hardware(sub, None)

    sub = command("export", "Write a model as a plain roberta checkpoint or as ONNX.", "export:run")
    sub.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    sub.add_argument("--to", required=True, choices=["roberta", "onnx"])
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    return parser


def pretrain_flags() -> list[str]:
    sub = Parser()
    _add_corpus(sub)
    _add_pretraining(sub)
    return list(sub._option_string_actions)


def _add_corpus(sub: Parser, more_help: str = "") -> None:
    sub.add_argument("corpus", nargs="+", metavar="CORPUS", help=CORPUS_HELP + more_help)
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the result goes")
    reading = sub.add_argument_group("reading a corpus")
    reading.add_argument("--text", metavar="COLUMN", help="a table's text column: its name, or its number from 1")
    reading.add_argument("--encoding", metavar="NAME", help="for files that are not UTF-8 and have no byte order mark")
    reading.add_argument(
        "--document", choices=["file", "line", "blank-line"], help="what makes a document (default: a file, or a row)"
    )


def _add_packing(sub: Parser, default_length: str) -> None:
    sub.add_argument("--packing", choices=["full", "doc"], help="may a block cross documents (default: full) or not")
    # <s>, </s> and the four bytes that one character may need.
    sub.add_argument("--max-length", type=at_least(6), metavar="N", help=f"tokens a block (default: {default_length})")


def _add_hardware(sub: Parser, default_precision: str | None) -> None:
    sub.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:1, mps... (default: the accelerator, if any)")
    if default_precision:
        sub.add_argument("--precision", choices=["fp32", "bf16"], help=f"default: {default_precision}")


def _add_pretraining(sub: Parser) -> None:
    start = sub.add_mutually_exclusive_group()
    start.add_argument("--size", choices=["tiny", "small", "base", "large"], help="default: small; base for paper")
    start.add_argument("--from", dest="start_from", metavar="MODEL", help="continue training this model")
    vocabulary = sub.add_mutually_exclusive_group()
    vocabulary.add_argument("--tokenizer", metavar="T", help="use this tokenizer instead of training one")
    vocabulary.add_argument("--vocab-size", type=at_least(1), metavar="N", help="default: the recipe's")
    sub.add_argument("--recipe", choices=["fast", "paper"], help="default: fast")
    budget = sub.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=at_least(1), metavar="N", help="optimizer steps")
    budget.add_argument("--minutes", type=minutes, metavar="M", help="training time (default for fast: up to 10)")
    sub.add_argument("--batch-size", type=at_least(1), metavar="N", help="sequences a step, over all processes")
    _add_packing(sub, "the recipe's")
    sub.add_argument("--masking", choices=["token", "word", "span"], help="default: token")
    sub.add_argument("--seed", type=at_least(0), metavar="N", help="default: 0")
    sub.add_argument("--save-every", type=at_least(1), metavar="N", help="in steps (default: every ten minutes)")
    sub.add_argument("--save-as", choices=["roberta-repro", "roberta"], help="model type (default: roberta-repro)")
    sub.add_argument("--push-to-hub", metavar="REPO", help="upload the finished model")
    sub.add_argument("--dry-run", action="store_true", help="prepare the data, time a few steps and print the plan")
    _add_hardware(sub, "bf16 where the hardware has it")
