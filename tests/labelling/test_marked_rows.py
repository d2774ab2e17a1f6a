"""The rules of `labelling/`, on simulated vectors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_scripts.labelling.choosing import Known, centred, rows_to_label
from trainer_scripts.labelling.guessing import guessed_labels
from trainer_scripts.labelling.sample import labelled_sample


def clusters(count, rows, spread, seed=0):
    """The centres, the rows around them, and each row's cluster."""
    chance = np.random.default_rng(seed)
    centres, classes = chance.normal(size=(count, 32)), np.arange(rows) % count
    vectors = centres[classes] + spread * chance.normal(size=(rows, 32))
    return *(centred(x.astype(np.float32), vectors.mean(0)) for x in (centres, vectors)), classes


def known(vectors, classes, count):
    return Known(vectors, classes, np.arange(len(classes)) // count % 5, count)


def test_the_first_rows_cover_the_clusters():
    _, vectors, classes = clusters(12, 600, 0.3)
    nothing = known(vectors[:0], classes[:0], 12)
    assert sorted(classes[rows_to_label(nothing, vectors, nothing.probabilities(vectors), 12)]) == list(range(12))


@given(st.integers(0, 40), st.integers(0, 30), st.integers(0, 50))
def test_no_row_is_asked_for_twice(labelled, unlabelled, count):
    _, vectors, classes = clusters(4, 70, 1.0)
    so_far, others = known(vectors[:labelled], classes[:labelled], 4), vectors[40 : 40 + unlabelled]
    rows = rows_to_label(so_far, others, so_far.probabilities(others), count)
    assert len(set(rows) & set(range(unlabelled))) == len(rows) == min(count, unlabelled)


def test_random_labels_are_worth_chance():
    _, vectors, _ = clusters(4, 1000, 1.0)
    classes = np.random.default_rng(1).integers(4, size=1000)
    assert known(vectors, classes, 4).accuracy_on(np.arange(1000)) == pytest.approx(0.25, abs=0.05)


def test_the_wrong_labels_are_the_most_doubtful():
    _, vectors, classes = clusters(6, 300, 0.7)
    classes[::31] = (classes[::31] + 1) % 6
    assert sorted(known(vectors, classes, 6).doubtful()[:10]) == list(range(0, 300, 31))


def test_labels_are_guessed_only_where_the_classes_are_the_clusters():
    centres, vectors, classes = clusters(2, 400, 0.8)
    guesses = guessed_labels(vectors, centres, np.arange(2))
    assert len(guesses) == 20 and all(classes[row] == number for row, number in guesses)
    across = np.random.default_rng(1).normal(size=32).astype(np.float32)
    across -= 0.9 * (across @ centres[0]) * centres[0]
    assert guessed_labels(vectors, np.stack([across, -across]), np.arange(2)) == []


@given(st.integers(0, 60), st.sets(st.integers(200, 999), max_size=100))
def test_chosen_rows_stay_out_of_the_sample(drawn, chosen):
    labelled = {*range(drawn), *chosen}
    assert labelled_sample(labelled, set(range(1000)) - labelled) == set(range(drawn if drawn >= 20 else 0))
