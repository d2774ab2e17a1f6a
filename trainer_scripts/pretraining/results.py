"""What `pretrain` returns."""

from dataclasses import dataclass, field
from typing import Any

from ..results import FLAT, UNPRINTED, Result
from .progress import STALL_GAP


@dataclass(frozen=True, kw_only=True)
class Pretrained(Result):
    masked_loss_before: float | None = None
    masked_loss: float
    unigram_loss: float
    steps: int
    tokens_per_second: int
    loss_curve: str
    out: str
    hub: str | None = None
    # How the corpus was read. The command says this while it prepares the text.
    assumed: list[str] = field(default_factory=list, repr=False, metadata=UNPRINTED)
    skipped: list[str] = field(default_factory=list, repr=False, metadata=UNPRINTED)

    def doubts(self) -> list[str]:
        """Why the model should not be relied on."""
        found, before = [], self.masked_loss_before
        if self.masked_loss > self.unigram_loss - STALL_GAP:
            found.append(
                f"the model has learned little or nothing from context: masked_loss is {self.masked_loss:.2f}, and "
                f"word frequencies alone give {self.unigram_loss:.2f}. Give it more `minutes` or more text."
            )
        if before is not None and self.masked_loss >= before:
            found.append(
                f"the model is no better than it began: masked_loss went from {before:.3f} to {self.masked_loss:.3f}. "
                "Keep the model that it started from, or try more `minutes` or a lower `learning_rate`."
            )
        return found


@dataclass(frozen=True, kw_only=True)
class Estimate(Result):
    recipe: str
    size: str | None
    start_from: str | None = field(metadata={"key": "from"})
    parameters: int
    vocab_size: int
    max_length: int
    steps: int
    batch_size: int
    processes: int
    micro_batch: int
    accumulation: int
    tokens: int
    passes: float
    device: str
    precision: str
    arguments: dict[str, Any] = field(metadata=FLAT)
    dropout: float
    mask_share: float
    memory_gb: float
    seconds_per_step: float
    expected_seconds: int
    expected_duration: str


def duration(seconds: float) -> str:
    units = {"years": 365 * 86400, "days": 86400, "hours": 3600, "minutes": 60}
    unit = next((unit for unit, length in units.items() if seconds >= 2 * length), "seconds")
    return f"{seconds / units.get(unit, 1):,.1f} {unit}"
