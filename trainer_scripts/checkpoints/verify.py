"""Our outputs, loss and gradients against stock Transformers', in fp32."""

import copy
import functools
import itertools
import logging
from dataclasses import dataclass, field, replace

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from modeling_roberta_repro.families import FAMILIES, family_of, longest_sequence
from modeling_roberta_repro.kernels import choose
from modeling_roberta_repro.pretrained import stock_config
from tokenization.model_files import commit_of
from tokenization.tokenizer_files import load_tokenizer

from ..declarations import takes
from ..hardware import choose_device
from ..isolation import own_random_numbers, quiet
from ..results import UNPRINTED, Result, aligned
from ..settings import VerifySettings
from .description import describe
from .loading import load_model, set_dropout
from .verify_texts import PASSAGE, SENTENCES

log = logging.getLogger(__name__)

# roberta-base is held to these differences outright.
OFFICIAL_NAMES = ("FacebookAI/roberta-base", "roberta-base")
OFFICIAL_LIMITS = {"hidden": 1e-4, "logits": 1e-3}
# Everything else is held to these shares of the largest value in the reference.
RELATIVE_LIMITS = {"hidden": 2e-5, "logits": 2e-5, "loss": 2e-5, "gradients": 1e-3}

Measured = dict[tuple[str, str], Tensor]  # By kind and name.


@dataclass(frozen=True)
class Comparison(Result):
    input: str
    quantity: str
    difference: float
    limit: float
    reference: str | None = None  # "fp64" where stock in fp32 rounds too much to be the reference.

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit  # False for NaN too.


@dataclass(frozen=True)
class Verification(Result):
    """The result of `verify`."""

    model: str
    passed: bool
    kernels: str
    instruction_set: str | None
    comparisons: list[Comparison] = field(repr=False)
    failure: str = field(metadata=UNPRINTED)

    def __str__(self) -> str:
        rows = {"largest difference (limit)": list(dict.fromkeys(c.input for c in self.comparisons))}
        for c in self.comparisons:
            remark = " FAIL" if not c.passed else f" from {c.reference}" if c.reference else ""
            rows.setdefault(c.quantity, []).append(f"{c.difference:.1e} ({c.limit:.1e}){remark}")
        heading = f"kernels: {self.kernels}" + (f" ({self.instruction_set})" if self.instruction_set else "")
        table = aligned([[name, *cells] for name, cells in rows.items()])
        return "\n".join([heading, table, "passed" if self.passed else "failed"])


@takes(VerifySettings)
def verify(settings: VerifySettings) -> Verification:
    """Compare every layer, the logits, the loss and the gradients with those of Transformers' own model.

    A mismatch raises nothing: see the result's `passed`.
    """
    with quiet(), own_random_numbers(), torch.enable_grad():
        return _verified(settings.model, choose_device(settings.device))


def _verified(name: str, device: torch.device) -> Verification:
    ours = load_model(name, head=None, dtype=torch.float32).to(device)
    set_dropout(ours, 0.0)
    head = describe(name).head
    tokenizer = load_tokenizer(name)
    stock = _load_stock(name, head, ours).to(device)
    absolute = OFFICIAL_LIMITS if name in OFFICIAL_NAMES else {}

    frozen = load_model(name, head=None, dtype=torch.float32).to(device).freeze_for_inference()
    kernels = choose(device)
    instruction_set = getattr(kernels, "instruction_set", None)

    comparisons: list[Comparison] = []
    for case, batch in _cases(tokenizer, min(512, longest_sequence(ours.config))).items():
        log.info(f"Comparing on {case} input.")
        inputs = {name: tensor.to(device) for name, tensor in _with_labels(batch, head, ours, tokenizer).items()}
        comparisons += _compared(case, ours, frozen, stock, inputs, absolute)
    failure = ""
    if failed := [c for c in comparisons if not c.passed]:
        failure = (
            f"{name} differs from stock in {len(failed)} of {len(comparisons)} checks, first in "
            f"{failed[0].quantity} on {failed[0].input} input. Use stock Transformers for it, and please report this."
        )
    return Verification(name, not failed, kernels.name, instruction_set, comparisons, failure)


def _load_stock(name: str, head: str, ours: PreTrainedModel) -> PreTrainedModel:
    """Load Transformers' own model. It reads the files itself, so that a fault in our loading shows too."""
    model_type = PreTrainedConfig.get_config_dict(name, revision=commit_of(name))[0].get("model_type")
    stock_class = getattr(transformers, FAMILIES.get(model_type, family_of(ours.config)).class_prefix + head)
    settings = {"config": stock_config(ours.config)} if model_type == ours.config.model_type else {}
    return stock_class.from_pretrained(name, revision=commit_of(name), dtype=torch.float32, **settings).requires_grad_()


def _cases(tokenizer: PreTrainedTokenizerBase, longest: int) -> dict[str, dict[str, Tensor]]:
    def encode(texts: list[str], limit: int) -> dict[str, Tensor]:
        batch = tokenizer(texts, padding=True, padding_side="right", truncation=True, max_length=limit)
        return {name: torch.tensor(batch[name]) for name in ("input_ids", "attention_mask")}

    return {
        "padded": encode(SENTENCES, longest),
        "unpadded": encode([SENTENCES[0], SENTENCES[2]], min(16, longest)),
        f"{longest} tokens": encode([" ".join([PASSAGE] * 2)], longest),
    }


def _with_labels(
    batch: dict[str, Tensor], head: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> dict[str, Tensor]:
    ids, real = batch["input_ids"], batch["attention_mask"].bool()
    columns, classes = torch.arange(ids.shape[1]).expand_as(ids), model.config.num_labels
    if head == "ForMaskedLM":
        target = real & (columns % 6 == 2)
        masked = ids.masked_fill(target, tokenizer.mask_token_id)
        # Wrong answers, on purpose: for answers that the model is sure of, the gradient is nothing but rounding.
        return {**batch, "input_ids": masked, "labels": ids.roll(1, 1).masked_fill(~target, -100)}
    if head == "ForTokenClassification":
        return {**batch, "labels": (columns % classes).masked_fill(~real, -100)}
    if head == "ForQuestionAnswering":
        return {**batch, "start_positions": real.sum(1) // 3, "end_positions": real.sum(1) // 2}
    if head == "ForMultipleChoice":
        return {**{name: tensor[None] for name, tensor in batch.items()}, "labels": torch.zeros(1, dtype=torch.long)}
    if head == "ForSequenceClassification":
        labels = torch.arange(len(ids)) % classes
        one_class = classes > 1 and model.config.problem_type in (None, "single_label_classification")
        return {**batch, "labels": labels if one_class else torch.eye(classes)[labels]}
    return batch


def _compared(
    case: str,
    ours: PreTrainedModel,
    frozen: PreTrainedModel,
    stock: PreTrainedModel,
    inputs: dict[str, Tensor],
    absolute: dict[str, float],
) -> list[Comparison]:
    """Compare all quantities on one input. One past its limit passes if it is as near to stock in fp64 as stock's own
    fp32 is, within a factor of two.
    """
    real = inputs["attention_mask"].bool().flatten(0, -2)

    def of_stock(model: PreTrainedModel) -> Measured:
        rename = functools.partial(family_of(ours.config).our_name, head=type(model).__name__)
        return {(kind, rename(name)): x for (kind, name), x in _of_stock(model, inputs, real).items()}

    expected, mine = of_stock(stock), _of_ours(ours, frozen, inputs, real)
    # Some gradients, such as the key bias's, are zero but for rounding. They are judged on the others' scale.
    floors = {"logits": 1.0, "loss": 1.0, "hidden": 0.0}
    floors["gradients"] = 0.01 * max(x.abs().max().item() for (kind, _), x in expected.items() if kind == "gradients")

    @functools.cache
    def exact() -> Measured:
        log.info("Comparing again with stock in fp64, to see whose rounding this is.")
        return of_stock(copy.deepcopy(stock).double())

    def compare(kind: str, name: str) -> Comparison:
        reference, got = expected[kind, name], mine.get((kind, name), 0.0)
        limit = absolute.get(kind) or RELATIVE_LIMITS[kind] * max(reference.abs().max().item(), floors[kind])
        found = Comparison(case, kind if kind == "gradients" else name, (got - reference).abs().max().item(), limit)
        if found.passed or stock.device.type == "mps":  # That has no fp64.
            return found
        difference, stocks_own = ((side - exact()[kind, name]).abs().max().item() for side in (got, reference))
        again = replace(found, difference=difference, limit=2 * stocks_own, reference="fp64")
        return again if again.passed else found

    comparisons = list(itertools.starmap(compare, expected))
    gradients = [c for c in comparisons if c.quantity == "gradients"]
    worst = max(gradients, key=lambda c: (not c.passed, c.difference / (c.limit or 1)))
    return [*(c for c in comparisons if c.quantity != "gradients"), worst]


def _of_stock(stock: PreTrainedModel, inputs: dict[str, Tensor], real: Tensor) -> Measured:
    output = _stock_output(stock, inputs, real)
    return _measured(output, output, output.hidden_states[-1], stock, _loss(output, real), real)


def _of_ours(ours: PreTrainedModel, frozen: PreTrainedModel, inputs: dict[str, Tensor], real: Tensor) -> Measured:
    with torch.no_grad():
        output = ours.eval()(**inputs, output_hidden_states=True)
        # With no hidden states asked for, the whole encoder is one call, as it is in `Predictor`.
        frozen_output = frozen(**inputs)
        texts = (inputs[name].flatten(0, -2) for name in ("input_ids", "attention_mask"))
        frozen_states = frozen.base_model(*texts).last_hidden_state
    # Training mode with no hidden states asked for takes every shortcut, so the gradients check those.
    return _measured(output, frozen_output, frozen_states, ours, _loss(ours.train()(**inputs), real), real)


def _measured(
    output: ModelOutput,
    frozen_output: ModelOutput,
    frozen_states: Tensor,
    model: PreTrainedModel,
    loss: Tensor,
    real: Tensor,
) -> Measured:
    found = {("hidden", f"layer {n}" if n else "embeddings"): x for n, x in enumerate(output.hidden_states)}
    found["hidden", "frozen, last layer"] = frozen_states
    for name in ("logits", "start_logits", "end_logits"):
        if name in output:
            found["logits", name], found["logits", f"frozen, {name}"] = output[name], frozen_output[name]
    found = {key: x[real] if x.shape[:2] == real.shape else x for key, x in found.items()}
    found["loss", "loss"] = loss
    found |= {("gradients", name): gradient for name, gradient in _gradients(model, loss).items()}
    return {key: x.detach() for key, x in found.items()}


def _stock_output(stock: PreTrainedModel, inputs: dict[str, Tensor], real: Tensor) -> ModelOutput:
    inputs = {name: x.to(stock.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    if not hasattr(stock, "qa_outputs"):
        return stock(**inputs, output_hidden_states=True)
    # Stock lets padding compete for the answer. Ruling it out gives its loss on each sequence alone.
    with stock.qa_outputs.register_forward_hook(lambda _, __, out: out.masked_fill(~real[..., None], -torch.inf)):
        return stock(**inputs, output_hidden_states=True)


def _loss(output: ModelOutput, real: Tensor) -> Tensor:
    """The model's loss. For a bare encoder, which has none, a smooth function of its output stands in."""
    return output["loss"] if "loss" in output else output["last_hidden_state"][real].sin().sum(1).mean()


def _gradients(model: PreTrainedModel, loss: Tensor) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))  # Tied weights go by either name.
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
