"""One run of one arm, scored on held-out blocks that all arms share."""

import math
import random
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenization.model_files import MODEL_MARKER
from trainer_scripts.checkpoints.provenance import Provenance
from trainer_scripts.checkpoints.saving import save_model
from trainer_scripts.corpus.prepared import Prepared
from trainer_scripts.files.folders import new_folder
from trainer_scripts.pretraining.data import HeldOut, RowPadder
from trainer_scripts.pretraining.recipes import FROM_SCRATCH, held_rate
from trainer_scripts.runs.batches import TrainingRow, TrainingSteps

from .arms import Arm
from .examples import Examples
from .next_sentence import WithNextSentence
from .starts import first_weights
from .training import Curve, Scorer, train

CURVE_POINTS = 4


class Runs:
    def __init__(self, size: str, packed: dict[str, Prepared]) -> None:
        self.size, self.recipe, self.data = size, FROM_SCRATCH["fast"][size], packed["full"]
        self.held_out, self.pad = HeldOut(self.data), RowPadder(self.data.tokenizer)
        self.blocks = {packing: list(data.blocks["train"]["input_ids"]) for packing, data in packed.items()}

    def run(self, arm: Arm, seed: int, unit_tokens: int, model_folder: Path | None = None) -> Curve:
        tokens, blocks = arm.length * unit_tokens, self.blocks["full" if arm.inputs == "full" else "doc"]
        block_tokens = statistics.fmean(map(len, blocks))
        if arm.epochs:
            count = min(len(blocks), max(2, round(tokens / arm.epochs / block_tokens)))
            blocks = random.Random(seed).sample(blocks, count)
        batch_size = max(1, arm.batch_size * self.recipe.max_length // self.data.report["max_length"])
        steps = max(1, round(tokens / block_tokens / batch_size))
        model = first_weights(self.size, self.data, arm, seed)
        rows = TrainingSteps(Examples(blocks, self.data.tokenizer, arm, seed), batch_size, batch_size, steps, 0)
        scored = {math.ceil(steps * (point + 1) / CURVE_POINTS) for point in range(CURVE_POINTS)}
        curve = train(
            WithNextSentence(model) if arm.inputs == "pairs" else model,
            rows,
            self._collate,
            self.recipe,
            Scorer(model, self.held_out, tokens / steps, lambda step: step in scored),
            **self._schedule(arm, steps),
            per_device_train_batch_size=batch_size,
            seed=seed,
        )
        if model_folder:
            self.data.tokenizer.model_max_length = self.data.report["max_length"]
            shutil.rmtree(model_folder, ignore_errors=True)  # Left by a run that was stopped before it was recorded.
            with new_folder(model_folder, MODEL_MARKER) as staging:
                save_model(model, self.data.tokenizer, staging, "roberta-repro", Provenance("ours"))
        return curve

    def _schedule(self, arm: Arm, steps: int) -> dict[str, Any]:
        # The paper also raises the rate with the batch. Adam's usual rule is the square root.
        rate = arm.rate * self.recipe.learning_rate * math.sqrt(arm.batch_size / self.recipe.batch_size)
        held = held_rate(steps, math.ceil(steps * self.recipe.warmup_share), 0.5) if arm.holds_rate else {}
        return {"learning_rate": rate, "max_steps": steps, **held}

    def _collate(self, rows: Sequence[TrainingRow]) -> dict[str, Tensor]:
        batch = self.pad(rows)
        if rows[0]["is_next"] is not None:
            batch["is_next"] = torch.tensor([int(row["is_next"]) for row in rows])
        return batch
