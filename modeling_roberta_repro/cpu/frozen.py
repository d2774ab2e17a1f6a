"""The `cpu` set's frozen linear layers, on oneDNN.

Shapes: T = rows, I = input width, O = output width.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from roberta_kernels.int8 import smoothing_for

from ..frozen_linear import FrozenLinear
from .features import cpu_has_avx512, cpu_has_bf16, has_onednn
from .products import onednn_linear

# A 1 x 1 convolution's stride, padding, dilation and groups.
POINTWISE = ([1, 1], [0, 0], [1, 1], 1)


class PackedLinear(FrozenLinear):
    """Weights laid out once in the order that oneDNN reads them, where there is oneDNN."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        super().__init__(gelu)
        self.dtype = weight.dtype
        if not cpu_has_bf16():  # As in `product`: fp32 gives bf16's numbers, far faster.
            weight, bias = weight.float(), bias.float()
        self.packed = has_onednn() and _packing_works(weight.dtype)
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
    """Try the private operators once, since a release of torch may change them."""
    square = torch.arange(64 * 64, device="cpu").remainder(7).sub(3).view(64, 64).div(4).to(dtype)
    expected = functional.linear(square.double(), square.double(), square[0].double())
    try:
        return all(
            torch.allclose(onednn_linear(square, _pack(square), square[0], gelu).double(), wanted, 0.01, 0.01)
            for gelu, wanted in [(False, expected), (True, functional.gelu(expected))]
        )
    except Exception:
        return False


class Int8Linear(FrozenLinear):
    """Integer products, with a scale for each row of the weights and for each token."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        sample: Tensor | None,
        gelu: bool = False,
        feeds_attention: bool = False,
    ) -> None:
        super().__init__(gelu)
        self.smoothing = None
        if sample is not None:
            smoothing = smoothing_for(sample.numpy())
            centre, shrink, self.smoothing = map(torch.from_numpy, [*smoothing, smoothing.factors()])
            weight, bias = weight * shrink, bias + weight @ centre
        # Attention is twice as fast in native bf16, and that rounds far less than int8.
        dtype = torch.bfloat16 if feeds_attention and cpu_has_bf16() else torch.float32
        scales = _row_scales(weight, largest_int8_weight())  # [O]
        levels = (weight / scales[:, None]).round_().to(torch.int8)
        # The fast kernels take unsigned inputs, so each is sent as level + 128. The half makes the cast round.
        self.shift, self.offset = scales.new_tensor(128.5), bias.to(dtype)
        # Without VNNI, oneDNN's matrix product repacks the weights on every call, and its convolution does not.
        self.product = IntegerProduct(levels, scales, -128 * levels.sum(1) * scales, largest_int8_weight() < 127)

    def apply_to(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        if self.smoothing is not None:
            rows = torch.addcmul(self.smoothing[1], rows, self.smoothing[0])
        scales = _row_scales(rows, 127)[:, None]  # [T, 1]
        levels = torch.addcmul(self.shift, rows, scales.reciprocal()).to(torch.uint8)
        output = self.product(levels, self.offset.dtype)
        torch.addcmul(self.offset, output, scales.to(output.dtype), out=output)
        return torch.ops.aten.gelu_(output) if self.gelu else output


def _row_scales(matrix: Tensor, largest_level: int) -> Tensor:
    return torch.maximum(matrix.amax(1), matrix.amin(1).neg_()).clamp_(min=1e-20).div_(largest_level)


class IntegerProduct:
    """Bytes [T, I] times int8 `levels` [O, I], times `scales` [O], plus `bias` [O], on oneDNN."""

    def __init__(self, levels: Tensor, scales: Tensor, bias: Tensor, as_convolution: bool) -> None:
        self.as_convolution = as_convolution
        if as_convolution:
            usual_input = [1, levels.shape[1], 1, 256]
            packed = torch.ops.onednn.qconv_prepack(levels[:, :, None, None], scales, 1.0, 0, *POINTWISE, usual_input)
        else:
            packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self.operands = (1.0, 0, packed, scales, torch.zeros_like(scales, dtype=torch.long), bias)

    def __call__(self, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        as_floats: tuple[object, ...] = (1.0, 0, dtype, "none", [], "")
        if not self.as_convolution:
            return torch.ops.onednn.qlinear_pointwise(rows, *self.operands, *as_floats)
        image = rows[None, None].permute(0, 3, 1, 2)  # [1, I, 1, T], with no copy.
        return torch.ops.onednn.qconv_pointwise(image, *self.operands, *POINTWISE, *as_floats)[0, :, 0].T


@functools.cache
def largest_int8_weight() -> int:
    """The largest weight that this processor multiplies exactly, or 0 if the private operators fail.

    Without VNNI, pairs of products are summed in 16 bits, and only weights of 7 bits cannot overflow that.
    """
    ones = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    for level in (127, 63):
        try:
            product = IntegerProduct((ones * level).to(torch.int8), ones[0], ones[0], as_convolution=level < 127)
            if torch.equal(product((ones * 255).to(torch.uint8)), ones * (64 * 255 * level + 1)):
                return level
        except Exception:
            continue
    return 0
