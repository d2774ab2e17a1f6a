"""The entry point: runs one command, prints its result, and turns bad input into a short message."""

import importlib
import io
import json
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from typing import NoReturn

from tokenization.errors import NO_MEMORY, NO_ROOM, InputError, cause_like, first_line, printable

from ..results import Result, RunStopped, say
from .allocator import use_huge_pages
from .parser import build_parser

TRACEBACK = "ROBERTA_REPRO_TRACEBACK"


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    parser = build_parser()
    options, others = parser.parse_known_args(arguments)
    if others and options.command not in ("pretrain", "finetune"):
        parser.error(f"{options.command} does not take {' '.join(others)}")
    options.trainer_flags, options.stdout = others, sys.stdout
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # File names may be in no encoding.
    writing_to = getattr(options, "out", None)
    try:
        result, writing_to = _run(options), None
        if result:  # Otherwise it streamed its rows, or is not the first process of a distributed run.
            _show(result, options.json)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except BrokenPipeError:  # As after `| head`.
        _drop_output()
        sys.exit(141)
    except Exception as error:
        if not (message := _explained(error, writing_to)):
            raise
        if os.environ.get(TRACEBACK):
            error.__suppress_context__ = False
            traceback.print_exception(error)
        _fail(message, getattr(error, "exit_code", 1))
    sys.exit(0)


def _run(options: Namespace) -> Result | None:
    # We check what a checkpoint lacks ourselves, and say it in one line.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    use_huge_pages()
    module, function = options.runs.split(":")
    command = getattr(importlib.import_module(f"..{module}", __package__), function)
    if not sys.stderr.isatty():
        importlib.import_module("transformers").logging.disable_progress_bar()
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Libraries print, and standard output is for the result.
        # Unwinding removes the unfinished output. Other commands have long calls that a handler could not interrupt.
        if options.command in ("predict", "embed"):
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        result: Result | None = command(options)
    return result


def _show(result: Result, as_json: bool) -> None:
    print(json.dumps(result.fields) if as_json else printable(result.as_text(), "\n\t"), flush=True)
    if result.advice:
        say(f"\n{result.advice}")
    if result.failure:
        _fail(f"error: {result.failure}")


def _explained(error: Exception, writing_to: object) -> str | None:
    """None for a fault of the program's, which keeps its traceback."""
    notes = "".join(getattr(error, "__notes__", []))
    if cause := cause_like(NO_ROOM, error):
        if not (place := getattr(cause, "filename", None) or writing_to):
            _drop_output()
        return (
            f"error: Could not write to {place or 'standard output'}: {first_line(cause)}. {notes}Free some disk "
            "space, then run the same command again."
        )
    if cause := cause_like(NO_MEMORY, error):
        return (
            f"error: Out of memory ({first_line(cause)}). {notes}Free some, or use a smaller model or, in training, "
            "a smaller --per_device_train_batch_size."
        )
    if isinstance(error, OSError):
        remedy = "Check that path and its permissions" if error.filename else f"Set {TRACEBACK}=1 to see where it arose"
        return f"error: {type(error).__name__}: {first_line(error)}. {notes}{remedy}."
    return str(error) if isinstance(error, RunStopped) else f"error: {error}" if isinstance(error, InputError) else None


def _drop_output() -> None:
    """Python would try again to write it, on the way out."""
    if sys.stdout and sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, exit_code: int = 1) -> NoReturn:
    print(printable(message, "\n\t"), file=sys.stderr, flush=True)
    sys.exit(exit_code)
