"""Tagging words. A word's first token carries its tag, and a long text is covered by windows."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modeling_roberta_repro.losses import IGNORED
from tokenization.conll_files import open_conll
from tokenization.errors import InputError
from tokenization.files import read_lines
from tokenization.tables import Row, Table, TableReading, open_table, table_format

from .columns import TEXT_NAMES, Columns, as_structure, as_text, cell, is_blank, listed
from .encoding import windows
from .entities import Span, entity_spans, marks_entities, split_words
from .labels import LabelIds, collect_labels, label_text, missing_label
from .metrics import Scores, class_scores, majority_share, overlap_scores
from .task import Encoded, Example, Task

CONLL_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio"}


@dataclass
class Words:
    text: str
    spans: list[tuple[int, int]]

    @classmethod
    def joined(cls, words: list[str]) -> "Words":
        starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
        return cls(" ".join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)])


class Tag(Task):
    name, head = "tag", "ForTokenClassification"
    adds = ("entities",)
    text_names = [["tokens", "words", "form", "token", "word"], *TEXT_NAMES]
    pair_names = ()
    label_names = [["tags", "labels", "tag", "label"], ["nertags", "ner"], ["upos"], ["postags", "pos"]]
    rate_factor = 5 / 3  # Entities are few among the words, and are learned late at the usual rate.

    @property
    def chosen_by(self) -> str:
        return "f1" if marks_entities(self.labels) else "accuracy"

    def open_table(self, argument: str, reading: TableReading, purpose: str) -> Table:
        form, path = table_format(argument), Path(argument).expanduser()
        named_so = form == "text" and CONLL_SUFFIXES & {suffix.lower() for suffix in path.suffixes}
        if named_so or (form in ("text", "TSV") and (purpose != "predict" or self._is_tagged(path, reading))):
            return open_conll(path, reading)
        return open_table(argument, reading, form)

    def _is_tagged(self, path: Path, reading: TableReading) -> bool:
        lines = [line.split() for line in itertools.islice(read_lines(path, reading.encoding), 50) if line.strip()]
        return 2 * sum(len(fields) > 1 and fields[-1] in self.labels for fields in lines) > len(lines)

    def examples(self, table: Table, columns: Columns) -> list[Example]:
        assert columns.text
        for row in table.rows():
            if not isinstance(as_structure(cell(row, columns.text)), list):
                raise InputError(
                    f"{row.place}: column {columns.text!r} is not a list of words. Use CoNLL, or JSON Lines like "
                    '{"tokens": ["Ada", "left"], "tags": ["B-person", "O"]}.'
                )
        return super().examples(table, columns)

    def inputs(self, row: Row, columns: Columns) -> Words | None:
        assert columns.text
        value = cell(row, columns.text)
        listed_words = value if columns.text == "text" else as_structure(value)
        if isinstance(listed_words, list):
            words = Words.joined([as_text(word, row, columns.text) for word in listed_words])
        else:
            words = Words(text := as_text(value, row, columns.text), split_words(text))
        return words if words.spans else None

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> None:
        assert columns.label
        column, sentences = columns.label[0], []
        for example, row in zip(examples, rows, strict=True):
            tags = as_structure(cell(row, column))
            if is_blank(tags):
                raise missing_label(row, column)
            tags = tags if isinstance(tags, list) else str(tags).split()
            if len(tags) != len(example.inputs.spans):
                raise InputError(
                    f"{row.place}: has {len(example.inputs.spans)} words but {len(tags)} tags. Give each word one tag."
                )
            sentences.append([label_text(tag, row, column, table) for tag in tags])
        if not self.labels:
            self.labels = collect_labels(itertools.chain.from_iterable(sentences), table.notes)
            if len(self.labels) < 2:
                raise InputError(f"{table.source}: every word has the tag {listed(self.labels)}. Check --label.")
        ids = LabelIds(self.labels, by_index=self.is_foreign)
        for example, tags in zip(examples, sentences, strict=True):
            example.target = [ids(tag, f"{example.place}, word {n}") for n, tag in enumerate(tags, start=1)]

    def encode(self, inputs: Words) -> Encoded:
        """The layout lists, for each window, where the words that it answers for begin."""
        # With its space, a word gets the tokens that it has in running text.
        pieces = self.encoder.backend.encode_batch_fast([f" {inputs.text[start:end]}" for start, end in inputs.spans])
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

    def decode(self, inputs: Words, encoded: Encoded, outputs: list[Tensor]) -> dict[str, Any]:
        probabilities, best = _word_logits(encoded, outputs).softmax(1).max(1)
        tags = [self.labels[number] for number in best.tolist()]
        spans = entity_spans(tags) if marks_entities(self.labels) else [Span(t, n, n + 1) for n, t in enumerate(tags)]
        entities = []
        for kind, first, past in spans:
            start, end = inputs.spans[first][0], inputs.spans[past - 1][1]
            probability = float(probabilities[first:past].mean())
            entities.append(
                {"label": kind, "text": inputs.text[start:end], "start": start, "end": end, "probability": probability}
            )
        return {"entities": entities}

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

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        return set(example.target)


def _word_logits(encoded: Encoded, outputs: list[Tensor]) -> Tensor:
    return torch.cat([logits[firsts] for logits, firsts in zip(outputs, encoded.layout, strict=True)])
