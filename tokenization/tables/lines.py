"""Bytes to lines, for files and pipes alike: compression, the text encoding, and the limit on one record."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import pyarrow
import webencodings

from ..errors import InputError, first_line

# In characters. text8, the best-known corpus on a single line, has 100 million.
LONGEST_RECORD = 128_000_000
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
READ_SIZE = 1 << 16
STREAM = "standard input"
# Every control character that text has no use for. Tab, line ends, form feed and escape are not among them.
CONTROL = re.compile(r"[\0-\x08\x0e-\x19\x1c-\x1f]")


class NotTextError(InputError):
    """The bytes are not text in the encoding that was tried."""


class BinaryFileError(NotTextError):
    """Nor would they be in another."""


def encoding_named(name: str | None) -> webencodings.Encoding:
    """As in browsers: a file that is said to be Latin-1 has cp1252's quotes and dashes."""
    try:
        codec = codecs.lookup(io.TextIOWrapper(io.BytesIO(), name or "utf-8").encoding)
    except LookupError:
        raise InputError(f"`encoding` {name} is unknown. Use a name such as cp1252, latin-1 or shift_jis.") from None
    return webencodings.lookup("latin1") if codec.name == "iso8859-1" else webencodings.Encoding(codec.name, codec)


@contextmanager
def open_bytes(path: Path | None) -> Iterator[Any]:
    """Open a file, or standard input for None, undoing the compression that its first bytes announce."""
    try:
        with path.open("rb") if path else nullcontext(sys.stdin.buffer) as opened:
            raw: Any = opened if hasattr(opened, "peek") else io.BufferedReader(cast(Any, opened))
            magic = raw.peek(10)
            if magic.startswith(b"\x1f\x8b"):
                yield gzip.GzipFile(fileobj=raw)
            elif re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", magic):
                yield bz2.BZ2File(raw)
            elif magic.startswith(b"\xfd7zXZ\x00"):
                yield lzma.LZMAFile(raw)  # noqa: SIM115 (closing `raw` is enough)
            elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
                yield io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
            else:
                yield raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        name = path or STREAM
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{name} cannot be read: {error.strerror}. Check the file, or leave it out.") from None
        raise InputError(f"{name} is truncated or damaged ({first_line(error)}). Copy or download it again.") from None


def read_lines(path: Path | None, encoding: str | None, as_they_end: bool = False) -> Iterator[str]:
    """A byte order mark decides, else `encoding`, else UTF-8. Lines end in "\\n", unless `as_they_end`."""
    source, number, held, size = str(path or STREAM), 1, list[str](), 0
    newlines = io.IncrementalNewlineDecoder(None, translate=not as_they_end)
    with open_bytes(path) as stream:
        try:
            for count, text in enumerate(itertools.chain(_decoded(stream, encoding), [""])):
                if not count and _is_binary(text):
                    raise _binary(source)
                for piece in io.StringIO(newlines.decode(text, final=not text), newline=""):
                    held.append(piece)
                    if (size := size + len(piece)) > LONGEST_RECORD:
                        raise too_long(f"{source}, line {number}", "Break it into lines.")
                    if "\0" in piece:
                        raise NotTextError(f"{source}, line {number}: holds NUL bytes, so it is damaged. Remove them.")
                    if piece[-1] in "\r\n":
                        yield "".join(held).removeprefix("\ufeff")  # Files joined with `cat` keep their marks.
                        number, held, size = number + 1, [], 0
        except UnicodeError as error:
            raise _undecodable(source, number, error) from None
    if held:
        yield "".join(held).removeprefix("\ufeff")


def unpacked_size(path: Path, limit: int) -> int:
    """In bytes. Counting stops soon after `limit`."""
    size = 0
    with open_bytes(path) as stream:
        while size <= limit and (chunk := stream.read(16 * READ_SIZE)):
            size += len(chunk)
    return size


def is_utf8(path: Path) -> bool:
    try:
        return all(line is not None for line in read_lines(path, None))
    except NotTextError:
        return False


def too_long(place: str, remedy: str) -> InputError:
    return InputError(f"{place}: longer than {LONGEST_RECORD:,} characters, the limit for one record. {remedy}")


def _decoded(stream: Any, encoding: str | None) -> Iterator[str]:
    chunks = iter(lambda: stream.read1(READ_SIZE), b"")
    if stream.peek(4).startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # The web has no UTF-32.
        return codecs.iterdecode(chunks, "utf-32")
    text: Iterator[str] = webencodings.iter_decode(chunks, encoding_named(encoding), "strict")[0]
    return text


def _is_binary(start: str) -> bool:
    return start.startswith("%PDF-") or len(CONTROL.findall(start)) > 0.05 * len(start)


def _binary(source: str) -> BinaryFileError:
    return BinaryFileError(
        f"{source} is a binary file, not text. Leave it out or, if it is UTF-16 without a byte order mark, "
        "pass `encoding` utf-16-le."
    )


def _undecodable(source: str, line: int, error: UnicodeError) -> InputError:
    place, cause = source, first_line(error)
    if isinstance(error, UnicodeDecodeError):
        if line == 1 and not error.encoding.startswith("utf-16") and _is_binary(error.object.decode("latin-1")):
            return _binary(source)
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        place, cause = f"{source}, line {line}", f"byte 0x{error.object[error.start]:02X}: {error.reason}"
    return NotTextError(
        f"{place}: cannot be decoded ({cause}). Name the file's encoding with `encoding`, for example cp1252, cp1251 "
        "or shift_jis. If it is UTF-8, it is damaged or truncated there."
    )
