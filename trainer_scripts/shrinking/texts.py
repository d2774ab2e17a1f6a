"""The unlabelled texts: those that the student learns from, and those that it is compared on."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenization.errors import InputError

from ..inference.batching import CHUNK_ROWS, in_chunks
from .subjects import Subject

HELD_OUT_SHARE, MOST_HELD_OUT, MOST_HELD_OUT_TOKENS = 0.05, 500, 16_000
FEWEST = 10
Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Texts:
    rows: list[Any]  # As they were read. An item is what the model takes at once: a row, a part of one, or several.
    trained: list[Any]
    held_out: list[Any]
    sequences: list[Ids]  # Of the trained items.
    held_out_sequences: list[Ids]
    digest: str

    @property
    def mean_length(self) -> float:
        return sum(map(len, self.sequences)) / len(self.sequences)


def divided(subject: Subject, rows: list[Any], name: str) -> Texts:
    """Copies are held out together, and which are depends on the content alone."""
    items, groups = subject.items(rows), defaultdict[bytes, list[int]](list)
    each = (item for chunk in in_chunks(items, CHUNK_ROWS, "Encoding") for item in chunk)
    encoded = [[np.array(ids, dtype=np.int32) for ids in subject.encode(item).sequences] for item in each]
    keys = [xxhash.xxh3_128_digest(b"".join(x.astype("<i4").tobytes() for x in several)) for several in encoded]
    for number, key in enumerate(keys):
        groups[key].append(number)
    if len(groups) < FEWEST:
        raise InputError(
            f"{name} gives {len(groups)} different {subject.item_name}, and at least {FEWEST} are needed. "
            "Add texts: a few thousand make a good student."
        )
    held, room = dict[bytes, int](), MOST_HELD_OUT_TOKENS
    for key in sorted(groups)[: min(max(round(HELD_OUT_SHARE * len(groups)), 1), MOST_HELD_OUT)]:
        if room > 0:
            held[key] = groups[key][0]
            room -= sum(map(len, encoded[held[key]]))
    trained = [number for number, key in enumerate(keys) if key not in held]
    return Texts(
        rows=rows,
        trained=[items[number] for number in trained],
        held_out=[items[number] for number in held.values()],
        sequences=[ids for number in trained for ids in encoded[number]],
        held_out_sequences=[ids for number in held.values() for ids in encoded[number]],
        digest=xxhash.xxh3_128_hexdigest(b"".join(keys)),
    )
