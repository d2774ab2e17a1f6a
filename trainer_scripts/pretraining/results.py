"""What `pretrain` returns."""

from dataclasses import dataclass, field
from typing import Any

from ..results import FLAT, Result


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
