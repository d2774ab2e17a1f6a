"""Output that is either whole or absent. No other module deletes or replaces a file, and this one only what is ours.

A scratch folder is ours if it holds `MARK`, and any other folder if its own list of contents names all that it holds.
"""

import filecmp
import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import xxhash
from safetensors import SafetensorError, safe_open

from tokenization.errors import InputError, first_line

log = logging.getLogger(__name__)

PARTIAL, MARK, CONTENTS = "_partial", "roberta-repro-scratch.lock", "contents.json"
CONTENTS_VERSION = 1


@contextmanager
def new_folder(out: Path, marker: str) -> Iterator[Path]:
    """Yield a staging folder whose files move into the empty `out` on success, `marker` last."""
    check_unused(out, allowed={PARTIAL})
    with scratch_folder(out / PARTIAL, out) as scratch:
        yield (staging := new_staging(scratch))
        publish(staging, out, marker)


@contextmanager
def new_file(out: Path) -> Iterator[Path]:
    """Yield a staging file that becomes `out` on success."""
    _check_absent(out)
    with scratch_folder(out.with_name(f".{out.name}.partial"), out) as scratch:
        yield (staging := new_staging(scratch) / out.name)
        flush(staging.parent)
        _check_absent(out)
        staging.rename(out)


@contextmanager
def scratch_folder(folder: Path, out: Path) -> Iterator[Path]:
    """A locked folder for unfinished work, which is emptied before and after use."""
    if folder.is_symlink() or (folder.exists() and not (folder / MARK).is_file() and _entries(folder)):
        raise InputError(f"{folder} is in the way, and is not marked as our own. Move it, or change `out`.")
    made = [folder, *(parent for parent in folder.parents if not parent.exists())]
    is_clear = False
    try:
        with locked(folder / MARK, out):
            try:
                _clear(folder)
                yield folder
            finally:
                is_clear = _clear(folder)
                if is_clear and os.name == "posix":
                    # While it is held: afterwards it may be the next run's, and a third could then lock a new one.
                    with suppress(OSError):
                        (folder / MARK).unlink()
    finally:
        if is_clear:
            with suppress(OSError):
                if os.name != "posix":  # Windows deletes no file that is held, be it by us or by the next run.
                    (folder / MARK).unlink(missing_ok=True)
                for path in made:
                    path.rmdir()  # Succeeds only while they are empty.


def scratch_beside(staging: Path) -> AbstractContextManager[Path]:
    """Room for intermediate files on the output's disk, since the system's temporary folder may be small."""
    return scratch_folder(staging.with_name("scratch"), staging.parent)


def new_staging(scratch: Path) -> Path:
    (staging := scratch / "files").mkdir()
    return staging


def check_unused(out: Path, allowed: set[str]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give `out` a new or empty folder.")
    if out.exists() and (present := sorted(_entries(out) - allowed)):
        raise InputError(f"{out} already holds files ({present[0]}). Give `out` a new or empty folder.")


@contextmanager
def locked(lock_file: Path, out: Path) -> Iterator[None]:
    """Hold a lock. The system releases it when its process dies, so a killed run leaves none behind."""
    from filelock import FileLock, Timeout  # It is slow to import, and a command that only prints needs none.

    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{out} is in use by another run. Wait for that one or stop it, or change `out`.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Give `out` a place you can write to.") from None
    try:
        yield
    finally:
        lock.release()


def publish(staging: Path, out: Path, marker: str) -> None:
    """Move finished files into place. Nothing loads a folder without its `marker`, so that goes last."""
    flush(staging)
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == marker):
        target = out / entry.name
        if not (entry.is_file() and target.is_file() and filecmp.cmp(entry, target, shallow=False)):
            _set_aside(target)
        entry.replace(target)
    staging.rmdir()


def move_into_place(staging: Path, target: Path, scratch: Path) -> None:
    """Give a finished folder its list of contents, and then its name."""
    list_contents(staging, staging / CONTENTS, target.name)
    flush(staging)
    vacate(target, scratch)
    staging.rename(target)


def vacate(folder: Path, scratch: Path) -> None:
    """Make room at this path: delete a folder that is ours, and rename anything else."""
    discard(folder, scratch)
    _set_aside(folder)


def discard(folder: Path, scratch: Path) -> None:
    """Delete a folder that `move_into_place` put there, unless someone has renamed it or added to it."""
    with suppress(InputError, OSError):
        listing = read_record(folder / CONTENTS, CONTENTS_VERSION)
        is_ours = listing.get("name") == folder.name and _files_in(folder) <= {CONTENTS, *listing.get("files", ())}
        if is_ours and not folder.is_symlink():  # Moved first, so that a kill cannot leave half of it.
            shutil.rmtree(folder.rename(Path(tempfile.mkdtemp(dir=scratch)) / folder.name))


def withdraw(folder: Path, listing: Path, marker: str) -> None:
    """Delete what an earlier `publish` put into `folder`, `marker` first, except the files that have changed since."""
    checksums = read_record(listing, CONTENTS_VERSION).get("files", {}) if listing.exists() else {}
    for name in sorted(_files_in(folder) & checksums.keys(), key=lambda name: name != marker):
        if checksums[name] and checksums[name] == _checksum(folder / name):
            (folder / name).unlink()
            with suppress(OSError):
                (folder / name).parent.rmdir()  # A module's folder, once it is empty.


def list_contents(folder: Path, listing: Path, known_as: str) -> None:
    files = {name: _checksum(folder / name) for name in sorted(_files_in(folder))}
    write_record(listing, CONTENTS_VERSION, {"name": known_as, "files": files})


def damaged_file(folder: Path, names: Iterable[str], listing: Path) -> str | None:
    """The first of the `names` that is missing, cut or overwritten. Weights are compared with their listed checksum."""
    name = listing.name
    try:
        checksums = read_record(listing, CONTENTS_VERSION)["files"] if listing.exists() else {}
        for name in names:
            if (file := folder / name).suffix == ".json":
                json.loads(file.read_bytes())
            elif file.suffix == ".safetensors":
                with safe_open(file, "np"):
                    if checksums.get(name) and checksums[name] != _checksum(file):
                        return name
            else:
                with zipfile.ZipFile(file) as archive:
                    if archive.testzip():
                        return name
    except (InputError, OSError, ValueError, KeyError, EOFError, SafetensorError, zipfile.BadZipFile):
        return name
    return None


def flush(folder: Path) -> None:
    """Get files onto the disk before a rename declares them whole, in case the machine goes down."""
    for name in _files_in(folder):
        with (folder / name).open("rb+") as stream:
            os.fsync(stream.fileno())


def write_record(path: Path, version: int, fields: dict[str, Any]) -> None:
    with scratch_folder(path.with_name(f".{path.name}.partial"), path) as scratch:
        (scratch / path.name).write_text(json.dumps({"format_version": version, **fields}, indent=2), encoding="utf-8")
        flush(scratch)
        (scratch / path.name).replace(path)


def read_record(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        is_newer = (stored := fields.pop("format_version")) > newest_version
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Restore it, or start in a new folder.") from None
    if is_newer:
        raise InputError(
            f"{path} has format version {stored}, and this release reads up to {newest_version}. Upgrade roberta-repro."
        )
    return dict(fields)


def _check_absent(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out} already exists. Remove it, or give `out` another name.")


def _set_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.old-{number}") for number in itertools.count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        log.warning(f"{path} was in the way, and is now {kept.name}.")


def _clear(scratch: Path) -> bool:
    for entry in map(scratch.joinpath, _entries(scratch) - {MARK}):
        with suppress(OSError):
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    return _entries(scratch) <= {MARK}


def _entries(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()} if folder.is_dir() else {folder.name}


def _files_in(folder: Path) -> set[str]:
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file() and file.name != MARK}


def _checksum(file: Path) -> str | None:
    if file.suffix in (".pt", ".arrow"):  # They are large, and are checked in other ways.
        return None
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, cast(Any, xxhash.xxh3_128)).hexdigest()
