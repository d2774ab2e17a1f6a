"""Output that is either whole or absent, and never replaces what the user had."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import InputError, first_line

PARTIAL = "_partial"


@contextmanager
def new_folder(out: Path, marker: str) -> Iterator[Path]:
    """Yield a staging folder whose files move into the empty `out` on success, `marker` last."""
    check_unused(out, allowed={PARTIAL})
    created, partial = not out.exists(), out / PARTIAL
    with locked(partial / "lock", out):
        try:
            staging = emptied(partial / "files")
            yield staging
            publish(staging, out, marker)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            if created:
                with suppress(OSError):
                    out.rmdir()  # Succeeds only if nothing was published.


@contextmanager
def new_file(out: Path) -> Iterator[Path]:
    """Yield a staging file that becomes `out` on success."""
    _check_absent(out)
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Give --out a place you can write to.") from None
    try:
        yield partial
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
        _check_absent(out)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def _check_absent(out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} already exists. Remove it, or give --out another name.")


@contextmanager
def scratch_beside(staging: Path) -> Iterator[Path]:
    """Room for intermediate files on the output's disk, since the system's temporary folder may be small."""
    scratch = emptied(staging.with_name("scratch"))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def check_unused(out: Path, allowed: set[str]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a new or empty folder.")
    if out.exists() and (present := sorted({entry.name for entry in out.iterdir()} - allowed)):
        raise InputError(f"{out} already holds files ({present[0]}). Give --out a new or empty folder.")


@contextmanager
def locked(lock_file: Path, out: Path) -> Iterator[None]:
    """The system releases this lock when its process dies, so a killed run leaves none behind."""
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{out} is in use by another run. Wait for that one or stop it, or change --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Give --out a folder you can write to.") from None
    try:
        yield
    finally:
        lock.release()


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def publish(staging: Path, out: Path, marker: str) -> None:
    """Move finished files into place. Nothing loads a folder without its `marker`, so that goes last."""
    flush(staging)
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == marker):
        entry.replace(out / entry.name)


def flush(folder: Path) -> None:
    """Get files onto the disk before a rename declares them whole, in case the machine goes down."""
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())


def write_record(path: Path, version: int, fields: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8") as stream:
        json.dump({"format_version": version, **fields}, stream, indent=2)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)


def read_record(path: Path, version: int) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        stored = fields.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Restore it, or start in a new folder.") from None
    if stored != version:
        raise InputError(
            f"{path} has format version {stored}, and this release reads {version}. Upgrade roberta-repro."
        )
    return dict(fields)
