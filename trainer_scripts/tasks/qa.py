"""Extractive question answering, over sliding windows. `<s>` stands for no answer in this window."""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenization.errors import InputError
from tokenization.nfc import whole_offsets

from ..arrays import Floats, log_sum_exp
from ..checkpoints.config import Config
from ..files.columns import Columns, as_text, cell, guess_column, not_found, text_in
from ..files.opening import TableOptions
from ..files.table import Row, Table
from .shared.confidence import Confidences
from .shared.encoding import windows
from .shared.examples import Example, folded
from .shared.metrics import Scores, answer_scores
from .shared.qa_files import read_answers, unnest_squad
from .shared.reader import whole
from .shared.task import Answered, Encoded, Mistake, Prediction, Task
from .shared.task_reader import Labelled, TaskReader

LONGEST_QUESTION = 64
LONGEST_ANSWER = 30  # In tokens, as in BERT's and RoBERTa's SQuAD scripts.
CONTEXT_NAMES = ["context", "passage", "paragraph", "text"]


@dataclass(frozen=True)
class Extract(Prediction):
    """An answer, with its place in the context. No answer is ""."""

    answer: str
    start: int | None
    end: int | None
    probability: float


class Context(str):
    """A context with plain line ends. It remembers how it was `typed`, since offsets count in that."""

    typed = ""

    def as_typed(self, found: dict[str, Any]) -> dict[str, Any]:
        if found["start"] is None or len(self.typed) <= len(self):
            return found
        breaks = [match.start() - n for n, match in enumerate(re.finditer("\r\n", self.typed))]
        start, end = (found[side] + bisect_left(breaks, found[side]) for side in ("start", "end"))
        return found | {"answer": self.typed[start:end], "start": start, "end": end}


@dataclass
class Windows:
    lead: int  # How many tokens come before the context in each window.
    starts: list[int]  # The context token with which each begins.
    offsets: np.ndarray  # [context tokens, 2], in characters.


class QuestionReader(TaskReader["QuestionAnswering"]):
    text_names = [["question"]]
    pair_names = [("question", name) for name in CONTEXT_NAMES]
    label_names = [["answers", "answer", "answertext"]]

    def open_table(self, argument: str | Table, options: TableOptions, flags: Columns, purpose: str) -> Table:
        return super().open_table(argument, replace(options, unnest=unnest_squad), flags, purpose)

    def find_columns(self, table: Table, flags: Columns, labelled: bool) -> Columns:
        if not flags.text_pair:
            context = guess_column(table, [[name] for name in CONTEXT_NAMES], flags.names())
            if context is None or len(table.columns) < 2:
                raise not_found(table, "`text_pair`", "needs a question and a context in each row")
            flags = replace(flags, text_pair=context)
        return super().find_columns(table, flags, labelled)

    def inputs(self, row: Row, columns: Columns) -> list[str] | None:
        assert columns.text and columns.text_pair
        # Offsets count from the start of the context as it was given.
        question = self.trimmed(text_in(row, columns.text))
        context = Context(whole(text_in(row, columns.text_pair), row))
        context.typed = as_text(cell(row, columns.text_pair), row, columns.text_pair)
        return [question, context] if (question and context) or self.answers_blanks else None

    def read_targets(self, found: Labelled) -> "QuestionAnswering":
        (examples, rows, table, *_), task = found, self.task
        corrected = []
        for example, row in zip(examples, rows, strict=True):
            example.target, moved = read_answers(
                row, found.label_column, example.inputs[1], for_training=not task.labels
            )
            example.group = folded(example.inputs[1])
            if moved:
                corrected.append(row.place)
        if corrected:
            table.note(
                f"{len(corrected):,} answer_start value(s) were off, and the nearest match is used; "
                f"the first is {corrected[0].removeprefix(f'{table.source}, ')}"
            )
        if task.labels:
            return task
        if not any(example.target for example in examples):
            raise InputError(f"{table.source}: no question has an answer. Add some that do, or check `label`.")
        return replace(task, labels=("start", "end")).with_config(always_answers=all(x.target for x in examples))


class QuestionAnswering(Task):
    read_by, head, main_score, predicts = QuestionReader, "ForQuestionAnswering", "f1", Extract
    long_texts, calibrates, weight_decay = "covered", True, 0.01

    @classmethod
    def fits(cls, config: Config) -> bool:
        return True

    def needs_pairs(self) -> bool:
        return True

    def encode(self, inputs: list[str]) -> Encoded:
        question, context = self.encoder.encode_enough(inputs[0]), self.encoder.encode(inputs[1])
        room, (before, between, _) = self.encoder.room(is_pair=True), self.encoder.around_two
        asked, ids = question[: min(LONGEST_QUESTION, room // 2)], context.ids
        parts = [seen for seen, _ in windows(len(ids), room - len(asked))]
        offsets = whole_offsets(self.encoder.backend, inputs[1], context)
        return Encoded(
            [self.encoder.joined(asked, ids[seen.start : seen.stop]) for seen in parts],
            truncated=len(asked) < len(question),
            layout=Windows(
                len(before + asked + between), [seen.start for seen in parts], np.array(offsets).reshape(-1, 2)
            ),
        )

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        layout, rows = encoded.layout, []
        first = last = -1
        if example.target:
            text, start = example.target[0]
            first = int(np.searchsorted(layout.offsets[:, 1], start, side="right"))
            last = int(np.searchsorted(layout.offsets[:, 0], start + len(text))) - 1
        for ids, begin in zip(encoded.sequences, layout.starts, strict=True):
            shift = layout.lead - begin
            inside = begin <= first <= last and last + shift < len(ids) - 1
            start, end = (first + shift, last + shift) if inside else (0, 0)
            rows.append({"input_ids": ids, "start_positions": start, "end_positions": end})
        return rows

    def decode(self, inputs: list[str], encoded: Encoded, outputs: list[Floats]) -> Extract:
        found = _best_answer(inputs[1], encoded, outputs, may_abstain=not self.config.always_answers)
        return Extract(
            **(inputs[1].as_typed(found) if isinstance(inputs[1], Context) else found), truncated=encoded.truncated
        )

    def score(self, answered: list[Answered]) -> Scores:
        _, exact, f1 = zip(*(self._judged(*x) for x in answered), strict=True)
        unanswerable = fmean(not x.example.target for x in answered)
        return {"exact_match": fmean(exact), "f1": fmean(f1), "majority_baseline": unanswerable}

    def confidences(self, answered: list[Answered]) -> Confidences:
        found, exact, _ = zip(*(self._judged(*x) for x in answered), strict=True)
        return np.array([given.probability for given in found]), np.array(exact, bool)

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        found, exact, _ = self._judged(example, encoded, outputs)
        answers = list(dict.fromkeys(answer.text for answer in example.target))
        return None if exact else Mistake(answers, found.answer, found.probability)

    def _judged(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> tuple[Extract, float, float]:
        """The model's answer, with its exact match and its F1."""
        found = self.decode(example.inputs, encoded, outputs)
        return found, *answer_scores([answer.text for answer in example.target], found.answer)


def _best_answer(context: str, encoded: Encoded, outputs: list[Floats], may_abstain: bool) -> dict[str, Any]:
    """The best span of any window, unless even the window least inclined to it prefers no answer."""
    layout, spans, abstentions = encoded.layout, [], []
    for ids, begin, logits in zip(encoded.sequences, layout.starts, outputs, strict=True):
        total = float(log_sum_exp(logits[[0, *range(layout.lead, len(ids) - 1)]].T).sum())
        abstentions.append((float(logits[0].sum()), total))
        offsets = layout.offsets[begin : begin + len(ids) - 1 - layout.lead].tolist()
        blank = np.array([not context[start:end].strip() for start, end in offsets], dtype=bool)
        if blank.all():
            continue
        starts, ends = np.where(blank[:, None], -np.inf, logits[layout.lead : len(ids) - 1]).T
        following = sliding_window_view(np.pad(ends, (0, LONGEST_ANSWER - 1), constant_values=-np.inf), LONGEST_ANSWER)
        scores = starts[:, None] + following  # [first token, length - 1]
        first, extra = divmod(int(scores.argmax()), LONGEST_ANSWER)
        spans.append((float(scores[first, extra]), total, offsets[first][0], offsets[first + extra][1]))
    none_score, none_total = min(abstentions)
    if not spans or (may_abstain and none_score > max(spans)[0]):
        return {"answer": "", "start": None, "end": None, "probability": float(np.exp(none_score - none_total))}
    score, total, start, end = max(spans)
    answer = context[start:end].strip()
    start = context.index(answer, start)
    return {"answer": answer, "start": start, "end": start + len(answer), "probability": float(np.exp(score - total))}
