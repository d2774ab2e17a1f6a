"""The `cpu` set's frozen linear layer in 8-bit integers.

Shapes: T = rows, I = input width, O = output width.
"""

import functools

import torch
from torch import Tensor

from .capabilities import cpu_has_bf16
from .frozen_linear import Evening, FrozenLinear

# A 1 x 1 convolution's stride, padding, dilation and groups.
POINTWISE = ([1, 1], [0, 0], [1, 1], 1)


class Int8Linear(FrozenLinear):
    """Integer products, with a scale for each row of the weights and for each token."""

    def __init__(
        self, weight: Tensor, bias: Tensor, evening: Evening | None, gelu: bool = False, feeds_attention: bool = False
    ) -> None:
        super().__init__(gelu)
        self.evening = None
        if evening is not None:
            weight, bias, self.evening = evening.folded_into(weight, bias)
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
        if self.evening is not None:
            rows = torch.addcmul(self.evening[1], rows, self.evening[0])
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
