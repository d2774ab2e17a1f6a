"""Bytes to lines: compression, text encodings, and the limit on one record."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import pyarrow

from .errors import InputError, first_line

# In characters. text8, the best-known corpus on a single line, has 100 million.
LONGEST_RECORD = 128_000_000
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
READ_SIZE = 1 << 16

# UTF-32's little-endian mark starts with UTF-16's, so it has to come first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Every control character that text has no use for. Tab, line ends, form feed and escape are not among them.
CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])


class BinaryFileError(InputError):
    """The file holds no text."""


def check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise InputError(f"--encoding {name} is unknown. Use a name such as cp1252, latin-1 or shift_jis.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, undoing the compression that its first bytes announce."""
    try:
        with path.open("rb") as raw:
            magic = raw.peek(10)
            if magic.startswith(b"\x1f\x8b"):
                yield cast(IO[bytes], gzip.GzipFile(fileobj=raw))
            elif re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", magic):
                yield bz2.BZ2File(raw)
            elif magic.startswith(b"\xfd7zXZ\x00"):
                yield lzma.LZMAFile(raw)  # noqa: SIM115 (closing `raw` is enough)
            elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
                yield io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
            else:
                yield raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check the file, or leave it out.") from None
        raise InputError(f"{path} is truncated or damaged ({first_line(error)}). Copy or download it again.") from None


def find_encoding(path: Path, fallback: str | None) -> str:
    """A byte order mark decides. Otherwise UTF-8, or `fallback` for a file that is not UTF-8.

    So one --encoding can serve a folder of mixed files without garbling those that are UTF-8.
    """
    with open_bytes(path) as stream:
        head = stream.read(READ_SIZE)
        for mark, name in BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return name
        wide = fallback is not None and codecs.lookup(fallback).name.startswith(("utf-16", "utf-32"))
        binary = head.startswith(b"%PDF-") or len(head.translate(None, CONTROL_BYTES)) < 0.95 * len(head)
        if fallback and wide and (binary or b"\0" in head):
            return fallback
        if binary:
            raise BinaryFileError(
                f"{path} is a binary file, not text. Leave it out or, if it is UTF-16 without a byte order mark, "
                "pass --encoding utf-16-le."
            )
        if fallback is None:
            return "utf-8"
        while head.isascii() and (head := stream.read(READ_SIZE)):
            pass
        if not head or _is_mostly_utf8(head + stream.read(READ_SIZE)):
            return "utf-8" if head else fallback
    # As in browsers: files said to be Latin-1 have cp1252's quotes and dashes where Latin-1 has control codes.
    return "cp1252" if codecs.lookup(fallback).name == "iso8859-1" else fallback


def _is_mostly_utf8(data: bytes) -> bool:
    """Tells UTF-8 with a few damaged bytes from a legacy encoding, which is seldom valid UTF-8 by chance."""
    text = data.decode("utf-8", "replace")
    damaged = text.count("\ufffd") - data.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) - damaged > 2 * damaged


def read_lines(path: Path, fallback_encoding: str | None) -> Iterator[str]:
    """The file's lines, each ending in "\\n" whatever the file used, except perhaps the last."""
    encoding = find_encoding(path, fallback_encoding)
    with open_bytes(path) as stream:
        yield from decode_lines(stream, encoding, str(path))


def decode_lines(stream: IO[bytes], encoding: str, source: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding)
    number = 0
    try:
        while line := text.readline(LONGEST_RECORD + 1):
            number += 1
            if len(line) > LONGEST_RECORD:
                raise too_long(f"{source}, line {number}", "Break it into lines.")
            if "\0" in line:
                raise InputError(f"{source}, line {number}: holds NUL bytes, so it is binary or damaged. Remove them.")
            yield line.removeprefix("\ufeff")  # Files joined with `cat` keep their marks.
    except UnicodeError as error:
        raise _undecodable(source, encoding, number, error) from None


def too_long(place: str, remedy: str) -> InputError:
    return InputError(f"{place}: longer than {LONGEST_RECORD:,} characters, the limit for one record. {remedy}")


def _undecodable(source: str, encoding: str, lines_read: int, error: UnicodeError) -> InputError:
    place, cause = source, first_line(error)
    if isinstance(error, UnicodeDecodeError):
        # The decoder works a buffer ahead of the last line that it gave out.
        number = lines_read + 1 + error.object[: error.start].decode(error.encoding, "replace").count("\n")
        place, cause = f"{source}, line {number}", f"byte 0x{error.object[error.start]:02X}"
        if error.reason in ("unexpected end of data", "truncated data"):
            return InputError(
                f"{place}: ends in the middle of a character, so it is truncated. Copy it again or, if it is not "
                f"{encoding}, name its encoding with --encoding."
            )
        if encoding == "utf-8-sig" or (encoding == "utf-8" and _is_mostly_utf8(error.object)):
            return InputError(f"{place}: {cause} is damage in a file that is otherwise UTF-8. Correct or remove it.")
    return InputError(
        f"{place}: not valid {encoding.removesuffix('-sig')} ({cause}). Name the file's encoding with --encoding, "
        "for example cp1252, cp1251 or shift_jis, or convert it to UTF-8."
    )
