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

import webencodings

from tokenization.errors import InputError, first_line, needs_full_install

# In characters. text8, the best-known corpus on a single line, has 100 million.
LONGEST_RECORD = 128_000_000
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
READ_SIZE = 1 << 16
STREAM = "standard input"


class BinaryFileError(InputError):
    """The file holds no text. One that was found in a folder is skipped."""


def encoding_named(name: str | None) -> webencodings.Encoding:
    """The encoding of this name. As in browsers, Latin-1 stands for cp1252, which adds quotes and dashes."""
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
                with needs_full_install(f"{path or STREAM}, which is compressed with zstd,"):
                    import pyarrow
                yield io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
            else:
                yield raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        name = path or STREAM
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{name} cannot be read: {error.strerror}. Check the file, or leave it out.") from None
        raise InputError(f"{name} is truncated or damaged ({first_line(error)}). Copy or download it again.") from None


def read_lines(path: Path | None, encoding: str | None, keep_line_ends: bool = False) -> Iterator[str]:
    """The lines of a file, or of standard input for None. A byte order mark decides, else `encoding`, else UTF-8.

    Each line ends in "\\n", unless `keep_line_ends`.
    """
    source, number, held, size = str(path or STREAM), 1, list[str](), 0
    newlines = io.IncrementalNewlineDecoder(None, translate=not keep_line_ends)
    with open_bytes(path) as stream:
        try:
            chunks = iter(lambda: stream.read1(READ_SIZE), b"")
            texts, _ = webencodings.iter_decode(chunks, encoding_named(encoding), "strict")
            for count, text in enumerate(itertools.chain(texts, [""])):
                if count == 0 and "\0" in text:
                    raise _binary(source)
                for piece in io.StringIO(newlines.decode(text, final=not text), newline=""):
                    held.append(piece)
                    if (size := size + len(piece)) > LONGEST_RECORD:
                        raise too_long(f"{source}, line {number}", "Break it into lines.")
                    if "\0" in piece:
                        raise InputError(f"{source}, line {number}: holds NUL bytes, so it is damaged. Remove them.")
                    if piece[-1] in "\r\n":
                        yield "".join(held).removeprefix("\ufeff")  # Files joined with `cat` keep their marks.
                        number, held, size = number + 1, [], 0
        except UnicodeError as error:
            raise _undecodable(source, number, error) from None
    if held:
        yield "".join(held).removeprefix("\ufeff")


def unpacked_size(path: Path, limit: int) -> int:
    """A file's size in bytes once it is decompressed. Counting stops soon after `limit`."""
    size = 0
    with open_bytes(path) as stream:
        while size <= limit and (chunk := stream.read(16 * READ_SIZE)):
            size += len(chunk)
    return size


def too_long(place: str, remedy: str) -> InputError:
    return InputError(f"{place}: longer than {LONGEST_RECORD:,} characters, the limit for one record. {remedy}")


def _binary(source: str) -> BinaryFileError:
    return BinaryFileError(
        f"{source} is a binary file, with NUL bytes. Leave it out, or save it as UTF-8. For UTF-16 without a byte "
        "order mark, pass `encoding` utf-16-le."
    )


def _undecodable(source: str, line: int, error: UnicodeError) -> InputError:
    place, cause = source, first_line(error)
    if isinstance(error, UnicodeDecodeError):
        if line == 1 and b"\0" in error.object and not error.encoding.startswith("utf-16"):
            return _binary(source)
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        place, cause = f"{source}, line {line}", f"byte 0x{error.object[error.start]:02X}: {error.reason}"
    return InputError(
        f"{place}: cannot be decoded ({cause}). Name the file's encoding with `encoding`, for example cp1252, cp1251 "
        "or shift_jis. If it is UTF-8, it is damaged or truncated there."
    )
