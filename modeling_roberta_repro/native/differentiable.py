"""The compiled operators with their gradients.

The compiled backward pass cannot itself be differentiated or batched. Where that is asked for, each operator computes
its result again in plain torch, with the same dropout, and lets autograd differentiate that.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from roberta_kernels.library import Build

from ..inspection import is_tracing
from . import training_operators as compiled
from .training_operators import DropoutMask

Gradients = tuple[Tensor | None, ...]


class Project(Function):
    """The same rows through several linear layers, whose weights and biases alternate in `parameters`."""

    @staticmethod
    def forward(ctx: Any, build: Build, dtype: torch.dtype, gelu: bool, rows: Tensor, *parameters: Tensor) -> Any:
        outputs, slopes, result = [], [], _result_type(dtype)
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            slope = rows.new_empty(len(rows), len(weight), dtype=result) if gelu and any(ctx.needs_input_grad) else None
            outputs.append(compiled.multiply(build, dtype, rows, weight.T, result, bias, gelu=gelu, slopes=slope))
            slopes.append(slope)
        ctx.build, ctx.dtype, ctx.gelu = build, dtype, gelu
        if not (gelu or any(ctx.needs_input_grad[4:])):  # As under LoRA. Only their shape and type matter then.
            rows = rows.new_zeros(()).expand(rows.shape).requires_grad_()
        ctx.save_for_backward(rows, *parameters, *slopes)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        (rows, *parameters), slopes = saved[: len(needed)], saved[len(needed) :]

        def plain(rows: Tensor, *parameters: Tensor) -> list[Tensor]:
            outputs = (functional.linear(rows, *parameters[i : i + 2]) for i in range(0, len(parameters), 2))
            return [functional.gelu(x) if ctx.gelu else x for x in outputs]

        if _needs_plain_torch(*grads):
            return None, None, None, *_through(plain, [rows, *parameters], needed, grads)
        for_rows: Tensor | None = None
        for_parameters: list[Tensor | None] = []
        for number, (grad, slope, weight) in enumerate(zip(grads, slopes, parameters[::2], strict=True)):
            grad = grad if slope is None else grad * slope
            if needed[0]:
                first = rows.dtype if len(grads) == 1 else torch.float32
                for_rows = compiled.multiply(
                    ctx.build, ctx.dtype, grad, weight, first if for_rows is None else for_rows
                )
            for_parameters += _parameter_gradients(ctx, grad, rows, weight, needed[1 + 2 * number :])
        return None, None, None, for_rows, *for_parameters


class VocabularyLoss(Function):
    """Projection and summed cross-entropy. The logits become their own gradient, so there is one such matrix."""

    @staticmethod
    def forward(
        ctx: Any, build: Build, dtype: torch.dtype, targets: Tensor, rows: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        logits = compiled.multiply(build, dtype, rows, weight.T, _result_type(dtype), bias)
        losses = compiled.cross_entropy_(build, logits, targets)
        ctx.build, ctx.dtype = build, dtype
        ctx.save_for_backward(logits, targets, rows, weight, bias)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (for_logits, targets, rows, weight, bias), needed = ctx.saved_tensors, ctx.needs_input_grad[3:]

        def plain(*inputs: Tensor) -> list[Tensor]:
            return [functional.cross_entropy(functional.linear(*inputs), targets, reduction="sum")]

        if _needs_plain_torch(grad):
            return None, None, None, *_through(plain, [rows, weight, bias], needed, [grad])
        for_rows, scale = None, float(grad)
        if needed[0]:
            for_rows = compiled.multiply(ctx.build, ctx.dtype, for_logits, weight, torch.float32, scale=scale)
        return None, None, None, for_rows, *_parameter_gradients(ctx, for_logits, rows, weight, needed[1:], scale)


class Attend(Function):
    @staticmethod
    def forward(ctx: Any, build: Build, lengths: list[int], mask: DropoutMask, *inputs: Tensor) -> Tensor:
        context, softmax = compiled.attend(build, inputs, lengths, mask)
        ctx.build, ctx.lengths, ctx.mask = build, lengths, mask
        ctx.save_for_backward(*inputs, context, softmax)
        return context

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        def plain(*inputs: Tensor) -> list[Tensor]:
            (rows, heads, width), contexts = grad.shape, []
            kept = _factors(ctx, heads * rows, max(ctx.lengths)).view(heads, rows, -1)
            for start, end in itertools.pairwise([0, *itertools.accumulate(ctx.lengths)]):
                q, k, v = (x[start:end].transpose(0, 1) for x in inputs)  # [H, L, d]
                contexts.append(((q @ k.mT * width**-0.5).softmax(-1) * kept[:, start:end, : end - start]) @ v)
            return [torch.cat(contexts, 1).transpose(0, 1)]

        if _needs_plain_torch(grad):
            return None, None, None, *_through(plain, ctx.saved_tensors[:3], ctx.needs_input_grad[3:], [grad])
        return None, None, None, *compiled.attend_backward(ctx.build, ctx.saved_tensors, grad, ctx.lengths, ctx.mask)


class AddAndNorm(Function):
    """Dropout, the residual sum and layer norm. It also returns that sum, which second derivatives pass through."""

    @staticmethod
    def forward(
        ctx: Any,
        build: Build,
        mask: DropoutMask,
        epsilon: float,
        update: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor,
    ) -> tuple[Tensor, Tensor]:
        out, total, moments = compiled.add_and_norm(build, update, residual, weight, bias, epsilon, mask)
        ctx.build, ctx.mask, ctx.epsilon, ctx.dtype = build, mask, epsilon, update.dtype
        ctx.save_for_backward(total, moments, weight, bias)
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, for_total: Tensor | None) -> Gradients:
        total, moments, weight, bias = ctx.saved_tensors
        if grad is not None and for_total is None and not _needs_plain_torch(grad):
            found = compiled.add_and_norm_backward(ctx.build, grad, total, moments, weight, ctx.mask, ctx.dtype)
            return None, None, None, *found

        def plain(total: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
            return [functional.layer_norm(total, weight.shape, weight, bias, ctx.epsilon), total]

        grads = [torch.zeros_like(total) if x is None else x for x in (grad, for_total)]
        found = _through(plain, [total, weight, bias], [True, *ctx.needs_input_grad[5:]], grads)
        return None, None, None, found[0] * _factors(ctx, *total.shape), *found


class Drop(Function):
    @staticmethod
    def forward(ctx: Any, build: Build, mask: DropoutMask, rows: Tensor) -> Tensor:
        ctx.build, ctx.mask = build, mask
        return compiled.drop(build, rows, mask).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if _needs_plain_torch(grad):
            return None, None, grad * _factors(ctx, *grad.shape)
        return None, None, compiled.drop(ctx.build, grad, ctx.mask)


def _result_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.int16 else dtype


def _parameter_gradients(
    ctx: Any, grad: Tensor, rows: Tensor, weight: Tensor, needed: Sequence[bool], scale: float = 1.0
) -> Gradients:
    """The gradients of a linear layer's weight and bias, from that of its output."""
    if not needed[0]:
        return None, grad.sum(0, dtype=torch.float32) * scale if needed[1] else None
    sums = weight.new_zeros(len(weight), dtype=torch.float32) if needed[1] else None
    return compiled.multiply(ctx.build, ctx.dtype, grad.T, rows, weight.dtype, scale=scale, left_sums=sums), sums


def _needs_plain_torch(*grads: Tensor) -> bool:
    is_dense = all(type(x) is Tensor and torch._C._has_storage(x) for x in grads)
    return torch.is_grad_enabled() or is_tracing() or not is_dense


def _through(
    plain: Callable[..., list[Tensor]], inputs: Sequence[Tensor], needed: Sequence[bool], grads: Sequence[Tensor]
) -> tuple[Any, ...]:
    """The gradients by way of `plain`, the same computation in plain torch."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, or a tied weight would also be given the gradient that reaches it through the rows.
        views = [x.view_as(x).float() for x in inputs]
        pairs = [(x, grad) for x, grad in zip(plain(*views), grads, strict=True) if x.requires_grad]
        outputs, weights = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, list(itertools.compress(views, needed)), weights, True, create_graph))
    return tuple(next(found) if is_needed else None for is_needed in needed)


def _factors(ctx: Any, *shape: int) -> Tensor:
    """What dropout multiplied by."""
    return compiled.drop(ctx.build, torch.ones(shape, dtype=torch.float32, device="cpu"), ctx.mask)
