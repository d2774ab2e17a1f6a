"""A short run of each training command on the device, with its default precision and loader processes."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trainer_scripts
from trainer_scripts.cli.quickstart import python_documents

LINES, LATER_ROWS, STEPS = 2500, 500, 60


def trials(device: str) -> Iterator[tuple[str, bool]]:
    """What each run reached, and whether that shows learning. The text is Python's own documentation."""
    lines = list(itertools.islice((line for text in python_documents() for line in text.splitlines()), LINES))
    rows = [{"text": line[:60], "label": str(" the " in line[:60])} for line in lines]
    first_rows, later_rows = rows[:-LATER_ROWS], rows[-LATER_ROWS:]
    with tempfile.TemporaryDirectory() as scratch:
        first, fitted, small = (Path(scratch, name) for name in ("first", "fitted", "small"))
        short: dict[str, Any] = {"device": device, "steps": STEPS, "batch_size": 8}

        result = trainer_scripts.pretrain(lines, out=first, size="tiny", vocab_size=500, **short)
        loss, unigram = result.masked_loss, result.unigram_loss
        yield f"pretrain: masked_loss {loss:.2f}, unigram_loss {unigram:.2f}", loss < unigram

        result = trainer_scripts.pretrain(lines, out=fitted, start_from=first, fit_vocabulary=True, **short)
        loss, unigram = result.masked_loss, result.unigram_loss
        yield f"pretrain --fit-vocabulary: masked_loss {loss:.2f}, unigram_loss {unigram:.2f}", loss < unigram

        tuned = first
        for name, train, epochs in [("finetune", first_rows, 3), ("finetune further", later_rows, 1)]:
            start, tuned = tuned, Path(scratch, name)
            tuning = trainer_scripts.finetune(
                start, task="classify", train=train, epochs=epochs, out=tuned, device=device
            )
            assert tuning.evaluation
            matthews = tuning.evaluation.scores["matthews"]
            yield f"{name}: matthews {matthews:.2f}", matthews > 0.5

        result = trainer_scripts.shrink(tuned, [row["text"] for row in rows], out=small, **short)
        yield f"shrink: agreement {result.agreement:.2f}", (result.agreement or 0) > 0.7
