"""The file of the scored rows that the model got wrong. It quotes their texts, so it is never uploaded."""

from pathlib import Path
from typing import Any

from ..files import folders
from ..files.writers import RowWriter
from ..runs.folder import RunFolder
from ..tasks.shared.examples import texts_of
from ..tasks.shared.task import Answered, Task

MISTAKES_FILE = "mistakes.csv"


def mistakes_file(folder: RunFolder) -> Path:
    return folder.work / MISTAKES_FILE


def write_mistakes(folder: RunFolder, task: Task, answered: list[Answered]) -> None:
    """Write the surest first: those are the likeliest to have a wrong label. With none, there is no file."""
    rows: list[dict[str, Any]] = []
    for example, item, logits in answered:
        if mistake := task.mistake(example, item, logits):
            texts = {f"text_{n}" if n > 1 else "text": x for n, x in enumerate(texts_of(example.inputs), 1)}
            found = {"label": mistake.label, "predicted": mistake.predicted, task.mistake_size: mistake.size}
            rows.append({**texts, **found, "place": example.place})
    if not rows:
        return
    rows.sort(key=lambda row: -row[task.mistake_size])
    with folders.scratch_folder(folder.scratch / "mistakes", folder.path) as scratch:
        staging = folders.new_staging(scratch)
        RowWriter(mistakes_file(folder)).write([rows], staging / MISTAKES_FILE)
        folders.publish(staging, folder.work, MISTAKES_FILE)
