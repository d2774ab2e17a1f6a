"""What a command gives back. Results go to standard output, and all else to standard error."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from tokenization.errors import printable

LONGEST_LIST = 20


@dataclass
class Result:
    fields: dict[str, Any]
    text: str | None = None  # How to show the fields, where a list of them would not do.
    advice: str = ""
    failure: str = ""  # Set if the result is worth printing and yet the command failed.

    def as_text(self) -> str:
        return list_fields(self.fields) if self.text is None else self.text


class RunStopped(Exception):
    """Training ended early, with its checkpoints in order."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def say(message: str) -> None:
    """Of the processes of a distributed run, the first speaks for all. Errors do not come through here."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(message, "\n\t"), file=sys.stderr, flush=True)


def list_fields(fields: dict[str, Any]) -> str:
    width = max(map(len, fields)) + 2
    lines = []
    for name, value in fields.items():
        items = value if isinstance(value, list) else [] if value is None else [value]
        if len(items) > LONGEST_LIST:
            items = [*items[:LONGEST_LIST], f"and {len(items) - LONGEST_LIST} more (--json lists them all)"]
        lines += [f"{'' if number else name:<{width}}{_shown(item)}" for number, item in enumerate(items)]
    return "\n".join(lines)


def _shown(value: object) -> str:
    return f"{value:,}" if isinstance(value, int | float) and not isinstance(value, bool) else printable(str(value))
