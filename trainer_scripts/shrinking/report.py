"""What `shrink` reports: the student beside its teacher, the reasons to doubt it, and its card."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..checkpoints.card import draw_curve, markdown_table, markdown_text, public_name, write_card
from ..files.progress import in_chunks
from ..inference.native_engine import SHORT_BATCHES_BEFORE_PACKING
from ..results import UNPRINTED, Result, aligned, list_fields
from ..runs.trainer import History
from ..tasks.shared.metrics import lower_is_better
from .adapters import ModelAdapter
from .data import HELD_OUT_SHARE
from .plan import ShrinkingPlan

# Of the teacher's main score. Matthews' correlation falls twice as fast as accuracy.
LEAST_KEPT, LEAST_KEPT_MATTHEWS = 0.9, 0.8
MOST_UNSEEN = 0.05
FEWEST_COMPARED = 30

TURNS = 8


@dataclass(frozen=True, kw_only=True)
class Measured(Result):
    """One model's size, speed and scores."""

    layers: int
    vocab_size: int
    parameters: int
    megabytes: float
    texts_per_second: float
    scores: dict[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Shrunk(Result):
    """The result of `shrink`: the teacher beside the student, and how far their answers agree."""

    task: str
    teacher: Measured
    student: Measured
    agreement: float | None = None  # None if the student may have learned the held-out texts.
    least_agreement: float = field(repr=False, metadata=UNPRINTED)
    held_out_texts: int
    unseen_share: float | None = None
    steps: int
    seed: int
    out: str
    hub: str | None = None

    @classmethod
    def of_stored(cls, stored: dict[str, Any], out: str) -> Self:
        sides: dict[str, Any] = {side: Measured(**stored[side]) for side in ("teacher", "student")}
        return cls(**stored | sides, out=out)

    def rows(self) -> list[list[str]]:
        def row(name: str, large: float, small: float, form: str) -> list[str]:
            return [name, format(large, form), format(small, form), f"{small / large:.3f}" if large > 0 else ""]

        forms = {**dict.fromkeys(["layers", "vocab_size", "parameters"], ","), "megabytes": ",.1f"}
        forms["texts_per_second"] = ",.1f"
        rows = [row(name, getattr(self.teacher, name), getattr(self.student, name), x) for name, x in forms.items()]
        if self.agreement is not None:
            rows.append(["agreement", "", f"{self.agreement:.4f}", ""])
        large, small = self.teacher.scores or {}, self.student.scores or {}
        return [["", "teacher", "student", "ratio"], *rows, *(row(x, large[x], small[x], ".4f") for x in large)]

    def doubts(self) -> list[str]:
        found, signs = [], []
        if self.agreement is not None and self.agreement < self.least_agreement:
            signs.append(f"their agreement is {self.agreement:.3f}, below the {self.least_agreement:.3f} expected")
        if (large := self.teacher.scores) and (small := self.student.scores):
            name = next(iter(large))
            least = LEAST_KEPT_MATTHEWS if name == "matthews" else LEAST_KEPT
            lower, higher = (large[name], small[name]) if lower_is_better(name) else (small[name], large[name])
            if higher > 0 and lower < least * higher:
                signs.append(f"{name} goes from {large[name]:.3f} to {small[name]:.3f}")
        if signs:
            remedy = "Give it more texts or `minutes`, or make it larger" if self.steps else "Give more texts"
            found.append(f"the student is much worse than its teacher: {', and '.join(signs)}. {remedy}.")
        if (self.unseen_share or 0) > MOST_UNSEEN:
            found.append(
                f"up to {self.unseen_share:.0%} of the tokens in new texts are trimmed away, so those words are "
                "split up. The agreement cannot show that. Give more texts, or leave out `trim_vocabulary`."
            )
        if (self.steps or self.agreement != 1) and self.held_out_texts < FEWEST_COMPARED:
            found.append(
                f"the agreement rests on {self.held_out_texts} text(s), so chance decides it. Give at least "
                f"{FEWEST_COMPARED / HELD_OUT_SHARE:.0f} different texts, or score both models with `eval`."
            )
        elif self.steps and self.least_agreement == 1:
            found.append(
                "the teacher gives all the held-out texts one label, so the agreement shows little. Give texts of "
                "every label, and check the teacher."
            )
        return found

    def __str__(self) -> str:
        others = {name: x for name, x in self.as_json().items() if name not in ("teacher", "student", "agreement")}
        return f"{list_fields(others)}\n\n{aligned(self.rows())}"


def compare(teacher: ModelAdapter, student: ModelAdapter, items: list[Any]) -> tuple[list[float], float, float]:
    """Run both models in turns. Returns each one's items a second, their agreement, and the least that would do."""
    adapters, seconds, answers = (teacher, student), [0.0, 0.0], (list[Any](), list[Any]())
    for adapter in adapters * SHORT_BATCHES_BEFORE_PACKING:  # Loads it, and warms it up.
        adapter.answers(items[:1])
    for chunk in in_chunks(items, max(len(items) // TURNS, 32), "Comparing"):
        for side, adapter in enumerate(adapters):
            started = time.perf_counter()
            answers[side].extend(adapter.answers(list(chunk)))
            seconds[side] += time.perf_counter() - started
    rates = [len(items) / spent for spent in seconds]
    return rates, teacher.agreement(*answers), teacher.least_agreement(answers[0])


def write_shrinking_card(
    staging: Path, teacher: ModelAdapter, plan: ShrinkingPlan, recipe: dict[str, Any], result: Shrunk, history: History
) -> None:
    origin, (header, *rows) = teacher.loaded.name, result.rows()
    target = markdown_text(recipe["student"]) if plan.student else f"{result.student.layers} layer(s)"
    changes = [f"distilled into {target}"] if history else []
    if plan.trim_vocabulary:
        changes.append("trimmed to the tokens that its texts use")
    table = "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
    method = f"Agreement and speed are measured on {result.held_out_texts:,} held-out {teacher.item_name}, in fp32."
    results = [table, method, *(f"Warning: {doubt}" for doubt in result.doubts())]
    results += [draw_curve(staging, history, ["loss"], are_losses=True)] if history else []
    summary = f"{markdown_text(public_name(origin))}, {' and '.join(changes)} with roberta-repro. "
    summary += "The teacher's licence, limits and biases carry over."
    sections = {
        "Results": "\n\n".join(results),
        "Recipe": markdown_table(recipe | (plan.arguments | {"steps": result.steps} if history else {})),
    }
    write_card(staging, Path(result.out), origin, summary, sections)
