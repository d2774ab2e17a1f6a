"""The entry point: runs one command, and turns bad input into a short message."""

import atexit
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from tokenization.errors import NO_MEMORY, NO_ROOM, InputError, cause_like, first_line

from .console import Console
from .parser import build_parser, settings_of
from .process import collect_garbage_rarely, noting_interruptions, use_huge_pages

TRACEBACK = "ROBERTA_REPRO_TRACEBACK"


def program() -> NoReturn:
    """`main` as a whole process, without the collecting and clearing up that would be a tenth of a short job."""
    collect_garbage_rarely()
    try:
        main()
    except SystemExit as end:
        if end.code or "torch" in sys.modules:
            raise
    atexit._run_exitfuncs()
    with suppress(OSError):  # A command has flushed its result, and said if that failed.
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    parser = build_parser(*arguments[:1])
    options, others = parser.parse_known_args(arguments)
    flags, command, console = vars(options), options.command, Console(options.json)
    if others and not parser.commands[command].epilog:  # Only the training commands pass other flags on.
        parser.commands[command].error(f"{command} does not take {' '.join(others)}")
    interruptions: list[int] = []
    try:
        settings_of(command, flags)  # Refuse a bad value now, before the slow imports.
        use_huge_pages()
        from . import commands

        with console.listening(), noting_interruptions(interruptions):
            commands.run(command, console, flags, others)
    except KeyboardInterrupt as stop:
        console.say(str(stop) or "Interrupted.")
        sys.exit(128 + getattr(stop, "signal", signal.SIGINT))
    except BrokenPipeError:  # As after `| head`.
        sys.exit(141)
    except Exception as error:
        if interruptions:  # Compiled libraries may turn a KeyboardInterrupt into an error of their own.
            console.say("Interrupted.")
            sys.exit(128 + signal.SIGINT)
        if not (message := _explained(error, flags.get("out"))):
            raise
        if os.environ.get(TRACEBACK):
            error.__suppress_context__ = False
            traceback.print_exception(error)
        console.say(message)
        sys.exit(1)
    sys.exit(0)


def _explained(error: Exception, out: object) -> str | None:
    """A short message for a fault of the input or the machine. None for a fault of ours, which keeps its traceback."""
    notes = "".join(getattr(error, "__notes__", []))
    if cause := cause_like(NO_ROOM, error):
        # A copy names its source first.
        place = getattr(cause, "filename2", None) or getattr(cause, "filename", None) or out or "the disk"
        reason = getattr(cause, "strerror", None) or first_line(cause)
        return f"error: Could not write to {place}: {reason}. {notes}Free some space, then run the same command again."
    if cause := cause_like(NO_MEMORY, error):
        return (
            f"error: Out of memory ({first_line(cause)}). {notes}Free some, or use a smaller model or, in training, "
            "a smaller --per_device_train_batch_size."
        )
    if isinstance(error, OSError):
        remedy = "Check that path and its permissions" if error.filename else f"Set {TRACEBACK}=1 to see where it arose"
        return f"error: {type(error).__name__}: {first_line(error)}. {notes}{remedy}."
    return f"error: {error}" if isinstance(error, InputError) else None
