"""Muon (Jordan et al., 2024): the layers' matrices move along their momentum, with its singular values evened out.

A gradient is mostly a few strong directions, which AdamW follows too. Evened out, the weak ones learn as well.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
# Each Newton-Schulz round maps a singular value s to as + bs³ + cs⁵. Five take nearly all to between 0.7 and 1.2.
A, B, C, ROUNDS = 3.4445, -4.7750, 2.0315, 5
UPDATE_SIZE = 0.2  # The root mean square of AdamW's, so that rates mean the same (Liu et al., 2025).


def is_layer_matrix(name: str, weight: Tensor) -> bool:
    return weight.ndim == 2 and ".layer." in name


def with_muon(adam: torch.optim.Optimizer, model: nn.Module) -> "Muon":
    """An optimizer with the groups and settings of `adam`, in which the layers' matrices are Muon's."""
    matrices = {weight for name, weight in model.named_parameters() if is_layer_matrix(name, weight)}
    groups = [
        group | {"params": weights, "orthogonal": orthogonal}
        for group in adam.param_groups
        for orthogonal in (False, True)
        if (weights := [weight for weight in group["params"] if (weight in matrices) == orthogonal])
    ]
    return Muon(groups, fused=adam.defaults.get("fused"))


class Muon(torch.optim.AdamW):
    """Muon for the groups that are marked `orthogonal`, and AdamW for the others.

    torch's own takes matrices alone and works in bf16, which many processors lack.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("orthogonal"):
                self._move(group)
        super().step()

    def _move(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict[torch.Size, list[Tensor]](list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            updates = orthogonalised(torch.stack([self._direction(weight) for weight in weights]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * UPDATE_SIZE * math.sqrt(max(shape)))

    def _direction(self, weight: Tensor) -> Tensor:
        """Nesterov's momentum. It takes the gradient away, so that AdamW passes this weight over."""
        state, gradient, weight.grad = self.state[weight], weight.grad, None
        assert gradient is not None
        if not state:
            state |= {"momentum": torch.zeros_like(weight)}
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Matrices [N, R, C] with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x
