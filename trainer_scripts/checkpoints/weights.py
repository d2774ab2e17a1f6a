"""A checkpoint's weights as NumPy arrays. Safetensors files are mapped, so processes share them and copy nothing."""

import json
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import safe_open

from roberta_kernels.model import Weights
from tokenization.errors import NO_MEMORY, NO_ROOM, InputError, cause_like, first_line, needs_full_install
from tokenization.model_files import MODEL_MARKER, find_file, read_json

from .config import INT8_TYPE, Config

SAFETENSORS, PICKLED = "model.safetensors", "pytorch_model.bin"
INT8_FILE = "int8.safetensors"  # Transformers looks for no file of this name.
# NumPy has no bf16, so that is held as uint16.
DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8", "I8": "i1"}


@dataclass
class StoredWeights:
    arrays: Weights = field(default_factory=dict)
    maps: list[mmap.mmap] = field(default_factory=list)
    # Each mapped file, held open, with its state when it was mapped. Its name may pass to another file meanwhile.
    files: list[tuple[BinaryIO, tuple[int, int]]] = field(default_factory=list)

    def close(self) -> None:
        for stream, _ in self.files:
            stream.close()

    __del__ = close

    def is_overwritten(self) -> bool:
        """Whether a file was written to in place, which changes the arrays that are mapped from it."""
        return any(_state(stream) != state for stream, state in self.files)

    def copy_to_memory(self) -> None:
        """Let the arrays outlast any change to their files."""
        distinct = {id(array): array for array in self.arrays.values()}  # A tied weight has two names.
        copies = {identity: array.copy() for identity, array in distinct.items()}
        self.arrays = {key: copies[id(array)] for key, array in self.arrays.items()}
        self.close()
        self.maps, self.files = [], []

    def release_pages(self) -> None:
        """Give back the memory of weights that have been copied. A page that is read again comes from the file."""
        if sys.platform != "win32":  # Windows takes such pages back when it needs them.
            for mapped in self.maps:
                mapped.madvise(mmap.MADV_DONTNEED)


def weight_files(name: str, config: Config) -> list[Path]:
    """The one file of a checkpoint's weights, or its shards."""
    choices = [INT8_FILE] if config.model_type == INT8_TYPE else [SAFETENSORS, PICKLED]
    if (named := getattr(config, "transformers_weights", None)) and config.model_type != INT8_TYPE:
        if not isinstance(named, str) or Path(named).name != named:
            raise unreadable_weights(name, f"its transformers_weights, {named!r:.60}, is no file in its folder")
        choices = [named.removesuffix(".index.json")]
    for whole in choices:
        if file := find_file(name, whole):
            return [file]
        if index := read_json(name, f"{whole}.index.json"):
            with _reading(name):
                files = {part: find_file(name, part) for part in sorted(set(index["weight_map"].values()))}
            if absent := [part for part, file in files.items() if not file] or not files and ["shards"]:
                raise unreadable_weights(name, f"it has no {absent[0]}")
            return list(filter(None, files.values()))
    raise unreadable_weights(name, f"it has no {choices[0]}")


def is_pickled(file: Path) -> bool:
    return file.suffix != ".safetensors"


def stored_shapes(name: str, config: Config) -> dict[str, tuple[int, ...]]:
    """The shape of each weight. None is read into memory."""
    shapes: dict[str, tuple[int, ...]] = {}
    for file in weight_files(name, config):
        with _reading(name):
            arrays = _unpickled(name, file, "meta") if is_pickled(file) else read_weights(name, [file]).arrays
        shapes |= {key: tuple(array.shape) for key, array in arrays.items()}
    return shapes


def read_weights(name: str, files: list[Path]) -> StoredWeights:
    """The arrays in these files, by their stored names. One that holds neither floats nor int8 has a void type."""
    stored = StoredWeights()
    for file in files:
        with _reading(name):
            if is_pickled(file):
                stored.arrays |= {key: x.float().numpy() for key, x in _unpickled(name, file, "cpu").items()}
            else:
                stream = file.open("rb")
                stored.files.append((stream, _state(stream)))
                arrays, mapped = _mapped(file, stream)
                stored.arrays |= arrays
                stored.maps.append(mapped)
    return stored


def let_others_read_weights(folder: Path) -> None:
    """Give the weights the permissions of the config. safetensors lets only their owner read them, not a server."""
    for file in folder.glob("*.safetensors"):
        with suppress(OSError):  # Some file systems have no permissions.
            file.chmod((folder / MODEL_MARKER).stat().st_mode)


def unreadable_weights(name: str, cause: str) -> InputError:
    return InputError(f"Cannot load the weights of {name}: {cause}. Copy or download it again.")


def _state(stream: BinaryIO) -> tuple[int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _mapped(file: Path, stream: BinaryIO) -> tuple[Weights, mmap.mmap]:
    with safe_open(file, "numpy"):  # The library checks the header, but it copies arrays.
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(mapped[:8], "little")
    header = {key: entry for key, entry in json.loads(mapped[8:start]).items() if key != "__metadata__"}
    # NumPy refuses an array that would pass the end of its buffer.
    return {
        key: np.ndarray(entry["shape"], DTYPES.get(entry["dtype"], "V0"), mapped, start + entry["data_offsets"][0])
        for key, entry in header.items()
    }, mapped


def _unpickled(name: str, file: Path, device: str) -> dict[str, Any]:
    with needs_full_install(f"{name}, whose weights are a pickle and not {SAFETENSORS},"):
        from transformers.modeling_utils import load_state_dict
    return dict(load_state_dict(str(file), map_location=device))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and pickle each have their own types.
        if isinstance(error, InputError) or cause_like(f"{NO_MEMORY}|{NO_ROOM}", error):
            raise
        raise unreadable_weights(name, first_line(error)) from None
