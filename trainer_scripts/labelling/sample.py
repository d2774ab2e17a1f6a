"""The random sample within a sheet whose rows were chosen. Only it can tell what new rows will score.

Rows that are chosen for being typical are easier than the rest, and those chosen for doubt are harder. So `review` also
asks for the next rows of one fixed, random order, which follows from the texts alone and so needs no record.
"""

from collections.abc import Collection

FEWEST_IN_SAMPLE = 20
LEAST_LABELLED = 0.9  # A few of its rows may be passed over, as ones that fit no class.


def labelled_sample(labelled: Collection[int], unlabelled: Collection[int]) -> set[int]:
    """The labelled start of the random order, or nothing if that is too short. Rows are given by their fingerprints."""
    known, count, sample = set(labelled), 0, 0
    for place, row in enumerate(sorted({*known, *unlabelled}), start=1):
        count += row in known
        if count >= LEAST_LABELLED * place:
            sample = count
    return set(sorted(known)[:sample]) if sample >= min(FEWEST_IN_SAMPLE, len(known) + len(unlabelled)) else set()
