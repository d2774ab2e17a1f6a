"""What `shrink` returns, and when the student should be doubted."""

from dataclasses import dataclass, field
from typing import Any, Self

from ..results import UNPRINTED, Result, aligned, list_fields

# Of the teacher's main score. Matthews' correlation falls twice as fast as accuracy.
LEAST_KEPT, LEAST_KEPT_MATTHEWS = 0.9, 0.8
MOST_UNSEEN = 0.05
FEWEST_COMPARED = 30


@dataclass(frozen=True, kw_only=True)
class Measured(Result):
    layers: int
    vocab_size: int
    parameters: int
    megabytes: float
    texts_per_second: float
    scores: dict[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Shrunk(Result):
    task: str
    teacher: Measured
    student: Measured
    agreement: float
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
        rows.append(["agreement", "", f"{self.agreement:.4f}", ""])
        large, small = self.teacher.scores or {}, self.student.scores or {}
        return [["", "teacher", "student", "ratio"], *rows, *(row(x, large[x], small[x], ".4f") for x in large)]

    def doubts(self) -> list[str]:
        found, signs = [], []
        if self.agreement < self.least_agreement:
            signs.append(f"their agreement is {self.agreement:.3f}, below the {self.least_agreement:.3f} expected")
        if (large := self.teacher.scores) and (small := self.student.scores):
            name = next(iter(large))
            least = LEAST_KEPT_MATTHEWS if name == "matthews" else LEAST_KEPT
            if large[name] > 0 and small[name] < least * large[name]:
                signs.append(f"{name} falls from {large[name]:.3f} to {small[name]:.3f}")
        if signs:
            remedy = "Give it more texts, `minutes` or `layers`" if self.steps else "Give more texts"
            found.append(f"the student is much worse than its teacher: {', and '.join(signs)}. {remedy}.")
        if (self.unseen_share or 0) > MOST_UNSEEN:
            found.append(
                f"up to {self.unseen_share:.0%} of the tokens in new texts are trimmed away, so the model gets "
                "smaller pieces. The agreement cannot show that. Give more texts, or leave out `trim_vocabulary`."
            )
        if (self.steps or self.agreement < 1) and self.held_out_texts < FEWEST_COMPARED:
            found.append(f"the agreement rests on {self.held_out_texts} text(s), so chance decides it. Give more.")
        elif self.steps and self.least_agreement == 1:
            found.append(
                "the teacher gives all the held-out texts one label, so the agreement shows little. Give texts of "
                "every label, and check the teacher."
            )
        return found

    def __str__(self) -> str:
        others = {name: x for name, x in self.as_json().items() if name not in ("teacher", "student", "agreement")}
        return f"{list_fields(others)}\n\n{aligned(self.rows())}"
