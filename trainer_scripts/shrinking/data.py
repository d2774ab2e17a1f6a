"""The texts that the student learns from or is compared on, their order and their masks."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.masking import Masker
from tokenization.errors import InputError

from ..files.progress import in_chunks
from ..inference.answers import CHUNK_ROWS
from ..runs.batches import Sequences, TrainingRow, shuffled
from ..tasks.shared.encoding import Pair
from ..tasks.shared.examples import Example, copy_key
from ..tasks.shared.task import Encoded

if TYPE_CHECKING:
    from .adapters import ModelAdapter

log = logging.getLogger(__name__)

HELD_OUT_SHARE, MOST_HELD_OUT, MOST_HELD_OUT_TOKENS = 0.05, 500, 16_000
FEWEST = 10
SAMPLE_TOKENS, FEWEST_SAMPLED = 2048, 2


class Ids:
    """A sequence's ids, in a tenth of the memory that a list takes."""

    __slots__ = ("array", "second")

    def __init__(self, ids: list[int]) -> None:
        self.array, self.second = np.array(ids, dtype="<i4"), ids.second if isinstance(ids, Pair) else None

    def __len__(self) -> int:
        return len(self.array)

    def as_list(self) -> list[int]:
        return self.array.tolist() if self.second is None else Pair(self.array.tolist(), self.second)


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


def hold_out_texts(
    adapter: "ModelAdapter", encode: Callable[[Any], Encoded], rows: list[Any], name: str, scored: list[Example]
) -> Texts:
    """Part the texts into those to learn from and those to compare on. None of the `scored` is learned.

    Copies stay together, and the choice depends on the content alone. `encode` gives the student's ids.
    """

    def key_of(item: Any) -> bytes:
        return xxhash.xxh3_128_digest(copy_key(item).encode())

    items, groups = adapter.items(rows), defaultdict[bytes, list[int]](list)
    each = (item for chunk in in_chunks(items, CHUNK_ROWS, "Encoding") for item in chunk)
    encoded = [list(map(Ids, encode(item).sequences)) for item in each]
    digests = [xxhash.xxh3_128_digest(b"".join(x.array.tobytes() for x in several)) for several in encoded]
    keys = list(map(key_of, items))
    barred = set(map(key_of, adapter.items([example.inputs for example in scored])))
    for number, key in enumerate(keys):
        if key not in barred:
            groups[key].append(number)
    if items and not groups:
        raise InputError(f"All of {name} is in `eval` too. Give `eval` other rows, or leave it out.")
    if copies := sum(key in barred for key in keys):
        log.warning(
            f"{copies:,} of the {len(items):,} {adapter.item_name} are in `eval` too, and are not learned from."
        )
    if len(groups) < FEWEST:
        raise InputError(
            f"{name} gives {len(groups)} different {adapter.item_name}, and at least {FEWEST} are needed. "
            "Add texts: a few thousand make a good student."
        )
    held, room = dict[bytes, int](), MOST_HELD_OUT_TOKENS
    for key in sorted(groups)[: min(max(round(HELD_OUT_SHARE * len(groups)), 1), MOST_HELD_OUT)]:
        if room > 0:
            held[key] = groups[key][0]
            room -= sum(map(len, encoded[held[key]]))
    trained = [number for number, key in enumerate(keys) if key in groups and key not in held]
    return Texts(
        rows=rows,
        trained=[items[number] for number in trained],
        held_out=[items[number] for number in held.values()],
        sequences=[ids for number in trained for ids in encoded[number]],
        held_out_sequences=[ids for number in held.values() for ids in encoded[number]],
        digest=xxhash.xxh3_128_hexdigest(b"".join(x for x, key in zip(digests, keys, strict=True) if key in groups)),
    )


class DistillationExample(NamedTuple):
    """A sequence on which the student should match the teacher."""

    number: int  # Examples of one number have the same ids.
    ids: list[int]
    asked: list[int]  # The positions of its masks, if it has any.


class DistillationExamples:
    """The sequences, pass after pass. Each keeps its place in the batch, and so the process that has its states."""

    def __init__(self, sequences: list[Ids], batch_size: int, seed: int, masker: Masker | None) -> None:
        self.sequences, self.batch_size, self.seed, self.masker = sequences, batch_size, seed, masker
        self.pass_steps = math.ceil(len(sequences) / batch_size)

    def __getitem__(self, item: int) -> TrainingRow:
        step, place = divmod(item, self.batch_size)
        done, step = divmod(step, self.pass_steps)
        turn = shuffled(step, self.pass_steps, f"{self.seed} {done} {place}")
        number = (turn * self.batch_size + place) % len(self.sequences)
        return {"example": self.example(self.sequences[number], item if self.masker else number)}

    def sample(self) -> list[DistillationExample]:
        """The first examples that the student learns, which the teacher has to read anyway."""
        examples, tokens = list[DistillationExample](), 0
        while len(examples) < FEWEST_SAMPLED or (tokens < SAMPLE_TOKENS and len(examples) < len(self.sequences)):
            examples.append(self[len(examples)]["example"])
            tokens += len(examples[-1].ids)
        return examples

    def held_out(self, sequences: list[Ids]) -> list[DistillationExample]:
        """As many of the first sequences as make a sample. They are numbered from -1 down."""
        count = max(1, int((np.cumsum(list(map(len, sequences))) <= SAMPLE_TOKENS).sum()))
        return [self.example(ids, -1 - number) for number, ids in enumerate(sequences[:count])]

    def example(self, ids: Ids, number: int) -> DistillationExample:
        if not self.masker:
            return DistillationExample(number, ids.as_list(), [])
        masked, labels = self.masker(ids.array, np.random.default_rng([self.seed, abs(number)]))
        return DistillationExample(number, masked.tolist(), np.flatnonzero(labels != IGNORED).tolist())


class Batch(Sequences):
    """A micro-batch of examples."""

    def __init__(self, examples: Sequence[DistillationExample], has_token_types: bool) -> None:
        # An empty one still goes through the model, since the other processes wait for its gradients.
        super().__init__([example.ids for example in examples] or [[0]], has_token_types)
        self.examples = examples

    def asked(self) -> list[int]:
        """The tokens whose outputs are compared, counted through all the sequences."""
        return [start + place for start, x in zip(self.starts(), self.examples, strict=True) for place in x.asked]


def collate(rows: Sequence[TrainingRow | None], has_token_types: bool) -> dict[str, Any]:
    return Batch([row["example"] for row in rows if row], has_token_types).as_batch()
