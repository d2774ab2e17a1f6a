"""Tagging words. A word's first token carries its tag, and a long text is covered by windows."""

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tokenization.errors import InputError

from ..arrays import Floats, softmax
from ..checkpoints.config import Config
from ..files.columns import TEXT_NAMES, Columns, as_structure, as_text, cell, guess_column, is_blank, listed
from ..files.opening import TableOptions
from ..files.table import Row, Table
from ..results import Result
from .shared.confidence import Confidences
from .shared.encoding import windows
from .shared.entities import Span, entity_spans, is_unspaced, marks_entities, split_words
from .shared.examples import Example
from .shared.labels import LabelIds, collect_labels, label_key, label_text, missing_label
from .shared.metrics import Scores, class_scores, overlap_scores
from .shared.reader import whole
from .shared.tag_files import WORD_NAMES, character_spans, holds_spans, open_tagged, tags_of, was_annotated, word_spans
from .shared.task import Answered, Encoded, Mistake, Prediction, Task
from .shared.task_reader import Labelled, TaskReader

IGNORED = -100  # The label of a token that the loss passes over.


@dataclass
class Words:
    """A text, and where each of its words starts and ends."""

    text: str
    spans: list[tuple[int, int]]
    is_raw: bool = field(default=False, repr=False)  # False if the text was given as a list of words.

    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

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


class TagReader(TaskReader["Tag"]):
    roles, takes_words = (), True
    text_names = [WORD_NAMES, *TEXT_NAMES]
    pair_names = ()
    label_names = [
        ["tags", "labels", "tag", "label"],
        ["nertags", "ner"],
        ["entities", "spans"],
        ["upos"],
        ["postags", "pos"],
    ]

    def open_table(self, argument: str | Table, options: TableOptions, flags: Columns, purpose: str) -> Table:
        return open_tagged(argument, options, flags.text, self.task.labels if purpose == "predict" else None)

    def find_columns(self, table: Table, flags: Columns, labelled: bool) -> Columns:
        # Beside spans of characters, as in Prodigy's files, the words are not the text.
        spans = [name for name in table.columns if any(holds_spans(row.values.get(name)) for row in table.sample)]
        if spans and not flags.text:
            flags = replace(flags, text=guess_column(table, TEXT_NAMES))
        if labelled and not flags.label and len(spans) == 1 and not guess_column(table, self.label_names):
            flags = replace(flags, label=spans)
        return super().find_columns(table, flags, labelled)

    def inputs(self, row: Row, columns: Columns) -> Words | None:
        assert columns.text
        value = cell(row, columns.text)
        if isinstance(listed_words := _as_words(value, row, columns.text), list):
            words = Words.joined([as_text(word, row, columns.text) for word in listed_words])
        else:
            words = Words(text := whole(as_text(value, row, columns.text), row), self._words_in(text), is_raw=True)
        return words if words.spans or self.answers_blanks else None

    def _words_in(self, text: str) -> list[tuple[int, int]]:
        """Where each word starts and ends. For a model from elsewhere, that is as in Transformers' pipeline.

        But only WordPiece tells the pipeline its words. Otherwise it splits at spaces alone, and warns that this fails.
        """
        if not self.encoder.is_foreign:
            return split_words(text)
        if not getattr(self.encoder.backend.model, "continuing_subword_prefix", None):
            return split_words(text, joins_hashtags=False)
        encoding, spans = self.encoder.encode(text), list[tuple[int, int]]()
        for number, token, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if spans and len(token) != end - start and number != self.encoder.unknown:
                start = spans.pop()[0]
            spans.append((start, end))
        return spans

    def read_targets(self, found: Labelled) -> "Tag":
        examples, rows, table, columns, _ = found
        assert columns.text
        column, labels = found.label_column, self.task.labels
        if any(holds_spans(as_structure(cell(row, column))) for row in rows):
            labels, sentences = self._tags_of_spans(examples, rows, table, column)
        else:
            pairs = zip(examples, rows, strict=True)
            sentences = [_tags_in(row, columns.text, column, len(x.inputs.spans), table) for x, row in pairs]
        labels = labels or collect_labels(itertools.chain.from_iterable(sentences), table.notes)
        if len(labels) < 2:
            raise InputError(f"{table.source}: every word has the tag {listed(labels)}. Check `label`.")
        if self.takes_unknown_labels:
            labels = self._with_unknown(sentences, table)
        ids = LabelIds(labels)
        for example, tags in zip(examples, sentences, strict=True):
            example.target = [ids(tag, f"{example.place}, word {n}") for n, tag in enumerate(tags, start=1)]
        if self.task.labels:
            return replace(self.task, labels=tuple(labels))
        words = [word for example in examples for word in example.inputs.words()]
        by_character = 2 * sum(map(is_unspaced, words)) > len(words)
        return replace(self.task, labels=tuple(labels)).with_config(tags_characters=by_character)

    def _with_unknown(self, sentences: list[list[str]], table: Table) -> list[str]:
        """The model's tags, and then those of the file that it lacks, and so gets wrong."""
        ids, found = LabelIds(self.task.labels), collect_labels(itertools.chain.from_iterable(sentences), [])
        unknown = [tag for tag in found if ids.get(tag, table.source) is None]
        if not set(found) - {*unknown, "O"}:  # The file is for another model, which is refused.
            return list(self.task.labels)
        if unknown:
            table.warnings.append(f"{table.source}: the model lacks {listed(unknown, 5)}, and gets those words wrong.")
        return [*self.task.labels, *unknown]

    def with_related_labels(self) -> "Tag":
        """A type whose entities in the file are all of one word still gets its tag for a second word."""
        tags, known = self.task.labels, set(map(label_key, self.task.labels))
        inside = [("I" if tag[0] == "B" else "i") + tag[1:] for tag in tags if tag.upper()[:2] in ("B-", "B_")]
        is_bio = not any(tag.upper()[:2] in ("M-", "M_") for tag in tags)
        return replace(self.task, labels=(*tags, *(tag for tag in inside if is_bio and label_key(tag) not in known)))

    def _tags_of_spans(
        self, examples: list[Example], rows: list[Row], table: Table, column: str
    ) -> tuple[Sequence[str], list[list[str]]]:
        """Turn spans of characters into tags. Returns all the tags, and each row's."""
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
        labels = self.task.labels or collect_labels(["O", *tags], table.notes)
        known = set(map(label_key, labels))
        return labels, [tags_of(spans, len(x.inputs.spans), known) for spans, x in zip(found, examples, strict=True)]


class Tag(Task):
    read_by, head, predicts, long_texts = TagReader, "ForTokenClassification", Entities, "covered"
    has_named_labels = calibrates = True
    rate_factor = 5 / 3  # Entities are few among the words, and are learned late at the usual rate.

    @property
    def main_score(self) -> str:
        return "f1" if marks_entities(self.labels) else "accuracy"

    @classmethod
    def fits(cls, config: Config) -> bool:
        return True

    def encode(self, inputs: Words) -> Encoded:
        """The ids in windows. The `layout` lists, for each window, the first token of each word that it tags."""
        is_as_typed = self.encoder.is_foreign and inputs.is_raw
        ids, firsts = self._as_typed(inputs) if is_as_typed else self._word_by_word(inputs)
        parts, lead = list(windows(len(ids), self.encoder.room(is_pair=False))), len(self.encoder.around_one[0])
        owned_words = (firsts[bisect_left(firsts, owned.start) : bisect_left(firsts, owned.stop)] for _, owned in parts)
        return Encoded(
            [self.encoder.joined(ids[seen.start : seen.stop]) for seen, _ in parts],
            layout=[
                [lead + token - seen.start for token in own] for (seen, _), own in zip(parts, owned_words, strict=True)
            ],
        )

    def _word_by_word(self, inputs: Words) -> tuple[list[int], list[int]]:
        """The ids, and each word's first token. A word is encoded with a space before it, as in running text."""
        words, ids, firsts = [f" {word}" for word in inputs.words()], list[int](), list[int]()
        for start in range(0, len(words), 4096):
            for piece in self.encoder.backend.encode_batch_fast(words[start : start + 4096]):
                firsts.append(len(ids))
                ids += piece.ids or [self.encoder.unknown]
        return ids, firsts

    def _as_typed(self, inputs: Words) -> tuple[list[int], list[int]]:
        """The ids that a pipeline gives the text, and the token in which each word begins."""
        encoding = self.encoder.encode(inputs.text)
        ends = [end for _, end in encoding.offsets]
        firsts = [min(bisect_right(ends, start), len(ends) - 1) for start, _ in inputs.spans]
        return (encoding.ids, firsts) if ends else self._word_by_word(inputs)

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        tags, rows = iter(example.target), []
        for ids, firsts in zip(encoded.sequences, encoded.layout, strict=True):
            labels = [IGNORED] * len(ids)
            for position in firsts:
                labels[position] = next(tags)
            rows.append({"input_ids": ids, "labels": labels})
        return rows

    def decode(self, inputs: Words, encoded: Encoded, outputs: list[Floats]) -> Entities:
        by_tag = softmax(_word_logits(encoded, outputs))  # [words, tags]
        probabilities, best = by_tag.max(1), by_tag.argmax(1)
        # Words that begin in one token have one tag, and count as one word.
        tokens = [(window, token) for window, firsts in enumerate(encoded.layout) for token in firsts]
        words = [n for n in range(len(tokens)) if n == 0 or tokens[n] != tokens[n - 1]]
        ends = [inputs.spans[following - 1][1] for following in [*words[1:], len(tokens)]] if words else []
        tags, probabilities = [self.labels[number] for number in best[words].tolist()], probabilities[words]
        entities = []
        for kind, first, past in self._spans_of(tags):
            start, end = inputs.spans[words[first]][0], ends[past - 1]
            probability = float(probabilities[first:past].mean())
            entities.append(Entity(kind, inputs.text[start:end], start, end, probability))
        return Entities(entities, truncated=False)

    def score(self, answered: list[Answered]) -> Scores:
        examples = [x.example for x in answered]
        sentences = [_word_logits(x.encoded, x.outputs).argmax(1).tolist() for x in answered]
        scores = self._scores(examples, sentences)
        return scores | {"lookup_baseline": self._scores(examples, self._looked_up(examples))[self.main_score]}

    def confidences(self, answered: list[Answered]) -> Confidences:
        sure, right = [], []
        for example, item, logits in answered:
            by_tag = softmax(_word_logits(item, logits))
            true = set(self._spans_of([self.labels[tag] for tag in example.target]))
            for span in self._spans_of([self.labels[tag] for tag in by_tag.argmax(1).tolist()]):
                sure.append(by_tag[span.start : span.end].max(1).mean())
                right.append(span in true)
        return np.array(sure, np.float64), np.array(right, bool)

    def _spans_of(self, tags: list[str]) -> list[Span]:
        """The entities or, where every word has a tag, the words."""
        return entity_spans(tags) if marks_entities(self.labels) else [Span(t, n, n + 1) for n, t in enumerate(tags)]

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        """The words that got another tag, each as WORD/TAG."""
        by_tag = softmax(_word_logits(encoded, outputs))
        best = by_tag.argmax(1)
        if not (wrong := np.flatnonzero(best != example.target).tolist()):
            return None
        words = [example.inputs.text[slice(*example.inputs.spans[n])] for n in wrong]

        def tagged(tags: Any) -> str:
            return " ".join(f"{word}/{self.labels[tags[n]]}" for word, n in zip(words, wrong, strict=True))

        return Mistake(tagged(example.target), tagged(best), float(by_tag[wrong].max()))

    def _scores(self, examples: list[Example], sentences: list[list[int]]) -> Scores:
        true = [tag for example in examples for tag in example.target]
        by_word = class_scores(true, [tag for sentence in sentences for tag in sentence], self.labels)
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
            "majority_baseline": by_word["majority_baseline"],
            "classes": {
                kind: {**overlap_scores(right[kind], given[kind], present[kind]), "examples": present[kind]}
                for kind in sorted({span.kind for label in self.labels for span in entity_spans([label])})
            },
        }

    def _looked_up(self, examples: list[Example]) -> list[list[int]]:
        """Each word's commonest tag in the training rows or, where those are not at hand, in the other sentences."""
        known = _tag_counts(self.trained_on or examples)
        usual = Counter(tag for example in self.trained_on or examples for tag in example.target).most_common(1)[0][0]

        def commonest(counts: Counter[int]) -> int:
            return counts.most_common(1)[0][0] if counts else usual

        owns = (_tag_counts([] if self.trained_on else [example]) for example in examples)
        return [
            [commonest(known[word] - own[word]) for word in x.inputs.words()]
            for x, own in zip(examples, owns, strict=True)
        ]

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        return set(example.target)


def _as_words(value: object, row: Row, column: str) -> object:
    """A cell's list of words, if it holds one. A line of plain text may only look like a list, and stays text."""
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


def _tag_counts(examples: Sequence[Example]) -> defaultdict[str, Counter[int]]:
    counts = defaultdict[str, Counter[int]](Counter)
    for example in examples:
        for word, tag in zip(example.inputs.words(), example.target, strict=True):
            counts[word][tag] += 1
    return counts


def _word_logits(encoded: Encoded, outputs: list[Floats]) -> Floats:
    return np.concatenate([logits[firsts] for logits, firsts in zip(outputs, encoded.layout, strict=True)])
