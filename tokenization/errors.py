"""The error that the command line shows without a traceback, and how to tell the causes of others."""

import importlib.util
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# safetensors, tokenizers, Arrow and torch each report these with a type of their own, so only the text tells.
NO_ROOM = r"No space left|Disk quota exceeded|File too large|not enough space|PytorchStreamWriter|unexpected pos "
NO_MEMORY = r"^\w*MemoryError|(?i:(can't|cannot) allocate memory|out of memory|not enough memory)|bad_alloc"


class InputError(Exception):
    """Bad input, which the user can put right. The message names the place, the cause and the remedy."""

    def __init__(self, message: str, remedy: str = "") -> None:
        # A message spells a setting as its keyword in backticks, which the command line turns into the flag.
        # A remedy is given apart where the server needs the cause alone, since its clients have no keywords.
        super().__init__(f"{message} {remedy}".rstrip())
        self.cause = message


@contextmanager
def needs_full_install(what: str) -> Iterator[None]:
    """Around imports of the libraries that the light install leaves out."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        pip = "pip" if importlib.util.find_spec("pip") else f"pip --python {quote(sys.prefix)}"
        raise InputError(
            f"{what} needs {library}, which is not installed. For the full install, install torch as the README says, "
            f"with {pip}, and then run this in the project's folder: {pip} install ."
        ) from None


def quote(word: str) -> str:
    """The word as this system's shell takes it, for a command that a message suggests."""
    if sys.platform != "win32":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w.:/\\-]+", word) else '"' + word.replace('"', '""') + '"'


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside one of ours."""
    text = getattr(error, "server_message", None) or str(error)  # The Hub's client puts the server's reason last.
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


def cause_like(pattern: str, error: BaseException | None) -> BaseException | None:
    """The error, or one behind it, whose type and text match `pattern`. Ours quote users' text, so they are skipped."""
    while error and (isinstance(error, InputError) or not re.search(pattern, f"{type(error).__name__}: {error}")):
        error = error.__cause__ or error.__context__
    return error


def printable(text: str, kept: str = "") -> str:
    """The text with its control characters spelled out, so that it cannot command a terminal."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda x: x[0] if x[0] in kept else ascii(x[0])[1:-1], text)
