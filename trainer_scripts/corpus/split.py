"""Which text is held out, and how the corpus divides into shards that are packed independently.

Shards depend on the text alone, so any number of workers makes the same blocks.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .text import CorpusText

HELD_OUT_SHARE, MOST_HELD_OUT_CHARACTERS = 0.05, 1_000_000
SHARD_CHARACTERS = 1_000_000
# However short the documents, this many are enough to choose among.
MOST_CANDIDATES = 200_000

Span = tuple[int, int]


@dataclass(frozen=True)
class Shard:
    """Spans of the corpus that are packed together. The last `held_out` share of its blocks is held out."""

    spans: list[Span]
    held_out: float = 0.0


class TrainingText:
    """A corpus without its held-out text, to within a block.

    A vocabulary is learned from this, since tokens from the held-out text would tell a model which words to expect.
    """

    def __init__(self, text: CorpusText) -> None:
        self.text, self.spans = text, list[Span]()
        for shard in plan_shards(text):
            for start, end in shard.spans:
                kept_end = end - round(shard.held_out * (end - start))
                inner = text.bounds[slice(*np.searchsorted(text.bounds, [start, kept_end]))].tolist()
                self.spans += [(a, b) for a, b in itertools.pairwise([start, *inner, kept_end]) if a < b]

    def __len__(self) -> int:
        return sum(end - start for start, end in self.spans)

    def shuffled_passages(self) -> Iterator[str]:
        for number in np.random.default_rng(0).permutation(len(self.spans)):
            yield self.text[slice(*self.spans[number])]


def plan_shards(text: CorpusText) -> list[Shard]:
    """Hold out whole documents in the order of their hashes or, if too few fit, the end of one."""
    budget = max(1, min(int(HELD_OUT_SHARE * len(text)), MOST_HELD_OUT_CHARACTERS))
    keys, starts, ends = _lowest_keyed_documents(text)
    # Copies of a document share a key, and are held out together or not at all.
    _, group_of = np.unique(keys, return_inverse=True)
    sizes = np.bincount(group_of, ends - starts)
    taken, room = np.zeros(len(sizes), dtype=bool), budget
    for group, size in enumerate(sizes.tolist()):
        if size <= room:
            taken[group], room = True, room - size

    chosen = taken[group_of]
    held = sorted(zip(starts[chosen].tolist(), ends[chosen].tolist(), strict=True))
    shards = [Shard(held, held_out=1.0)] if held else []
    removed, donor_starts = held, set[int]()
    if room > budget / 2 and not chosen.all():
        donor = int(np.flatnonzero(~chosen)[0])
        end = int(ends[donor])
        # Start at a passage boundary or at the document's start, where a block can begin.
        boundary = text.bounds[np.searchsorted(text.bounds, max(end - room - 1, 0), side="right") - 1]
        start = int(max(boundary, starts[donor]))
        shards.append(Shard([(start, end)], held_out=min(room / (end - start), 1.0)))
        removed, donor_starts = sorted([*held, (start, end)]), {start}
    shards += _training_shards(text, removed, donor_starts)
    return sorted(shards, key=lambda shard: shard.spans[0])


def _lowest_keyed_documents(text: CorpusText) -> NDArray[np.int64]:
    """Rows of keys, starts and ends, sorted by key. Memory does not grow with the number of documents."""
    kept, previous_end, first_row = np.zeros((3, 0), dtype=np.int64), 0, 0
    highest = 2**32
    for rows in text.passages.select_columns(["document_keys", "document_ends"]).with_format("arrow").iter(256):
        keys, local_ends = (rows[name].combine_chunks() for name in ("document_keys", "document_ends"))
        row_starts = text.bounds[first_row : first_row + len(rows)]
        ends = np.repeat(row_starts, local_ends.value_lengths().to_numpy()) + local_ends.flatten().to_numpy()
        first_row += len(rows)
        if len(ends):
            documents = np.stack([keys.flatten().to_numpy(), np.append(previous_end, ends[:-1]), ends])
            previous_end = ends[-1]
            kept = np.concatenate([kept, documents[:, documents[0] < highest]], axis=1)
        if kept.shape[1] > 2 * MOST_CANDIDATES:
            lower = np.partition(kept[0], MOST_CANDIDATES)[MOST_CANDIDATES]
            if lower > kept[0].min():
                highest, kept = lower, kept[:, kept[0] < lower]
    return kept[:, np.argsort(kept[0], kind="stable")]


def _training_shards(text: CorpusText, removed: list[Span], forced_ends: set[int]) -> list[Shard]:
    """What is left of the corpus, in order. A shard also ends at each of `forced_ends`."""
    shards, spans, size = [], [], 0
    gap_starts, gap_ends = [0, *(end for _, end in removed)], [*(start for start, _ in removed), len(text)]
    for start, gap_end in zip(gap_starts, gap_ends, strict=True):
        while start < gap_end:
            boundary = np.searchsorted(text.bounds, min(start + SHARD_CHARACTERS - size, gap_end))
            end = min(int(text.bounds[boundary]), gap_end)
            spans.append((start, end))
            size, start = size + end - start, end
            if size >= SHARD_CHARACTERS:
                shards.append(Shard(spans))
                spans, size = [], 0
        if gap_end in forced_ends and spans:
            shards.append(Shard(spans))
            spans, size = [], 0
    return [*shards, Shard(spans)] if spans else shards
