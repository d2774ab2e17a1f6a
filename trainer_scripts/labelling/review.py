"""The `review` function: read a table, embed it, mark the rows to look at, and write it out."""

import itertools
import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..arrays import Floats
from ..declarations import takes
from ..files.columns import Columns
from ..files.folders import new_file
from ..files.table import Row
from ..files.writers import RowWriter
from ..inference.embedder import Embedder
from ..results import UNPRINTED, Result, list_fields
from ..settings import EmbedderSettings, ReviewSettings
from ..tasks.shared.confidence import interval
from ..tasks.shared.examples import fingerprint
from ..tasks.shared.label_words import NAME_WEIGHT, given_words
from ..tasks.shared.labels import first_misspelling
from .choosing import FOLDS, Known, Numbers, centred, rows_to_label
from .sample import FEWEST_IN_SAMPLE, labelled_sample
from .sheet import Sheet

log = logging.getLogger(__name__)

RANDOM_EVERY = 5  # One in so many of the rows to label is for the random sample.


@dataclass(frozen=True, kw_only=True)
class Reviewed(Result):
    """The result of `review`."""

    examples: int
    labelled: int
    classes: int
    to_label: int
    to_check: int
    accuracy: float | None = None  # What a linear classifier of the labels so far would get on the other rows.
    accuracy_interval: list[float] | None = None  # At 95%.
    scored: int | None = None  # The rows that those two rest on.
    out: str
    assumed: list[str] = field(default_factory=list, repr=False, compare=False, metadata=UNPRINTED)

    def __str__(self) -> str:
        shown = self.as_json()
        if self.accuracy_interval:
            shown["accuracy_interval"] = "{} to {}".format(*self.accuracy_interval)
        return list_fields(shown)


@takes(ReviewSettings)
def review(settings: ReviewSettings) -> Reviewed:
    """Write a table again, with the rows to label next and the labels to check first. It changes no value.

    Three columns are added: `row`, the place in the first input; `review`, which is label, check or empty; and
    `suggested_label`, which never counts as a label. If the table has one of these names, all three get a prefix.

    The rows to label are the centres of clusters at first. Once there are as many labels as classes, they are those
    between two classes, spread by clustering. Every fifth is drawn at random instead. Only those are like new rows, so
    `accuracy` rests on them alone, from 20 on. It is that of logistic regression on the frozen vectors, under
    cross-validation. In a table that `review` has not seen before, every labelled row counts.

    A label is to be checked if such a classifier, which has not seen it, finds another clearly likelier, or if it looks
    like a misspelling. Of texts that differ only in letter case, spaces or punctuation, one is marked.
    """
    writer, embedder = RowWriter(Path(settings.out)), Embedder(EmbedderSettings.of(settings))
    sheet = Sheet.read(settings.rows, Columns.of(settings), settings.encoding, settings.labels or (), embedder.encoder)
    for row in [Row("`labels`", dict.fromkeys(sheet.labels)), *sheet.rows]:
        writer.check(row)
    words = given_words(settings.label_words, sheet.labels)
    with new_file(writer.out) as staging:
        found = Review(sheet, embedder, {number: " ".join(own) for number, own in enumerate(words) if own})
        to_label, to_check = found.to_label(settings.count), found.to_check(settings.count)
        marks = dict.fromkeys(to_label, "label") | dict.fromkeys(to_check, "check")
        sheet.write(writer, staging, marks, found.suggestions() | to_check)
    sample = found.sample()
    accuracy = round(found.known.accuracy_on(sample), 4) if len(sample) else None
    if found.labelled and accuracy is None:
        log.info(f"An estimate of the accuracy needs labels on {FEWEST_IN_SAMPLE} of the rows drawn at random.")
    return Reviewed(
        examples=len(sheet.rows),
        labelled=sum(number is not None for number in sheet.classes),
        classes=len(sheet.labels),
        to_label=len(to_label),
        to_check=len(to_check),
        accuracy=accuracy,
        accuracy_interval=None if accuracy is None else interval(accuracy, len(sample)),
        scored=len(sample) or None,
        out=str(writer.out),
        assumed=sheet.assumed,
    )


class Review:
    """A sheet's different texts as vectors. Rows go by their places in the sheet, and texts by their fingerprints."""

    def __init__(self, sheet: Sheet, embedder: Embedder, names: dict[int, str]) -> None:
        self.sheet = sheet
        self.keys = {row: fingerprint(text) for row, text in enumerate(sheet.texts) if text}
        # The first of each text's copies with each of its labels, and the first of each text that has none. Both are in
        # the random order of their fingerprints, so sorting the sheet changes nothing.
        firsts = {(self.keys[row], sheet.classes[row]): row for row in reversed(self.keys)}
        ordered = [firsts[key] for key in sorted(firsts, key=lambda key: (key[0], key[1] or 0))]
        self.labelled = [row for row in ordered if sheet.classes[row] is not None]
        self.class_of_text = {self.keys[row]: sheet.classes[row] for row in self.labelled}
        self.unlabelled = [row for row in ordered if self.keys[row] not in self.class_of_text]

        rows = [*self.labelled, *self.unlabelled]
        vectors = embedder.embed([*(sheet.texts[row] for row in rows), *names.values()])
        vectors = centred(vectors, vectors[: len(rows)].mean(0))
        self.vectors: Floats = vectors[len(self.labelled) : len(rows)]
        self.known = Known(
            np.concatenate([vectors[: len(self.labelled)], *[vectors[len(rows) :]] * NAME_WEIGHT]),
            np.array([*(sheet.classes[row] for row in self.labelled), *list(names) * NAME_WEIGHT], np.intp),
            np.array([self.keys[row] % FOLDS for row in self.labelled], np.intp),
            len(sheet.labels),
        )
        self.probabilities = self.known.probabilities(self.vectors)

    def to_label(self, count: int) -> list[int]:
        drawn = min(count // RANDOM_EVERY, len(self.unlabelled))
        chosen = rows_to_label(self.known, self.vectors[drawn:], self.probabilities[drawn:], count - drawn)
        rows = [self.unlabelled[drawn + number] for number in chosen]
        for number, row in enumerate(self.unlabelled[:drawn], start=1):  # So that any part of the list has its share.
            rows.insert(number * RANDOM_EVERY - 1, row)
        return rows

    def to_check(self, count: int) -> dict[int, str]:
        """The rows whose labels are in doubt, each with a likelier one."""
        labels, doubtful = self.sheet.labels, self.known.doubtful()
        likeliest = (labels[self.known.all_held_out[number].argmax()] for number in doubtful)
        found = dict(zip((self.labelled[number] for number in doubtful), likeliest, strict=True))
        misspelt = self._misspelt()
        return dict(itertools.islice((misspelt | found | misspelt).items(), count))

    def suggestions(self) -> dict[int, str]:
        """For each row without a label: that of a copy, or else the likeliest."""
        classes = dict(self.class_of_text)
        if self.probabilities.any():
            classes |= zip((self.keys[row] for row in self.unlabelled), self.probabilities.argmax(1), strict=True)
        blank = (row for row, key in self.keys.items() if self.sheet.classes[row] is None and key in classes)
        return {row: self.sheet.labels[classes[self.keys[row]] or 0] for row in blank}

    def sample(self) -> Numbers:
        """The places among the labelled rows of those that are like new ones."""
        keys = [self.keys[row] for row in self.labelled]
        were_chosen = bool(self.sheet.table.review_columns)
        sample = labelled_sample(keys, [self.keys[row] for row in self.unlabelled] if were_chosen else [])
        is_enough = len(sample) >= FEWEST_IN_SAMPLE
        return np.array([number for number, key in enumerate(keys) if is_enough and key in sample], np.intp)

    def _misspelt(self) -> dict[int, str]:
        """A label of one row that is nearly another label would quietly become a class."""
        labels, classes = self.sheet.labels, self.sheet.classes
        counts, found = Counter(classes[row] for row in self.labelled), {}
        others = [label for number, label in enumerate(labels) if counts[number] != 1]
        for row in self.labelled:
            if counts[classes[row]] == 1 and (slip := first_misspelling([labels[classes[row] or 0]], others)):
                found[row] = slip[1]
        return found
