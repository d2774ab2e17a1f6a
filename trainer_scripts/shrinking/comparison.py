"""Teacher beside student, each loaded as a user would load it."""

import time
from typing import Any

from ..inference.batching import in_chunks
from .subjects import Subject

TURNS = 8


def compare(teacher: Subject, student: Subject, items: list[Any]) -> tuple[list[float], float, float]:
    """The items a second of each, their agreement, and the least that would do. They run in turns."""
    subjects, seconds, answers = (teacher, student), [0.0, 0.0], (list[Any](), list[Any]())
    for subject in subjects:  # Loads it, and warms it up.
        subject.answers(items[:1])
    for chunk in in_chunks(items, max(len(items) // TURNS, 32), "Comparing"):
        for side, subject in enumerate(subjects):
            started = time.perf_counter()
            answers[side].extend(subject.answers(list(chunk)))
            seconds[side] += time.perf_counter() - started
    rates = [len(items) / spent for spent in seconds]
    return rates, teacher.agreement(*answers), teacher.least_agreement(answers[0])
