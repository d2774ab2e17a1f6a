"""The digests by which a stored run knows its rows. What is hashed here is a stored format."""

from collections.abc import Iterable
from typing import Any

import xxhash

from ..tasks.shared.examples import Example
from ..tasks.shared.task import Task

ROW_KEYS = ("input_ids", "labels", "start_positions", "end_positions")


def digest(spellings: Iterable[str]) -> str:
    hashed = xxhash.xxh3_128()
    for spelling in spellings:
        hashed.update(spelling.encode())
    return hashed.hexdigest()


def examples_digest(task: Task, examples: list[Example], with_labels: bool) -> str:
    pairs = [ascii((example.inputs, example.target)) for example in examples]
    return digest([ascii(list(task.labels)), *pairs] if with_labels else pairs)


def tokens_digest(rows: Iterable[dict[str, Any]]) -> str:
    return digest(ascii({key: row[key] for key in ROW_KEYS if key in row}) for row in rows)
