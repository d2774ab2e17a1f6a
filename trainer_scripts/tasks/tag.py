"""Tagging words. A word's first token carries its tag, and a long text is covered by windows."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from modeling_roberta_repro.losses import IGNORED
from tokenization.errors import InputError
from tokenization.tables.columns import TEXT_NAMES, Columns, as_structure, as_text, cell, is_blank, listed, obvious
from tokenization.tables.opening import TableReading
from tokenization.tables.rows import Row, Table

from ..results import Result
from .annotations import character_spans, holds_spans, tags_of, was_annotated, word_spans
from .encoding import windows
from .entities import Span, entity_spans, marks_entities, split_words
from .labels import LabelIds, collect_labels, label_key, label_text, missing_label
from .metrics import Scores, class_scores, majority_share, overlap_scores
from .reader import whole
from .tag_files import WORD_NAMES, open_tagged
from .task import Encoded, Example, Prediction, Task


@dataclass
class Words:
    text: str
    spans: list[tuple[int, int]]

    @classmethod
    def joined(cls, words: list[str]) -> "Words":
        starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
        return cls(" ".join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)])


@dataclass(frozen=True)
class Entity(Result):
    label: str
    text: str
    start: int
    end: int
    probability: float


@dataclass(frozen=True)
class Entities(Prediction):
    entities: list[Entity]


class Tag(Task):
    name, head, pipeline_tag, predicts = "tag", "ForTokenClassification", "token-classification", Entities
    usage = ("pipeline", 'print(pipeline("token-classification", model=name, aggregation_strategy="first")(TEXT))')
    roles, takes_words, long_texts, has_named_labels = (), True, "covered", True
    text_names = [WORD_NAMES, *TEXT_NAMES]
    pair_names = ()
    label_names = [
        ["tags", "labels", "tag", "label"],
        ["nertags", "ner"],
        ["entities", "spans"],
        ["upos"],
        ["postags", "pos"],
    ]
    rate_factor = 5 / 3  # Entities are few among the words, and are learned late at the usual rate.

    @property
    def chosen_by(self) -> str:
        return "f1" if marks_entities(self.labels) else "accuracy"

    def open_table(self, argument: str | Table, reading: TableReading, flags: Columns, purpose: str) -> Table:
        return open_tagged(argument, reading, flags.text, self.labels if purpose == "predict" else None)

    def find_columns(self, table: Table, flags: Columns, labelled: bool) -> Columns:
        # Beside spans of characters, as in Prodigy's files, the words are not the text.
        spans = [name for name in table.columns if any(holds_spans(row.values.get(name)) for row in table.sample)]
        if spans and not flags.text:
            flags = replace(flags, text=obvious(table, TEXT_NAMES))
        if labelled and not flags.label and len(spans) == 1 and not obvious(table, self.label_names):
            flags = replace(flags, label=spans)
        return super().find_columns(table, flags, labelled)

    def inputs(self, row: Row, columns: Columns) -> Words | None:
        assert columns.text
        value = cell(row, columns.text)
        if isinstance(listed_words := _as_words(value, row, columns.text), list):
            words = Words.joined([as_text(word, row, columns.text) for word in listed_words])
        else:
            words = Words(text := whole(as_text(value, row, columns.text), row), split_words(text))
        return words if words.spans else None

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        assert columns.text and columns.label
        column, labels = columns.label[0], self.labels
        if any(holds_spans(as_structure(cell(row, column))) for row in rows):
            labels, sentences = self._tags_of_spans(examples, rows, table, column)
        else:
            pairs = zip(examples, rows, strict=True)
            sentences = [_tags_in(row, columns.text, column, len(x.inputs.spans), table) for x, row in pairs]
        labels = labels or collect_labels(itertools.chain.from_iterable(sentences), table.notes)
        if len(labels) < 2:
            raise InputError(f"{table.source}: every word has the tag {listed(labels)}. Check `label`.")
        ids = LabelIds(labels)
        for example, tags in zip(examples, sentences, strict=True):
            example.target = [ids(tag, f"{example.place}, word {n}") for n, tag in enumerate(tags, start=1)]
        return replace(self, labels=tuple(labels))

    def _tags_of_spans(
        self, examples: list[Example], rows: list[Row], table: Table, column: str
    ) -> tuple[Sequence[str], list[list[str]]]:
        found, widened = [], []
        # Label Studio and Prodigy leave the key out of a row that has no entity, but say that it was annotated.
        if bare := [row for row in rows if is_blank(cell(row, column)) and not was_annotated(row)]:
            raise InputError(
                f"{bare[0].place}: has no {column!r}, as {len(bare):,} row(s) do in all, so it may never have been "
                "annotated. Remove it, or write [] if it has no entity."
            )
        for example, row in zip(examples, rows, strict=True):
            words, value = example.inputs, as_structure(cell(row, column))
            spans = character_spans([] if is_blank(value) else value, words.text, row.place)
            of_words, cut = word_spans(spans, words.spans, words.text, row.place)
            found.append(of_words)
            widened += cut
        if widened:
            table.warnings.append(
                f"{len(widened):,} span(s) cut a word, and are widened to whole words. The first is at {widened[0]}."
            )
        tags = [f"{prefix}-{span.kind}" for spans in found for span in spans for prefix in "BI"]
        labels = self.labels or collect_labels(["O", *tags], table.notes)
        known = set(map(label_key, labels))
        return labels, [tags_of(spans, len(x.inputs.spans), known) for spans, x in zip(found, examples, strict=True)]

    def encode(self, inputs: Words) -> Encoded:
        """The layout lists, for each window, where the words that it answers for begin."""
        # With its space, a word gets the tokens that it has in running text.
        words, encode = (
            [f" {inputs.text[start:end]}" for start, end in inputs.spans],
            self.encoder.backend.encode_batch_fast,
        )
        pieces = (piece for start in range(0, len(words), 4096) for piece in encode(words[start : start + 4096]))
        ids, firsts = list[int](), set[int]()
        for piece in pieces:
            firsts.add(len(ids))
            ids += piece.ids or [self.encoder.unknown]
        parts = list(windows(len(ids), self.encoder.max_length - 2))
        return Encoded(
            [self.encoder.joined(ids[seen.start : seen.stop]) for seen, _ in parts],
            layout=[[1 + token - seen.start for token in owned if token in firsts] for seen, owned in parts],
        )

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        tags, rows = iter(example.target), []
        for ids, firsts in zip(encoded.sequences, encoded.layout, strict=True):
            labels = [IGNORED] * len(ids)
            for position in firsts:
                labels[position] = next(tags)
            rows.append({"input_ids": ids, "labels": labels})
        return rows

    def decode(self, inputs: Words, encoded: Encoded, outputs: list[Tensor]) -> Prediction:
        probabilities, best = _word_logits(encoded, outputs).softmax(1).max(1)
        tags = [self.labels[number] for number in best.tolist()]
        spans = entity_spans(tags) if marks_entities(self.labels) else [Span(t, n, n + 1) for n, t in enumerate(tags)]
        entities = []
        for kind, first, past in spans:
            start, end = inputs.spans[first][0], inputs.spans[past - 1][1]
            probability = float(probabilities[first:past].mean())
            entities.append(Entity(kind, inputs.text[start:end], start, end, probability))
        return Entities(entities, truncated=False)

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Tensor]]) -> Scores:
        sentences = [_word_logits(*parts).argmax(1).tolist() for parts in zip(encoded, outputs, strict=True)]
        true = [tag for example in examples for tag in example.target]
        predicted = [tag for sentence in sentences for tag in sentence]
        by_word = class_scores(true, predicted, self.labels)
        if not marks_entities(self.labels):
            return {"words": len(true), **by_word}
        wanted, got = (
            {(n, span) for n, tags in enumerate(side) for span in entity_spans([self.labels[tag] for tag in tags])}
            for side in ([example.target for example in examples], sentences)
        )
        right, given, present = (Counter(span.kind for _, span in spans) for spans in (wanted & got, got, wanted))
        return {
            "words": len(true),
            **overlap_scores(right.total(), given.total(), present.total()),
            "accuracy": by_word["accuracy"],
            "majority_baseline": majority_share(true),
            "classes": {
                kind: {**overlap_scores(right[kind], given[kind], present[kind]), "examples": present[kind]}
                for kind in sorted(given | present)
            },
        }

    def spell_inputs(self, inputs: Words) -> str:
        return f"Words(text={inputs.text!a}, spans={[(start, end) for start, end in inputs.spans]})"

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        return set(example.target)


def _as_words(value: object, row: Row, column: str) -> object:
    """A line of text may look like a list. A table's cell has no other way to hold one."""
    return value if column == "text" and not row.is_typed else as_structure(value)


def _tags_in(row: Row, words_column: str, column: str, words: int, table: Table) -> list[str]:
    if not isinstance(_as_words(cell(row, words_column), row, words_column), list):
        raise InputError(
            f"{row.place}: column {words_column!r} is not a list of words, and {column!r} has no spans. Use CoNLL, or "
            'rows like {"tokens": ["Ada", "left"], "tags": ["B-who", "O"]} or {"text": "Ada left", "label": '
            '[[0, 3, "who"]]}.'
        )
    if is_blank(tags := as_structure(cell(row, column))):
        raise missing_label(row, column)
    tags = tags if isinstance(tags, list) else str(tags).split()
    if len(tags) != words:
        raise InputError(f"{row.place}: has {words} words but {len(tags)} tags. Give each word one tag.")
    return [label_text(tag, row, column, table) for tag in tags]


def _word_logits(encoded: Encoded, outputs: list[Tensor]) -> Tensor:
    return torch.cat([logits[firsts] for logits, firsts in zip(outputs, encoded.layout, strict=True)])
