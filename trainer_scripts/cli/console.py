"""Text out: results on standard output, and all else on standard error, with flags in place of keywords."""

import functools
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

from tokenization.errors import printable

from ..results import Result
from .parser import build_parser

LOGGERS = ("trainer_scripts", "tokenization")
POSITIONAL = {"model": "MODEL", "corpus": "CORPUS", "texts": "TEXTS"}


class Console(logging.Handler):
    """Shows a command's results, and the log of the functions that it calls."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json, self.stdout = as_json, sys.stdout
        # Of the processes of a distributed run, the first speaks for all, except of their errors.
        self.speaks = os.environ.get("RANK", "0") == "0"
        for stream in (sys.stdout, sys.stderr):  # Redirected on Windows, they would be in the code page.
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # File names may be in no encoding.

    @functools.cached_property
    def flags(self) -> dict[str, str]:
        actions = (action for command in build_parser().commands.values() for action in command._actions)
        return POSITIONAL | {action.dest: action.option_strings[0] for action in actions if action.option_strings}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(sys.stderr))  # Libraries print, and standard output is for the result.
            for logger in map(logging.getLogger, LOGGERS):
                stack.callback(logger.setLevel, logger.level)
                stack.callback(logger.removeHandler, self)
                logger.setLevel(logging.INFO)
                logger.addHandler(self)
            yield

    def emit(self, record: logging.LogRecord) -> None:
        if self.speaks:
            self.say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    def say(self, message: str) -> None:
        text = printable(self.with_flags(message), "\n\t")
        if bars := sys.modules.get("tqdm"):  # One may be on the screen, and has to make room.
            bars.tqdm.write(text, sys.stderr)
        else:
            print(text, file=sys.stderr)

    def with_flags(self, message: str) -> str:
        """The message with each `keyword` spelled as its flag."""
        message = message.replace("the same call", "the same command")
        message = re.sub(r"`(\w+)`=False", lambda word: f"--no-{word[1].replace('_', '-')}", message)
        return re.sub(r"`(\w+)`", lambda word: self._flag(word[1]) or word[0], message)

    def show(self, result: Result, advice: str = "") -> None:
        if self.speaks:
            self.write(json.dumps(result.as_json()) if self.as_json else printable(str(result), "\n\t"))
            if advice:
                self.say(f"\n{advice}")

    def write(self, text: str) -> None:
        try:
            print(text, file=self.stdout, flush=True)
        except OSError as error:
            if self.stdout is sys.__stdout__:  # Python would try again on the way out.
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            error.filename = "standard output"
            raise

    def _flag(self, keyword: str) -> str | None:
        arguments = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", None)
        return self.flags.get(keyword) or (f"--{keyword}" if hasattr(arguments, keyword) else None)
