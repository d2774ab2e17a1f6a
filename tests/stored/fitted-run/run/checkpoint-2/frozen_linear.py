"""Linear layers for inference alone. Each owns the only copy of its weights, so none can go stale.

Shapes: T = rows, I = input width, O = output width.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from .inspection import is_tracing


def refuse_frozen(action: str) -> NoReturn:
    raise RuntimeError(f"This model is frozen for inference, so it cannot {action}. Load it again for that.")


class Smoothing(NamedTuple):
    """A shift and a scale for each feature of a layer's input, applied before that is rounded to int8.

    A few of RoBERTa's features are far larger than the rest, and would take up a token's whole range. So features
    are first centred and shrunk, and the weights and the bias make up for that (Xiao et al., 2023, SmoothQuant).
    """

    centre: Tensor  # [I]
    shrink: Tensor  # [I]

    @classmethod
    def of(cls, rows: Tensor) -> "Smoothing":
        centre = rows.mean(0)
        reach = (rows - centre).abs().amax(0)
        # The root shares a large feature evenly between the input and the weights.
        return cls(centre, (reach / reach.median()).nan_to_num(1.0, 1.0).clamp(min=1).sqrt())

    def folded_into(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new weight and bias, and [2, I]: what to multiply the input by, and then to add."""
        steps = torch.stack([1 / self.shrink, -self.centre / self.shrink])
        return weight * self.shrink, bias + weight @ self.centre, steps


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
