"""The entry point: runs one command, prints its result, and turns bad input into a short message."""

import importlib
import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from tokenization.errors import InputError

from .allocator import use_huge_pages
from .parser import build_parser
from .results import Result, RunStopped, say


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    parser = build_parser()
    options, others = parser.parse_known_args(arguments)
    if others and options.command not in ("pretrain", "finetune"):
        parser.error(f"{options.command} does not take {' '.join(others)}")
    options.trainer_flags, options.stdout = others, sys.stdout
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not be valid in any encoding.
    try:
        with redirect_stdout(sys.stderr):  # Libraries print, and standard output is for the result alone.
            result = _run(options)
    except RunStopped as stop:
        _fail(str(stop), stop.exit_code)
    except InputError as error:
        _fail(f"error: {error}")
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"error: {error}. Check the path, its permissions and the free disk space, then run the command again.")
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    if result is None:  # It streamed its rows, or is not the first process of a distributed run.
        sys.exit(0)
    print(json.dumps(result.fields) if options.json else result.as_text(), flush=True)
    if result.advice:
        say(f"\n{result.advice}")
    if result.failure:
        _fail(f"error: {result.failure}")
    sys.exit(0)


def _run(options: Namespace) -> Result | None:
    # We check what a checkpoint lacks ourselves, and say it in one line.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    use_huge_pages()
    module, function = options.runs.split(":")
    command = getattr(importlib.import_module(f".{module}", __package__), function)
    if not sys.stderr.isatty():
        importlib.import_module("transformers").logging.disable_progress_bar()
    result: Result | None = command(options)
    return result


def _fail(message: str, exit_code: int = 1) -> NoReturn:
    say(message)
    sys.exit(exit_code)
