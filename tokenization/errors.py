"""The error that the command line shows without a traceback."""


class InputError(Exception):
    """Something the user can put right. The message names the place, the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__
