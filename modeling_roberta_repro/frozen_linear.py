"""Linear layers for inference alone. Each owns the only copy of its weights, so none can go stale.

Shapes: T = rows, I = input width, O = output width.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from .capabilities import cpu_has_avx512, cpu_has_bf16, has_onednn, is_tracing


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
        return self.apply_to(rows)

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
        self.matrix, self.offset = _pack(weight) if self.packed else weight.clone(), bias.clone()
        # With AVX2's 16 registers, a fused GELU slows the product by a fifth.
        self.fused = gelu and self.packed and cpu_has_avx512()

    def apply_to(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.offset.dtype)
        if self.packed:
            output = _packed_linear(rows, self.matrix, self.offset, self.fused)
        else:
            output = functional.linear(rows, self.matrix, self.offset)
        return (torch.ops.aten.gelu_(output) if self.gelu and not self.fused else output).to(self.dtype)


class Int8Linear(FrozenLinear):
    """Integer products, with a scale for each row of the weights and for each token.

    A few of RoBERTa's features are far larger than the rest, and would take up a token's whole range. So features
    are first centred and shrunk, and the weights and the bias make up for that (Xiao et al., 2023, SmoothQuant).
    """

    def __init__(self, weight: Tensor, bias: Tensor, evening: tuple[Tensor, Tensor] | None, gelu: bool = False) -> None:
        super().__init__(gelu)
        self.evening = None
        if evening is not None:
            centre, shrink = evening  # [I] each
            weight, bias = weight * shrink, bias + weight @ centre
            self.evening = (-centre / shrink, 1 / shrink)
        self.scales = _row_scales(weight, largest_int8_weight())  # [O]
        levels = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.matrix, self.offset = torch.ops.onednn.qlinear_prepack(levels, None), bias.clone()
        # The fast kernels take unsigned inputs, so each is sent as level + 128.
        self.unshift = -128 * levels.sum(1) * self.scales
        self.zero_points = torch.zeros_like(self.scales, dtype=torch.long)
        self.shift = self.scales.new_tensor(128.5)  # The half makes the cast round to the nearest.

    def apply_to(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        if self.evening is not None:
            rows = torch.addcmul(self.evening[0], rows, self.evening[1])
        scales = _row_scales(rows, 127)[:, None]  # [T, 1]
        levels = torch.addcmul(self.shift, rows, scales.reciprocal()).to(torch.uint8)
        output = _int8_linear(levels, self.matrix, self.scales, self.zero_points, self.unshift)
        torch.addcmul(self.offset, output, scales, out=output)
        return torch.ops.aten.gelu_(output) if self.gelu else output


def _row_scales(matrix: Tensor, largest_level: int) -> Tensor:
    return torch.maximum(matrix.amax(1), matrix.amin(1).neg_()).clamp_(min=1e-20).div_(largest_level)


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def _packed_linear(rows: Tensor, matrix: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "gelu" if gelu else "none", [], "none")


def _int8_linear(levels: Tensor, matrix: Tensor, scales: Tensor, zero_points: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise(
        levels, 1.0, 0, matrix, scales, zero_points, bias, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.cache
def _packing_works(dtype: torch.dtype) -> bool:
    """Try the private operators once: checkpoints carry this file to torch releases it has never met."""
    square = torch.arange(64 * 64, device="cpu").remainder(7).sub(3).view(64, 64).div(4).to(dtype)
    expected = functional.linear(square.double(), square.double(), square[0].double())
    try:
        return all(
            torch.allclose(_packed_linear(square, _pack(square), square[0], gelu).double(), wanted, 0.01, 0.01)
            for gelu, wanted in [(False, expected), (True, functional.gelu(expected))]
        )
    except Exception:
        return False


@functools.cache
def largest_int8_weight() -> int:
    """The largest weight that this processor multiplies exactly, or 0 if the private operators fail.

    Without VNNI, pairs of products are summed in 16 bits, and only weights of 7 bits cannot overflow that.
    """
    ones = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    for level in (127, 63):
        try:
            matrix = torch.ops.onednn.qlinear_prepack((ones * level).to(torch.int8), None)
            output = _int8_linear((ones * 255).to(torch.uint8), matrix, ones[0], ones[0].long() * 0, ones[0])
        except Exception:
            return 0
        if torch.equal(output, ones * (64 * 255 * level + 1)):
            return level
    return 0
