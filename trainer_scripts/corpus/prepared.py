"""Prepared data: blocks as a `DatasetDict`, beside the tokenizer that made them and a record of how."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from tokenization.errors import InputError, first_line
from tokenization.nfc import composed, reading_nfc, reads_nfc
from tokenization.packing import Packer, Packing
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer

from ..files.folders import read_record, write_record
from ..machine import available_cores
from .sources import PREPARED_RECORD
from .split import Shard, plan_shards
from .text import PARALLEL_FROM, CorpusText

if TYPE_CHECKING:
    import datasets

FORMAT_VERSION = 1
TOKENIZER_FOLDER, COUNTS_FILE = "tokenizer", "token_counts.npy"
CHECKED_BYTES = 1_000_000_000  # About a second's work. A larger set is sampled evenly.
# Blocks count as NFC if, in a sample of so many, composing changes no more than this share of the words.
SAMPLED_BLOCKS, MOST_DECOMPOSED_SHARE = 500, 0.01
REMEDY = "Copy it again, or prepare it anew."


@dataclass(frozen=True)
class Prepared:
    blocks: "datasets.DatasetDict"
    tokenizer: PreTrainedTokenizerBase
    token_counts: NDArray[np.int64]  # How often each id occurs in the training split.
    report: dict[str, Any]


def is_prepared(folder: Path) -> bool:
    return (folder / PREPARED_RECORD).is_file()


def load_prepared(folder: Path) -> Prepared:
    import datasets

    report = read_record(folder / PREPARED_RECORD, FORMAT_VERSION)
    try:
        blocks = datasets.load_from_disk(str(folder.resolve()))
        counts = np.load(folder / COUNTS_FILE)
        if (len(blocks["train"]), len(blocks["validation"])) != (report["train_blocks"], report["validation_blocks"]):
            raise ValueError("blocks are missing")
        data = Prepared(blocks, load_tokenizer(str(folder / TOKENIZER_FOLDER)), counts, report)
        _check_contents(data)
    except (OSError, ValueError, KeyError, EOFError, pyarrow.ArrowException) as error:
        raise InputError(f"{folder} is damaged or incomplete ({first_line(error)}). {REMEDY}") from None
    return data


def with_nfc_tokenizer(data: Prepared) -> Prepared:
    """Data from an earlier release gets a tokenizer that reads NFC, unless its blocks teach another form."""
    if reads_nfc(data.tokenizer.backend_tokenizer):
        return data
    blocks = data.blocks["train"]
    sample = blocks[:: math.ceil(len(blocks) / SAMPLED_BLOCKS)]["input_ids"]
    words = " ".join(data.tokenizer.backend_tokenizer.decode_batch(sample)).split()
    if sum(word != composed(word) for word in words) > MOST_DECOMPOSED_SHARE * len(words):
        return data
    return replace(data, tokenizer=reading_nfc(data.tokenizer))


def is_block(ids: NDArray[np.int64], start_id: int) -> bool:
    """Whether ids look like an undamaged block. Training asks this of each, since a large set is only sampled before.

    No text gives id 0, which is `<s>` or unused, and a failing disk mostly leaves zeros.
    """
    return len(ids) > 1 and bool(ids[0] == start_id and ids[1:].min() > 0)


def _check_contents(data: Prepared) -> None:
    start_id, size, digest = data.tokenizer.cls_token_id, len(data.tokenizer), xxhash.xxh3_128()
    chunks = [chunk for split in ("train", "validation") for chunk in data.blocks[split].data["input_ids"].chunks]
    stride = math.ceil(4 * data.report["blocks"] * data.report["max_length"] / CHECKED_BYTES)
    for chunk in chunks[::stride]:
        chunk.validate(full=True)
        ids, starts = chunk.flatten().to_numpy(), chunk.offsets.to_numpy()
        digest.update(ids)
        is_divided = np.array_equal(np.flatnonzero(ids == start_id), starts[:-1] - starts[0])
        if not is_divided or ids.min(initial=0) < 0 or ids.max(initial=0) >= size:
            raise ValueError("blocks are overwritten")
    if stride == 1 and digest.hexdigest() != data.report["digest"]:
        raise ValueError("blocks have changed")
    counted = int(data.token_counts.sum()) + len(data.blocks["validation"].data["input_ids"].combine_chunks().flatten())
    room = data.report["blocks"] * data.report["max_length"]
    if data.token_counts[start_id] != data.report["train_blocks"] or round(counted / room, 4) != data.report["fill"]:
        raise ValueError(f"{COUNTS_FILE} has changed")


def write_prepared(
    text: CorpusText,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    packing: Packing,
    folder: Path,
    scratch: Path,
    workers: int | None = None,
) -> dict[str, Any]:
    """Pack `text` into `folder`, and return the report that is stored with it."""
    import datasets

    shards, packer = plan_shards(text), Packer(tokenizer, max_length, packing)
    if workers is None:
        workers = available_cores() if len(text) >= PARALLEL_FROM else 1
    blocks = datasets.DatasetDict(
        validation=_pack(text, [s for s in shards if s.held_out > 0], packer, "validation", scratch, 1),
        train=_pack(text, [s for s in shards if s.held_out < 1], packer, "train", scratch, workers),
    )
    if not len(blocks["train"]) or not len(blocks["validation"]):
        raise InputError(
            f"{', '.join(text.report['corpus'])}: {len(text):,} characters are too few for one block to train on "
            f"and one to hold out. Add text, or lower `max_length` from {max_length}."
        )

    digest = xxhash.xxh3_128()
    counts, held_out_counts = (
        _count_tokens(blocks[split], len(tokenizer), digest) for split in ("train", "validation")
    )
    all_counts = counts + held_out_counts
    block_count = len(blocks["train"]) + len(blocks["validation"])
    report = {
        **text.report,
        "packing": packing,
        "max_length": max_length,
        "tokens": int(all_counts.sum() - all_counts[packer.start_id] - all_counts[packer.end_id]),
        "blocks": block_count,
        "train_blocks": len(blocks["train"]),
        "validation_blocks": len(blocks["validation"]),
        "fill": round(float(all_counts.sum()) / (block_count * max_length), 4),
        "digest": digest.hexdigest(),
    }
    # Naming the number of files keeps them the same for any number of workers.
    files = {split: 1 + rows.data.nbytes // 500_000_000 for split, rows in blocks.items()}
    datasets.DatasetDict(train=blocks["train"], validation=blocks["validation"]).save_to_disk(
        str(folder.resolve()), num_shards=files
    )
    save_tokenizer(tokenizer, folder / TOKENIZER_FOLDER)
    np.save(folder / COUNTS_FILE, counts)
    write_record(folder / PREPARED_RECORD, FORMAT_VERSION, report)
    return report


def _pack(
    text: CorpusText, shards: list[Shard], packer: Packer, split: str, scratch: Path, workers: int
) -> "datasets.Dataset":
    import datasets

    features = datasets.Features(input_ids=datasets.List(datasets.Value("int32")))
    if not shards:
        return datasets.Dataset.from_dict({"input_ids": []}, features)

    def pack_one(rows: pyarrow.Table) -> pyarrow.Table:
        shard = shards[rows["shard"][0].as_py()]
        blocks = packer("".join(text[start:end] for start, end in shard.spans))
        held_out = max(1, round(shard.held_out * len(blocks))) if shard.held_out else 0
        kept = len(blocks) - held_out
        return _as_table(blocks[:kept] if split == "train" else blocks[kept:])

    workers = min(workers, len(shards))
    numbers = datasets.Dataset.from_dict({"shard": range(len(shards))}).with_format("arrow")
    return numbers.map(
        pack_one,
        batched=True,
        batch_size=1,
        remove_columns=["shard"],
        features=features,
        cache_file_name=str(scratch / f"{split}.arrow"),
        new_fingerprint=split,
        num_proc=workers if workers > 1 else None,
        desc=f"Packing the {split} split",
    ).with_format(None)


def _as_table(blocks: list[list[int]]) -> pyarrow.Table:
    offsets = np.cumsum([0, *map(len, blocks)], dtype=np.int32)
    ids = np.fromiter(itertools.chain.from_iterable(blocks), dtype=np.int32, count=offsets[-1])
    return pyarrow.table({"input_ids": pyarrow.ListArray.from_arrays(offsets, ids)})


def _count_tokens(blocks: "datasets.Dataset", vocab_size: int, digest: xxhash.xxh3_128) -> NDArray[np.int64]:
    counts = np.zeros(vocab_size, dtype=np.int64)
    for chunk in blocks.data["input_ids"].chunks:
        ids = chunk.flatten().to_numpy()
        counts += np.bincount(ids, minlength=vocab_size)
        digest.update(ids.tobytes())
    return counts
