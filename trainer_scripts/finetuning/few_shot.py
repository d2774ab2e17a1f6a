"""A first classifier from a few rows, read off the state at a template's `<mask>`.

Two linear readouts are mixed: the masked-LM head's for the labels' words, and a ridge regression on the rows.
Shapes: N = rows, C = classes, D = hidden size.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tokenization.errors import InputError

from ..files.columns import listed
from ..files.progress import progress_bar
from ..inference.engine import run_sequences
from ..inference.torch_engine import TorchEngine
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.labels import label_key
from ..tasks.shared.task import Example
from .template import Template, give_first_token_the_position

# For labels that are a quality, a kind and a subject.
TEMPLATES = ["This is <mask>:", "A <mask> one:", "This is about <mask>:"]
PAIR_TEMPLATES = ["The same? <mask>.", "True? <mask>.", "This is <mask>:"]
OPPOSITES = [("no", "yes"), ("bad", "good")]  # What two labels without names often stand for.
MEANINGLESS = re.compile(r"((label|class|category|cat|type|group|topic)[\W\d_]+)?[\W\d_]*[a-z]?[\W\d_]*", re.IGNORECASE)
RIDGE = 0.3  # Of a centred state's squared length.
LINEAR_RANGE = 1 / 16  # Scaled by this, a centred state passes the head's tanh almost unbent.
SLOPE_ROWS = 512  # Enough to average a word's slope over.

Words = list[list[str]]  # For each class.


@dataclass(frozen=True)
class Readout:
    """A linear classifier on the state at the mask of one template."""

    template: Template
    words: Words
    weight: Tensor  # [C, D]
    centre: Tensor  # [D]
    bias: Tensor  # [C]
    loss: float  # With each row left out of the regression in turn.


def given_words(pairs: Sequence[str] | None, labels: Sequence[str]) -> Words:
    """The words for each label: the user's, or else the label's own name if that means anything."""
    given: dict[str, list[str]] = {label_key(label): [] for label in labels}
    for pair in pairs or []:
        label, _, word = pair.rpartition("=")
        if label_key(label) not in given or not word.strip():
            raise InputError(f"`label_words` has {pair!r}. Write LABEL=WORD, for the labels {listed(labels)}.")
        given[label_key(label)].append(word.strip())
    names = (re.sub(r"[_/\s]+|(?<=[a-z])(?=[A-Z])", " ", label).lower().strip() for label in labels)
    if len(chosen := [tuple(words) for words in given.values() if words]) > len(set(chosen)):
        raise InputError("`label_words` gives two labels the same word. Give each its own.")
    named = zip(given.values(), names, strict=True)
    return [words or ([] if MEANINGLESS.fullmatch(name) else [name]) for words, name in named]


def best_readout(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: list[Example],
    template: Template | None,
    words: Words,
) -> Readout:
    """Try each template and wording on a `model` that has its masked-LM head, and keep the one with the least loss."""
    usual = PAIR_TEMPLATES if len(examples[0].inputs) > 1 else TEMPLATES
    templates, readouts = [template] if template else list(map(Template.parsed, usual)), []
    classes = torch.tensor([example.target for example in examples])
    with progress_bar(len(templates), "Trying templates", "template", leave=False) as bar:
        for candidate in templates:
            states = _states(model, tokenizer, candidate, examples)
            for wording in _wordings(words):
                directions = _word_directions(model, tokenizer, wording, states)
                readouts.append(_mixed(candidate, wording, directions, states, classes))
            bar.update()
    return min(readouts, key=lambda readout: readout.loss)


@torch.no_grad()
def start_from_readout(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, readout: Readout) -> None:
    """Set an ordinary classification head to compute this readout."""
    give_first_token_the_position(model, readout.template.mask_place(tokenizer))
    head = model.classifier
    head.dense.weight.copy_(LINEAR_RANGE * torch.eye(len(readout.centre)))
    head.dense.bias.copy_(-LINEAR_RANGE * readout.centre)
    head.out_proj.weight.copy_(readout.weight / LINEAR_RANGE)
    head.out_proj.bias.copy_(readout.bias)


def train_layers_alone(model: PreTrainedModel) -> None:
    """Freeze all but the encoder's layers. A few-shot head is too steep to be trained."""
    for name, parameter in model.named_parameters():
        if ".encoder." not in name:
            parameter.requires_grad_(False)
    model.config.classifier_dropout = 0.0  # It would drop states before they are centred.
    for module in model.classifier.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def _wordings(words: Words) -> Iterator[Words]:
    yield words
    if len(words) == 2 and not any(words):
        yield from ([[first], [second]] for pair in OPPOSITES for first, second in (pair, pair[::-1]))


def _states(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, template: Template, examples: list[Example]
) -> Tensor:
    """The state at the mask for each example, [N, D]. The tokenizer puts the mask first, and here it is moved back."""
    encoder, place = TextEncoder(template.built_into(tokenizer), model.config), template.mask_place(tokenizer) + 1
    fitted = (encoder.encode_truncated(*example.inputs)[0] for example in examples)
    sequences = [[*ids[1:place], ids[0], *ids[place:]] for ids in fitted]
    states = run_sequences(TorchEngine(model), encoder, sequences, "states", [[place - 1]] * len(sequences))
    return torch.from_numpy(np.concatenate(states))


def _word_directions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, words: Words, states: Tensor
) -> Tensor:
    """The mean slope of each class's logit under the masked-LM head. A name of several tokens has their mean vector."""
    table, directions = model.lm_head.decoder.weight.detach(), torch.zeros(len(words), states.shape[1])
    if named := [number for number, own in enumerate(words) if own]:
        spellings = [" " + " ".join(words[number]) for number in named]
        vectors = torch.stack(
            [table[ids].mean(0) for ids in tokenizer(spellings, add_special_tokens=False)["input_ids"]]
        )
        vectors = functional.normalize(vectors - (vectors if len(named) > 1 else table).mean(0))
        rows = states.detach()[:: math.ceil(len(states) / SLOPE_ROWS)].to(table.device).requires_grad_()
        features = model.lm_head.transform(rows).mean(0)
        slopes = [torch.autograd.grad(features, rows, vector, retain_graph=True)[0].sum(0) for vector in vectors]
        directions[named] = torch.stack(slopes).cpu()
    return directions


def _mixed(template: Template, words: Words, directions: Tensor, states: Tensor, classes: Tensor) -> Readout:
    """Fit a ridge regression to the states, and mix it with the words' directions in the best proportion."""
    centre, marks = states.detach().mean(0), functional.one_hot(classes, len(words)).double()
    centred, targets, prior = (states.detach() - centre).double(), marks - marks.mean(0), marks.mean(0).log()
    # Through the singular values, so that the cost follows the smaller of the rows and the width.
    left, sizes, right = torch.linalg.svd(centred, full_matrices=False)
    ridge = RIDGE * centred.square().sum(1).mean() + 1e-9
    kept, projected = sizes**2 / (sizes**2 + ridge), left.T @ targets
    weights = torch.stack([directions.double(), projected.T * (sizes / (sizes**2 + ridge)) @ right])  # [2, C, D]
    left_out = targets - (targets - left * kept @ projected) / (1 - left.square() @ kept)[:, None]
    scores = torch.stack([centred @ weights[0].T, left_out])  # [2, N, C]
    scales = 1 / scores.std((1, 2)).clamp(min=1e-9)

    def loss_and_slope(numbers: Any) -> tuple[float, Any]:
        shares = torch.tensor(numbers, requires_grad=True)
        logits = torch.einsum("k,knc->nc", shares * scales, scores) + prior
        # So few rows are often parted perfectly, which would ask for endless shares.
        loss = functional.cross_entropy(logits, classes) + 0.1 * (shares @ shares) / len(classes)
        return loss.item(), torch.autograd.grad(loss, shares)[0].numpy()

    best = optimize.minimize(loss_and_slope, [1.0, 1.0], jac=True, bounds=[(0, None), (0.1, None)])
    weight = torch.einsum("k,kcd->cd", torch.tensor(best.x) * scales, weights).float()
    used = words if best.x[0] > 0 and any(words) else [[] for _ in words]
    return Readout(template, used, weight, centre, prior.float(), float(best.fun))
