"""A short run of each training command on the device, with its default precision and loader processes."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trainer_scripts
from trainer_scripts.cli.quickstart import python_documents

LINES, STEPS = 2000, 60


def trials(device: str) -> Iterator[tuple[str, bool]]:
    """What each run reached, and whether that shows learning. The text is Python's own documentation."""
    lines = list(itertools.islice((line for text in python_documents() for line in text.splitlines()), LINES))
    rows = [{"text": line[:60], "label": str(" the " in line[:60])} for line in lines]
    with tempfile.TemporaryDirectory() as scratch:
        first, fitted, tuned, small = (Path(scratch, name) for name in ("first", "fitted", "tuned", "small"))
        short: dict[str, Any] = {"device": device, "steps": STEPS, "batch_size": 8}

        result = trainer_scripts.pretrain(lines, out=first, size="tiny", vocab_size=500, **short)
        loss, unigram = result.masked_loss, result.unigram_loss
        yield f"pretrain: masked_loss {loss:.2f}, unigram_loss {unigram:.2f}", loss < unigram

        result = trainer_scripts.pretrain(lines, out=fitted, start_from=first, fit_vocabulary=True, **short)
        loss, unigram = result.masked_loss, result.unigram_loss
        yield f"pretrain --fit-vocabulary: masked_loss {loss:.2f}, unigram_loss {unigram:.2f}", loss < unigram

        tuning = trainer_scripts.finetune(first, task="classify", train=rows, epochs=3, out=tuned, device=device)
        assert tuning.evaluation
        matthews = tuning.evaluation.scores["matthews"]
        yield f"finetune: matthews {matthews:.2f}", matthews > 0.5

        result = trainer_scripts.shrink(tuned, [row["text"] for row in rows], out=small, **short)
        yield f"shrink: agreement {result.agreement:.2f}", result.agreement > 0.7
