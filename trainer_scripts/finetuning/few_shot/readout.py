"""A linear classifier that is fitted to a frozen model's states, and that few-shot training takes for its head.

Several simple classifiers are mixed, in the proportions that do best under cross-validation.
Shapes: N = rows, W = their windows, which are as many unless a text is read whole, C = classes, D = hidden size,
K = classifiers in the mix.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import optimize
from sklearn.linear_model import Ridge
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

NEVER_HELD_OUT = -1
RIDGE, LOGISTIC_PENALTY = 0.3, 0.06  # Of a centred state's squared length.
LINEAR_RANGE = 1 / 16  # Scaled by this, a centred state passes the head's tanh almost unbent.


@dataclass(frozen=True)
class LabelledStates:
    states: Tensor  # [W, D]
    windows: Tensor  # [N], how many each row has.
    marks: Tensor  # [N, C], 1 for each of a row's labels.
    folds: Tensor  # [N]
    has_one_class: bool

    def of_rows(self, chosen: Tensor) -> Self:
        states = self.states[chosen.repeat_interleave(self.windows)]
        return replace(
            self, states=states, windows=self.windows[chosen], marks=self.marks[chosen], folds=self.folds[chosen]
        )

    def centre(self) -> Tensor:
        """The state of an average row, [D]."""
        return self.means().mean(0)

    def means(self) -> Tensor:
        """A state for each row, [N, D]."""
        return torch.segment_reduce(self.states, "mean", lengths=self.windows)

    def pooled(self, logits: Tensor) -> Tensor:
        """From [W, C] to [N, C], by log-mean-exp, as `Task.logits` does it."""
        peaks = torch.segment_reduce(logits.detach(), "max", lengths=self.windows)
        shifted = logits - peaks.repeat_interleave(self.windows, 0)
        return peaks + torch.segment_reduce(shifted.exp(), "mean", lengths=self.windows).log()

    def prior(self) -> Tensor:
        """The logits [C] that the labels' frequencies alone give."""
        frequencies = (self.marks.sum(0) + 1) / (len(self.marks) + 2)
        return frequencies.log() if self.has_one_class else frequencies.logit()

    def summed_loss(self, logits: Tensor) -> Tensor:
        loss = functional.cross_entropy if self.has_one_class else functional.binary_cross_entropy_with_logits
        return loss(self.pooled(logits), self.marks, reduction="sum")


Classifier = Callable[[LabelledStates], tuple[Tensor, Tensor]]  # It gives a weight [C, D] and a bias [C].


@dataclass(frozen=True)
class Readout:
    weight: Tensor  # [C, D], for a state less the `centre`.
    centre: Tensor  # [D]
    bias: Tensor  # [C]
    loss: float  # Of each row's logits from the other folds. The mix was chosen on those, so this flatters.


def class_centres(rows: LabelledStates) -> tuple[Tensor, Tensor]:
    """Scores a state by its cosine with the sum of each class's states."""
    weight = functional.normalize(rows.marks.T @ functional.normalize(rows.means()))
    if rows.has_one_class:  # What the classes share says nothing, but would weigh a text's windows.
        weight = weight - weight.mean(0)
    return weight, torch.zeros_like(weight[:, 0])


def ridge_regression(rows: LabelledStates) -> tuple[Tensor, Tensor]:
    centre, states = rows.centre(), rows.means()
    penalty = RIDGE * float((states - centre).square().sum(1).mean()) + 1e-9
    ridge = Ridge(penalty).fit(states.numpy(), rows.marks.numpy())
    weight = torch.from_numpy(ridge.coef_)
    return weight, -weight @ centre


def pooled_logistic_regression(rows: LabelledStates) -> tuple[Tensor, Tensor]:
    """It is fitted through the pooling, and so can learn from the one window of a text that decides its label."""
    centre = rows.states.mean(0)
    length = (rows.states - centre).square().sum(1).mean().sqrt().clamp(min=1e-9)
    scaled, prior = (rows.states - centre) / length, rows.prior()
    fitted = scaled.new_zeros(len(prior), len(centre)).requires_grad_()
    optimizer = torch.optim.LBFGS([fitted], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        total = rows.summed_loss(scaled @ fitted.T + prior) + LOGISTIC_PENALTY * fitted.square().sum()
        total.backward()
        return total.item()

    optimizer.step(loss)
    weight = fitted.detach() / length
    return weight, -weight @ centre


def along(directions: Tensor) -> Classifier:
    """A classifier with these weights [C, D], which takes only its zero from the rows."""
    return lambda rows: (directions.double(), -directions.double() @ rows.centre())


def fit_readout(rows: LabelledStates, usual_shares: dict[Classifier, float]) -> Readout:
    """The mix of the classifiers leans towards their `usual_shares`, and has those if no row can be held out."""
    if len(rows.states) > len(rows.marks):  # Some text has several windows.
        usual_shares = usual_shares | {pooled_logistic_regression: 0.0}
    weights, biases = _fitted(usual_shares, rows)  # [K, C, D] and [K, C]
    scores = rows.states @ weights.mT + biases[:, None]  # [K, W, C]
    folds = rows.folds.repeat_interleave(rows.windows)
    for fold in set(folds.tolist()) - {NEVER_HELD_OUT}:
        others = rows.of_rows(rows.folds != fold)
        weight, bias = _fitted(usual_shares, others) if len(others.marks) else (0 * weights, 0 * biases)
        scores[:, folds == fold] = rows.states[folds == fold] @ weight.mT + bias[:, None]

    # Each classifier is put on one scale, on which the best of C random scores is about as likely as all the others.
    spreads = (scores - scores.mean(2, keepdim=True) if rows.has_one_class else scores).std((1, 2))
    scales, levels = math.sqrt(2 * math.log(scores.shape[2])) / spreads.clamp(min=1e-6), scores.mean((1, 2))
    prior = rows.prior()
    held_out = rows.of_rows(rows.folds != NEVER_HELD_OUT)
    scaled = (scores[:, folds != NEVER_HELD_OUT] - levels[:, None, None]) * scales[:, None, None]
    shares, shift, loss = _best_mix(held_out, scaled, prior, list(usual_shares.values()))

    weight, centre = torch.tensordot(shares * scales, weights, dims=1), rows.states.mean(0)
    bias = (shares * scales) @ (biases - levels[:, None]) + weight @ centre + prior + shift
    return Readout(weight.float(), centre.float(), bias.float(), loss)


def _best_mix(rows: LabelledStates, scores: Tensor, prior: Tensor, usual: list[float]) -> tuple[Tensor, float, float]:
    """The shares of scores [K, W, C], a shift of all logits, for rows with several labels, and the loss."""
    start = torch.tensor([*usual, 0.0], dtype=torch.float64)
    if not len(rows.marks):
        return start[:-1], 0.0, 0.0

    def loss_and_slope(given: Any) -> tuple[float, Any]:
        numbers = torch.tensor(given, requires_grad=True)
        logits = torch.tensordot(numbers[:-1], scores, dims=1) + prior + numbers[-1]
        # So few rows are often parted perfectly, which would ask for endless shares.
        loss = rows.summed_loss(logits) + (numbers - start).square().sum()
        return loss.item(), torch.autograd.grad(loss, numbers)[0].numpy()

    bounds = [*((share / 10, None) for share in usual), (None, None)]
    # Through the pooling, the loss has local minima. So each classifier gets a start of its own.
    starts = np.eye(len(usual), len(start)) if len(rows.states) > len(rows.marks) else [start.numpy()]
    best = min((optimize.minimize(loss_and_slope, x, jac=True, bounds=bounds) for x in starts), key=lambda x: x.fun)
    return torch.tensor(best.x[:-1]), float(best.x[-1]), float(best.fun)


def _fitted(classifiers: Iterable[Classifier], rows: LabelledStates) -> tuple[Tensor, Tensor]:
    weights, biases = zip(*(fit(rows) for fit in classifiers), strict=True)
    return torch.stack(weights), torch.stack(biases)


@torch.no_grad()
def set_head(model: PreTrainedModel, readout: Readout) -> None:
    """Let an ordinary classification head compute this readout."""
    head = model.classifier
    head.dense.weight.copy_(LINEAR_RANGE * torch.eye(len(readout.centre)))
    head.dense.bias.copy_(-LINEAR_RANGE * readout.centre)
    head.out_proj.weight.copy_(readout.weight / LINEAR_RANGE)
    head.out_proj.bias.copy_(readout.bias)
