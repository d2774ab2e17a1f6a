"""What is timed: batches of real text, the same for every contender."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sentencex
import torch
from transformers import AutoTokenizer

from modeling_roberta_repro import DataCollatorForDynamicMasking
from modeling_roberta_repro.configuration import SIZES
from tokenization.errors import InputError
from trainer_scripts.cli.quickstart import python_documents

from .worker import OFFICIAL, Batch

SORTED_TEXTS, BATCH_TEXTS = 1024, 32
PRETRAINING = {"base": ("base", 4, 512), "small": ("small", 32, 128)}  # The size, the sequences and their length.


@dataclass(frozen=True)
class Work:
    title: str
    warm_up: list[Batch]
    turns: list[list[Batch]]  # What each contender runs in each round.
    size: str = "base"
    head: str | None = None  # None is inference with the encoder.

    def operations(self, turn: list[Batch]) -> float:
        """Multiplications and additions in the products that real tokens need, whoever runs them."""
        width, layers = SIZES[self.size]["hidden_size"], SIZES[self.size]["num_hidden_layers"]
        lengths = np.concatenate([batch["attention_mask"].sum(1) for batch in turn])
        forward = layers * float((24 * width**2 * lengths + 4 * width * lengths**2).sum())
        if self.head == "ForMaskedLM":
            forward += 2 * width * (width + 50_265) * sum(int((batch["labels"] >= 0).sum()) for batch in turn)
        return 3 * forward if self.head else forward


def real_tokens(turn: list[Batch]) -> int:
    return sum(int(batch["attention_mask"].sum()) for batch in turn)


class Works:
    def __init__(self, text: Path | None, rounds: int, model: str = OFFICIAL) -> None:
        self.rounds, self.tokenizer = rounds, AutoTokenizer.from_pretrained(model)
        prose = " ".join((text.read_text(encoding="utf-8-sig") if text else " ".join(python_documents())).split())
        sentences = [sentence.strip() for sentence in sentencex.segment("en", prose[:1_000_000])]
        if len(sentences) < SORTED_TEXTS:
            raise InputError(
                f"{text} has {len(sentences)} sentences, and {SORTED_TEXTS} are needed. Give a longer text."
            )
        self.sentences = random.Random(0).sample(sentences, SORTED_TEXTS)
        self.tokenizer.backend_tokenizer.no_truncation()  # MiniLM's is stored with one.
        self.ids = self.tokenizer.backend_tokenizer.encode(prose[:200_000], add_special_tokens=False).ids

    def mixed(self) -> Work:
        batches = [self._padded(self.sentences[start : start + BATCH_TEXTS]) for start in (0, BATCH_TEXTS)]
        share = real_tokens(batches) / sum(batch["input_ids"].size for batch in batches)
        return Work(f"mixed lengths, batch 32, {share:.0%} real", batches[:1], [batches] * self.rounds)

    def sorted(self) -> Work:
        """The rounds share the batches out, so that all the texts are run once."""
        texts = sorted(self.sentences, key=lambda text: len(self.tokenizer.tokenize(text)))
        batches = [self._padded(texts[start : start + BATCH_TEXTS]) for start in range(0, len(texts), BATCH_TEXTS)]
        turns = [batches[number :: self.rounds] for number in range(min(self.rounds, len(batches)))]
        return Work("1,024 texts sorted by length", [self._padded(texts[16:48])], turns)

    def sentence(self) -> Work:
        return Work("one sentence, 1 x 24", [self._full(1, 24)] * 3, [[self._full(1, 24)] * 10] * 2 * self.rounds)

    def long(self) -> Work:
        return Work("2 x 512", [self._full(2, 512)], [[self._full(2, 512)]] * 2 * self.rounds)

    def paragraphs(self) -> Work:
        return Work("paragraphs, 64 x 128", [self._full(64, 128)], [[self._full(64, 128)]] * self.rounds)

    def shapes(self) -> Iterator[list[Batch]]:
        """Four lots of 2,500 batches, no two of one shape. Each has one long text among short ones."""
        shapes = random.Random(0).sample(list(itertools.product(range(1, 21), range(13, 513))), 10_000)
        for start in range(0, len(shapes), 2_500):
            batches = [self._full(*shape) for shape in shapes[start : start + 2_500]]
            for batch in batches:
                batch["attention_mask"][1:, 4:] = 0
            yield batches

    def calibration(self) -> list[Batch]:
        return [self._padded([text]) for text in self.sentences[-32:]]

    def pretraining(self, size: str, sequences: int, length: int) -> Work:
        torch.manual_seed(0)
        masked = DataCollatorForDynamicMasking(self.tokenizer)(self._full(sequences, length)["input_ids"].tolist())
        batch = {name: x.numpy() for name, x in masked.items()}
        return Work(f"{size}, {sequences} x {length}", [batch], [[batch]] * self.rounds, size, "ForMaskedLM")

    def mrpc(self, file: Path) -> Work:
        rows = [line.split("\t") for line in file.read_text(encoding="utf-8-sig").splitlines()[1:]]
        if len(rows) < 32 or any(len(row) != 5 for row in rows):
            raise InputError(f"{file} is not MRPC's train.tsv, which has five columns. Give that file to --mrpc.")
        rows, batches = random.Random(0).sample(rows, 32), []
        for chosen in (rows[:16], rows[16:]):
            labels, _, _, firsts, seconds = map(list, zip(*chosen, strict=True))
            batches.append({**self._padded(firsts, seconds), "labels": np.array(labels).astype(np.int64)})
        return Work("fine-tuning on MRPC, batch 16", batches, [batches] * self.rounds, head="ForSequenceClassification")

    def _padded(self, *texts: list[str]) -> Batch:
        return dict(self.tokenizer(*texts, padding=True, truncation=True, return_tensors="np"))

    def _full(self, sequences: int, length: int) -> Batch:
        ids = np.array([[0, *self.ids[row * length :][: length - 2], 2] for row in range(sequences)])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
