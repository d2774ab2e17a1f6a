"""Extractive question answering, over sliding windows. `<s>` stands for no answer in this window."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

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
from .shared.metrics import Scores, answer_scores
from .shared.qa_files import Answer, read_answers, unnest_squad
from .shared.reader import whole
from .shared.task import QUESTION, SENTENCE, Encoded, Example, Mistake, Prediction, Task, folded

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


class QuestionAnswering(Task):
    name, head, main_score, pipeline_tag, predicts = "qa", "ForQuestionAnswering", "f1", "question-answering", Extract
    usage = (
        "AutoModelForQuestionAnswering, AutoTokenizer",
        """tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForQuestionAnswering.from_pretrained(name)
inputs = tokenizer("Where does Ada live?", "Ada lives in London.", return_tensors="pt")
output = model(**inputs)
print(tokenizer.decode(inputs["input_ids"][0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))""",
    )
    text_names = [["question"]]
    pair_names = [("question", name) for name in CONTEXT_NAMES]
    label_names = [["answers", "answer", "answertext"]]
    weight_decay, long_texts, hub_parameters = 0.01, "covered", ("top_k", "handle_impossible_answer")
    reads_every_token = points_at_tokens = calibrates = True

    @classmethod
    def fits(cls, config: Config) -> bool:
        return True

    def open_table(self, argument: str | Table, options: TableOptions, flags: Columns, purpose: str) -> Table:
        return super().open_table(argument, replace(options, unnest=unnest_squad), flags, purpose)

    def find_columns(self, table: Table, flags: Columns, labelled: bool) -> Columns:
        if not flags.text_pair:
            context = guess_column(table, [[name] for name in CONTEXT_NAMES], flags.names())
            if context is None or len(table.columns) < 2:
                raise not_found(table, "`text_pair`", "needs a question and a context in each row")
            flags = replace(flags, text_pair=context)
        return super().find_columns(table, flags, labelled)

    def needs_pairs(self) -> bool:
        return True

    def inputs(self, row: Row, columns: Columns) -> list[str] | None:
        assert columns.text and columns.text_pair
        # Offsets count from the start of the context as it was given.
        question = self.trimmed(text_in(row, columns.text))
        context = Context(whole(text_in(row, columns.text_pair), row))
        context.typed = as_text(cell(row, columns.text_pair), row, columns.text_pair)
        return [question, context] if (question and context) or self.answers_blanks else None

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        assert columns.label
        corrected = []
        for example, row in zip(examples, rows, strict=True):
            example.target, moved = read_answers(row, columns.label[0], example.inputs[1], for_training=not self.labels)
            if moved:
                corrected.append(row.place)
        if corrected:
            table.note(
                f"{len(corrected):,} answer_start value(s) were off, and the nearest match is used; "
                f"the first is {corrected[0].removeprefix(f'{table.source}, ')}"
            )
        if self.labels:
            return self
        if not any(example.target for example in examples):
            raise InputError(f"{table.source}: no question has an answer. Add some that do, or check `label`.")
        return replace(self, labels=("start", "end")).with_config(always_answers=all(x.target for x in examples))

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

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Scores:
        unanswerable = fmean(not example.target for example in examples)
        scores = [
            answer_scores(
                [answer.text for answer in example.target],
                self.decode(example.inputs, item, logits).answer,
            )
            for example, item, logits in zip(examples, encoded, outputs, strict=True)
        ]
        exact, f1 = map(fmean, zip(*scores, strict=True))
        return {"exact_match": exact, "f1": f1, "majority_baseline": unanswerable}

    def confidences(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Confidences:
        found = list(map(self.decode, (example.inputs for example in examples), encoded, outputs))
        answers = ([answer.text for answer in example.target] for example in examples)
        are_exact = [answer_scores(true, given.answer)[0] for true, given in zip(answers, found, strict=True)]
        return np.array([given.probability for given in found]), np.array(are_exact, bool)

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        found, answers = self.decode(example.inputs, encoded, outputs), [answer.text for answer in example.target]
        is_exact = answer_scores(answers, found.answer)[0]
        return None if is_exact else Mistake(list(dict.fromkeys(answers)), found.answer, found.probability)

    def example_input(self) -> Any:
        return {"question": QUESTION, "context": SENTENCE}

    def for_hub_parameters(self, parameters: Mapping[str, Any]) -> Self:
        if parameters.get("top_k", 1) > 1:
            raise InputError("Only the best answer is given. Leave top_k out.")
        may_abstain = parameters.get("handle_impossible_answer", not self.config.always_answers)
        return self.with_config(always_answers=not may_abstain)

    def target_for_digest(self, target: list[Answer]) -> str:
        return "[" + ", ".join(f"Answer(text={answer.text!a}, start={answer.start})" for answer in target) + "]"

    def group_of(self, example: Example) -> str:
        return folded(example.inputs[1])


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
