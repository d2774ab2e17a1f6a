"""Linear layers for inference alone. Each owns the only copy of its weights, so none can go stale.

Shapes: T = rows, I = input width, O = output width.
"""

import functools
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from .capabilities import cpu_has_avx512, cpu_has_bf16, has_onednn, is_tracing
from .products import onednn_linear


def refuse_frozen(action: str) -> NoReturn:
    raise RuntimeError(f"This model is frozen for inference, so it cannot {action}. Load it again for that.")


class Evening(NamedTuple):
    """Evens a layer's input out before it is rounded to int8.

    A few of RoBERTa's features are far larger than the rest, and would take up a token's whole range. So features
    are first centred and shrunk, and the weights and the bias make up for that (Xiao et al., 2023, SmoothQuant).
    """

    centre: Tensor  # [I]
    shrink: Tensor  # [I]

    @classmethod
    def of(cls, rows: Tensor) -> "Evening":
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


class PackedLinear(FrozenLinear):
    """Weights laid out once in the order that oneDNN reads them, where there is oneDNN."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        super().__init__(gelu)
        self.dtype = weight.dtype
        if weight.is_cpu and not cpu_has_bf16():  # As in `product`: fp32 gives bf16's numbers, far faster.
            weight, bias = weight.float(), bias.float()
        self.packed = weight.is_cpu and has_onednn() and _packing_works(weight.dtype)
        self.matrix, self.offset = _pack(weight) if self.packed else weight, bias
        # With AVX2's 16 registers, a fused GELU slows the product by a fifth.
        self.fused = gelu and self.packed and cpu_has_avx512()

    def apply_to(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.offset.dtype)
        if self.packed:
            output = onednn_linear(rows, self.matrix, self.offset, self.fused)
        else:
            output = functional.linear(rows, self.matrix, self.offset)
        return (torch.ops.aten.gelu_(output) if self.gelu and not self.fused else output).to(self.dtype)


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


@functools.cache
def _packing_works(dtype: torch.dtype) -> bool:
    """Try the private operators once: checkpoints carry this file to torch releases it has never met."""
    square = torch.arange(64 * 64, device="cpu").remainder(7).sub(3).view(64, 64).div(4).to(dtype)
    expected = functional.linear(square.double(), square.double(), square[0].double())
    try:
        return all(
            torch.allclose(onednn_linear(square, _pack(square), square[0], gelu).double(), wanted, 0.01, 0.01)
            for gelu, wanted in [(False, expected), (True, functional.gelu(expected))]
        )
    except Exception:
        return False
