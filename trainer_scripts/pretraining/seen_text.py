"""Recognising the text that a model has trained on, so that a run which starts from it is not scored on that.

A model keeps fingerprints: hashes of the runs of characters in its training blocks, whatever tokenizer cut them. Of a
large corpus it keeps the lowest, which are a fair sample that any other text can be compared with.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from tokenization.errors import first_line
from tokenization.model_files import TRAINING_TEXT_FILE, damaged, find_file

from ..corpus.prepared import Prepared
from ..corpus.text import folded

if TYPE_CHECKING:
    import datasets

log = logging.getLogger(__name__)

Fingerprints = NDArray[np.uint64]

RUN_CHARACTERS = 32  # About seven words of English. It is a power of two.
MOST_FINGERPRINTS = 1 << 19  # 4 MB.
MOST_TOKENS = 16_000_000  # That are fingerprinted. A larger corpus is sampled evenly.
SEEN_SHARE = 0.2  # A block counts as seen from this share of its runs on. Any text repeats some phrases.
MOST_SEARCHED_BLOCKS, MOST_MOVED_BLOCKS = 20_000, 256
BLOCKS_AT_ONCE = 500
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def stored_fingerprints(model: str | None) -> Fingerprints:
    """In rising order. A model that was made elsewhere has none."""
    if not (model and (file := find_file(model, TRAINING_TEXT_FILE))):
        return np.zeros(0, np.uint64)
    try:
        return np.asarray(np.load(file), np.uint64)
    except (ValueError, EOFError) as error:
        raise damaged(model, TRAINING_TEXT_FILE, first_line(error)) from None


def fingerprints_after(data: Prepared, earlier: Fingerprints, held_out_is_unseen: bool) -> Fingerprints:
    """What a model has seen once it has also trained on `data`."""
    # What the held-out blocks share with the others is the corpus's own repetition, and they stay fit to score on.
    spared = [found for _, found in _in_batches(data, "validation", 1)] if held_out_is_unseen else []
    held_out = np.unique(np.concatenate([earlier[:0], *spared]))
    seen = earlier
    for _, found in _in_batches(data, "train", math.ceil(data.token_counts.sum() / MOST_TOKENS)):
        if len(seen) == MOST_FINGERPRINTS:
            found = found[found < seen[-1]]
        merged = np.sort(np.concatenate([seen, np.sort(found)]), kind="stable")
        is_first = np.append(True, merged[1:] != merged[:-1])[: len(merged)]
        seen = merged[is_first][:MOST_FINGERPRINTS]
    return np.setdiff1d(seen, held_out, assume_unique=True)


def with_unseen_held_out(data: Prepared, seen: Fingerprints) -> Prepared | None:
    """The data with only unseen blocks held out. None if it has no such block.

    If that leaves under half of them, up to half of the unseen training blocks take their place.
    """
    import datasets

    if not len(seen):
        return data
    train, held_out = data.blocks["train"], data.blocks["validation"]
    kept = _unseen_blocks(data, "validation", seen)
    if len(kept) == len(held_out):
        return data
    moved = []
    if 2 * len(kept) < len(held_out):
        unseen = _unseen_blocks(data, "train", seen)
        count = min(len(held_out) - len(kept), len(unseen) // 2, MOST_MOVED_BLOCKS)
        moved = [unseen[number * len(unseen) // count] for number in range(count)]
    if not kept and not moved:
        return None
    log.info(f"The model has trained on {len(held_out) - len(kept):,} of the held-out blocks, so they are not scored.")
    moved_ids = [train[block]["input_ids"] for block in moved]
    scored = [held_out[block]["input_ids"] for block in kept] + moved_ids
    counts = data.token_counts.copy()
    for ids in moved_ids:
        np.subtract.at(counts, ids, 1)
    blocks = datasets.DatasetDict(
        train=_without(train, moved), validation=datasets.Dataset.from_dict({"input_ids": scored}, held_out.features)
    )
    return replace(data, blocks=blocks, token_counts=counts)


def paragraphs_of(block: list[int], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """The ids of each paragraph, or part of one, in a block."""
    return [list(ids) for is_end, ids in groupby(block[1:], tokenizer.sep_token_id.__eq__) if not is_end]


def _without(blocks: "datasets.Dataset", numbers: list[int]) -> "datasets.Dataset":
    """Slices of the table, which stays on the disk."""
    import datasets

    parts = map(range, [0, *(number + 1 for number in numbers)], [*numbers, len(blocks)])
    return datasets.concatenate_datasets([blocks.select(part) for part in parts if part])


def _unseen_blocks(data: Prepared, split: str, seen: Fingerprints) -> list[int]:
    size = len(data.blocks[split])
    stride = math.ceil(size / MOST_SEARCHED_BLOCKS) if split == "train" else 1
    numbers = range(0, size, stride)
    leads = np.zeros(len(numbers))
    for owners, found in _in_batches(data, split, stride):
        is_sampled = found <= seen[-1]
        owners, found = owners[is_sampled], found[is_sampled]
        is_seen = seen[np.searchsorted(seen, found)] == found
        leads += np.bincount(owners, is_seen - SEEN_SHARE, minlength=len(numbers))
    return [number for number, lead in zip(numbers, leads, strict=True) if lead <= 0]


def _in_batches(data: Prepared, split: str, stride: int) -> Iterator[tuple[NDArray[np.int64], Fingerprints]]:
    """The fingerprints of every `stride`th block, each with its block's place among those."""
    blocks = data.blocks[split]
    numbers = range(0, len(blocks), stride)
    for first in range(0, len(numbers), BLOCKS_AT_ONCE):
        batch = blocks[numbers[first : first + BLOCKS_AT_ONCE]]["input_ids"]
        by_block = [paragraphs_of(block, data.tokenizer) for block in batch]
        texts = data.tokenizer.backend_tokenizer.decode_batch([ids for block in by_block for ids in block])
        found, counts = _of_paragraphs(texts)
        owners = np.repeat(first + np.arange(len(batch)), list(map(len, by_block)))
        yield np.repeat(owners, counts), found


def _of_paragraphs(texts: list[str]) -> tuple[Fingerprints, NDArray[np.int64]]:
    """The hashes of the runs within each text, and how many each has. A short text is one run."""
    bare = [folded(text).decode().ljust(RUN_CHARACTERS) for text in texts]
    hashes = np.frombuffer("".join(bare).encode("utf-32-le"), "<u4").astype(np.uint64)
    length = 1
    while length < RUN_CHARACTERS:  # Two runs side by side make one of twice the length.
        hashes = (hashes[:-length] * MULTIPLIER + hashes[length:]) * MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        length *= 2
    counts = np.array(list(map(len, bare))) - (RUN_CHARACTERS - 1)
    starts = np.arange(counts.sum()) + (RUN_CHARACTERS - 1) * np.repeat(np.arange(len(bare)), counts)
    return hashes[starts], counts
