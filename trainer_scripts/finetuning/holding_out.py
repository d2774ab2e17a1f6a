"""Which examples are kept from training. That depends on their content alone, and copies stay together."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from ..tasks.shared.examples import Example, group_of
from ..tasks.shared.task import Task
from .data import digest

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 2000

Parts = tuple[list[Example], list[Example]]  # Those that are left, and those that are held out.


def hold_out(task: Task, examples: list[Example], share: float | None = None) -> Parts:
    """Hold out a share of the examples, by default a tenth. Each class gives up its share, but never its last example.

    If a class's share is less than a row, that fraction carries over to the next class, so that the total is right.
    """
    share = share or usual_share(examples)
    strata = defaultdict[Hashable, list[list[int]]](list)
    for group in _groups(examples):
        strata[_stratum(task, examples[group[0]])].append(group)
    split, room = _Split(task, examples), 0.0
    for groups in strata.values():
        room = min(room, 1.0) + share * sum(map(len, groups))
        for group in groups:
            if len(group) <= 2 * room and split.try_holding_out(group):
                room -= len(group)
    if not split.held:
        any(map(split.try_holding_out, sorted((group for groups in strata.values() for group in groups), key=len)))
    return split.parts()


def folds_of(task: Task, examples: list[Example], count: int) -> list[int]:
    """Each example's fold for cross-validation. A fold takes alike from every class, or it would weaken only some."""
    folds, taken = [0] * len(examples), Counter[Hashable]()
    for group in _groups(examples):
        stratum = _stratum(task, examples[group[0]])
        for number in group:
            folds[number] = taken[stratum] % count
        taken[stratum] += 1
    return folds


class _Split:
    def __init__(self, task: Task, examples: list[Example]) -> None:
        self.task, self.examples, self.held = task, examples, set[int]()
        self.left = Counter(label for example in examples for label in task.classes_of(example))

    def try_holding_out(self, group: list[int]) -> bool:
        """Hold the group out, unless that would leave too little to learn from."""
        taken = Counter(label for number in group for label in self.task.classes_of(self.examples[number]))
        is_too_large = len(group) > (len(self.examples) - len(self.held)) // 2
        if is_too_large or any(count >= self.left[label] for label, count in taken.items()):
            return False
        self.held.update(group)
        self.left.subtract(taken)
        return True

    def parts(self) -> Parts:
        kept = [example for number, example in enumerate(self.examples) if number not in self.held]
        return kept, [self.examples[number] for number in sorted(self.held)]


def usual_share(examples: list[Example]) -> float:
    return min(HELD_OUT_SHARE, MOST_HELD_OUT / len(examples))


def _groups(examples: list[Example]) -> list[list[int]]:
    """The examples' positions, in the order of their groups' hashes."""
    groups = defaultdict[str, list[int]](list)
    for number, example in enumerate(examples):
        groups[digest([group_of(example)])].append(number)
    return [groups[hashed] for hashed in sorted(groups)]


def _stratum(task: Task, example: Example) -> Hashable:
    return tuple(task.classes_of(example)) if task.has_one_class else ()
