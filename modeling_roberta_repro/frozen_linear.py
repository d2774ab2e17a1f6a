"""Linear layers for inference alone. Each owns the only copy of its weights, so none can go stale.

Shapes: T = rows, I = input width, O = output width.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from .inspection import is_tracing


def refuse_frozen(action: str) -> NoReturn:
    raise RuntimeError(f"This model is frozen for inference, so it cannot {action}. Load it again for that.")


class FrozenLinear(nn.Module):
    """A product with bias, and with GELU if `gelu`."""

    def __init__(self, gelu: bool) -> None:
        super().__init__()
        self.gelu = gelu

    def forward(self, rows: Tensor) -> Tensor:
        if is_tracing():
            refuse_frozen("be traced or compiled")
        if rows.requires_grad and torch.is_grad_enabled():
            refuse_frozen("give gradients")
        return (
            self.apply_to(rows) if rows.ndim == 2 else self.apply_to(rows.flatten(0, -2)).unflatten(0, rows.shape[:-1])
        )

    def apply_to(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def __getstate__(self) -> NoReturn:
        refuse_frozen("be copied or pickled")

    def _save_to_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        refuse_frozen("be saved")


class PlainFrozenLinear(FrozenLinear):
    """The `reference` set's frozen layer, in plain torch."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool) -> None:
        super().__init__(gelu)
        self.matrix, self.offset = weight, bias

    def apply_to(self, rows: Tensor) -> Tensor:
        output = functional.linear(rows.to(self.offset.dtype), self.matrix, self.offset)
        return torch.ops.aten.gelu_(output) if self.gelu else output
