"""One run of one arm: the fast recipe through `Trainer`, scored on held-out blocks that all arms share."""

import math
import random
import statistics
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments, set_seed

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM
from modeling_roberta_repro.configuration import SIZES
from tokenization.prepared import Prepared
from trainer_scripts.data_order import Row, TrainingSteps
from trainer_scripts.hardware import choose_device, has_bf16
from trainer_scripts.held_out import HeldOut
from trainer_scripts.initialisation import start_with_neighbours
from trainer_scripts.masked_blocks import RowPadder
from trainer_scripts.processes import Processes
from trainer_scripts.recipes import FROM_SCRATCH

from .arms import Arm
from .examples import Examples
from .next_sentence import WithNextSentence

CURVE_POINTS = 6
RECIPE_FIELDS = ("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")


class Runs:
    def __init__(self, size: str, full: Prepared, doc: Prepared) -> None:
        self.size, self.recipe, self.data = size, FROM_SCRATCH["fast"][size], full
        self.held_out, self.pad = HeldOut(full), RowPadder(full.tokenizer)
        self.blocks = {"full": list(full.blocks["train"]["input_ids"]), "doc": list(doc.blocks["train"]["input_ids"])}

    def run(self, arm: Arm, seed: int, unit_tokens: int) -> dict[str, Any]:
        """Returns `curve`, pairs of tokens seen and `masked_loss`, and the `seconds` that it took."""
        tokens, blocks = arm.length * unit_tokens, self.blocks["full" if arm.inputs == "full" else "doc"]
        block_tokens = statistics.fmean(map(len, blocks))
        if arm.epochs:
            count = min(len(blocks), max(2, round(tokens / arm.epochs / block_tokens)))
            blocks = random.Random(seed).sample(blocks, count)
        steps = max(1, round(tokens / block_tokens / arm.batch_size))
        model, examples = self._model(seed), Examples(blocks, self.data.tokenizer, arm, seed)
        scorer = _Scorer(model, self.held_out, tokens)
        with tempfile.TemporaryDirectory() as scratch:
            trainer = Trainer(
                WithNextSentence(model) if arm.inputs == "pairs" else model,
                self._arguments(arm, steps, seed, scratch),
                self._collate,
                TrainingSteps(examples, arm.batch_size, arm.batch_size, steps, 0),
                callbacks=[scorer],
            )
            trainer.remove_callback(PrinterCallback)
            seconds = trainer.train().metrics["train_runtime"]
        return {"curve": scorer.curve, "seconds": seconds}

    def _model(self, seed: int) -> RobertaReproForMaskedLM:
        set_seed(seed)
        dropout = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], self.recipe.dropout)
        config = RobertaReproConfig(**SIZES[self.size], **dropout, vocab_size=len(self.data.tokenizer))
        model = RobertaReproForMaskedLM(config)
        start_with_neighbours(model, self.data)
        return model

    def _arguments(self, arm: Arm, steps: int, seed: int, scratch: str) -> TrainingArguments:
        device = choose_device(None)
        return TrainingArguments(
            scratch,
            **{name: getattr(self.recipe, name) for name in RECIPE_FIELDS},
            # The paper also raises the rate with the batch. Adam's usual rule is the square root.
            learning_rate=self.recipe.learning_rate * math.sqrt(arm.batch_size / self.recipe.batch_size),
            warmup_steps=self.recipe.warmup_share,
            max_steps=steps,
            per_device_train_batch_size=arm.batch_size,
            seed=seed,
            use_cpu=device.type == "cpu",
            bf16=has_bf16(device),
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )

    def _collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = self.pad([{name: x for name, x in row.items() if name != "is_next"} for row in rows])
        if rows[0]["is_next"] is not None:
            batch["is_next"] = torch.tensor([int(row["is_next"]) for row in rows])
        return batch


class _Scorer(TrainerCallback):
    def __init__(self, model: RobertaReproForMaskedLM, held_out: HeldOut, tokens: float) -> None:
        self.model, self.held_out, self.tokens = model, held_out, tokens
        self.curve: list[tuple[int, float]] = []

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        done = state.global_step / state.max_steps
        if done >= (len(self.curve) + 1) / CURVE_POINTS:
            self.curve.append((round(done * self.tokens), self.held_out.masked_loss(self.model, 32, Processes())))
