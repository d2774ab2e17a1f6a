"""Our outputs, loss and gradients against stock Transformers', in fp32."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from modeling_roberta_repro.kernels import choose
from tokenization.tokenizer_files import load_tokenizer

from ..hardware import choose_device
from ..isolation import own_random_numbers, quiet
from ..results import UNPRINTED, Result, aligned
from ..settings import Place, place
from .loading import load_model, saved_head
from .saving import plain_config
from .verify_texts import PASSAGE, SENTENCES

log = logging.getLogger(__name__)

# roberta-base is held to these differences outright.
OFFICIAL_NAMES = ("FacebookAI/roberta-base", "roberta-base")
OFFICIAL_LIMITS = {"hidden": 1e-4, "logits": 1e-3}
# Everything else is held to these shares of the largest value in the reference.
RELATIVE_LIMITS = {"hidden": 2e-5, "logits": 2e-5, "loss": 2e-5, "gradients": 1e-3}

STOCK_PREFIXES = {"xlm-roberta": "XLMRoberta", "camembert": "Camembert"}
WITHOUT_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "classifier_dropout": 0.0}


@dataclass(frozen=True)
class Comparison(Result):
    input: str
    quantity: str
    difference: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit  # False for NaN too.


@dataclass(frozen=True)
class Verification(Result):
    model: str
    passed: bool
    kernels: str
    instruction_set: str | None
    comparisons: list[Comparison] = field(repr=False)
    failure: str = field(metadata=UNPRINTED)

    def __str__(self) -> str:
        rows = {"largest difference (limit)": list(dict.fromkeys(c.input for c in self.comparisons))}
        for c in self.comparisons:
            rows.setdefault(c.quantity, []).append(f"{c.difference:.1e} ({c.limit:.1e}){'' if c.passed else ' FAIL'}")
        heading = f"kernels: {self.kernels}" + (f" ({self.instruction_set})" if self.instruction_set else "")
        table = aligned([[name, *cells] for name, cells in rows.items()])
        return "\n".join([heading, table, "passed" if self.passed else "failed"])


def verify(model: Place = OFFICIAL_NAMES[0], *, device: str | None = None) -> Verification:
    """Compare every layer, the logits, the loss and the gradients with stock's. A mismatch raises nothing."""
    with quiet(), own_random_numbers(), torch.enable_grad():
        return _verified(place("model", model), choose_device(device))


def _verified(name: str, device: torch.device) -> Verification:
    ours = load_model(name, head=None, dtype=torch.float32, **WITHOUT_DROPOUT).to(device)
    head = saved_head(name)
    tokenizer = load_tokenizer(name)
    stock = _load_stock(name, head, ours).to(device)
    absolute = OFFICIAL_LIMITS if name in OFFICIAL_NAMES else {}

    frozen = load_model(name, head=None, dtype=torch.float32).to(device).freeze_for_inference()
    kernels = choose(device)
    instruction_set = getattr(kernels, "instruction_set", None)

    comparisons: list[Comparison] = []
    only_rounding = True
    for case, batch in _cases(tokenizer, min(512, longest_sequence(ours.config))).items():
        log.info(f"Comparing on {case} input.")
        inputs = {name: tensor.to(device) for name, tensor in _with_labels(batch, head, ours, tokenizer).items()}
        found = list(_compare(case, ours, frozen, stock, inputs, absolute))
        if not all(c.passed for c in found):
            log.info("Comparing again with stock in fp64, to see whose rounding this is.")
            only_rounding &= device.type != "mps" and _is_stocks_rounding(
                found, list(_compare(case, ours, frozen, stock.double(), inputs, absolute))
            )
            stock.float()
        comparisons += found
    failed = [c for c in comparisons if not c.passed]
    failure = ""
    if failed:
        failure = (
            f"{name} differs from stock in {len(failed)} of {len(comparisons)} checks, first in "
            f"{failed[0].quantity} on {failed[0].input} input. "
        ) + (
            "In each, stock in fp32 is further from stock in fp64 than we are: this input magnifies rounding."
            if only_rounding
            else "Use stock Transformers for it, and please report this."
        )
    return Verification(name, not failed, kernels.name, instruction_set, comparisons, failure)


def _is_stocks_rounding(found: list[Comparison], exact: list[Comparison]) -> bool:
    """If we are less than half as far from fp64 as from stock, then stock is further from fp64 than we are."""
    pairs = zip(found, exact, strict=True)
    return all(c.passed or 2 * again.difference * c.limit < c.difference * again.limit for c, again in pairs)


def _load_stock(name: str, head: str, ours: PreTrainedModel) -> PreTrainedModel:
    """Stock reads the files itself, so a fault in our loading shows too."""
    model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    stock_class = getattr(transformers, STOCK_PREFIXES.get(model_type, "Roberta") + head)
    settings = {"config": plain_config(ours.config)} if model_type == ours.config.model_type else WITHOUT_DROPOUT
    return stock_class.from_pretrained(name, dtype=torch.float32, **settings)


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


def _compare(
    case: str,
    ours: PreTrainedModel,
    frozen: PreTrainedModel,
    stock: PreTrainedModel,
    inputs: dict[str, Tensor],
    absolute: dict[str, float],
) -> Iterator[Comparison]:
    real = inputs["attention_mask"].bool().flatten(0, -2)

    def compare(kind: str, quantity: str, mine: Tensor, reference: Tensor, floor: float = 0.0) -> Comparison:
        if mine.shape[:2] == real.shape and kind != "gradients":
            mine, reference = mine[real], reference[real]
        limit = absolute.get(kind) or RELATIVE_LIMITS[kind] * max(reference.abs().max().item(), floor)
        return Comparison(case, quantity, (mine - reference).abs().max().item(), limit)

    expected = _stock_output(stock, inputs, real)
    with torch.no_grad():
        output = ours.eval()(**inputs, output_hidden_states=True)
        # With no hidden states asked for, the whole encoder is one call, as it is in `Predictor`.
        frozen_output = frozen(**inputs)
        texts = (inputs[name].flatten(0, -2) for name in ("input_ids", "attention_mask"))
        frozen_states = frozen.base_model(*texts).last_hidden_state
    for layer, states in enumerate(zip(output.hidden_states, expected.hidden_states, strict=True)):
        yield compare("hidden", f"layer {layer}" if layer else "embeddings", *states)
    yield compare("hidden", "frozen, last layer", frozen_states, expected.hidden_states[-1])
    for name in ("logits", "start_logits", "end_logits"):
        if name in expected:
            yield compare("logits", name, output[name], expected[name], floor=1.0)
            yield compare("logits", f"frozen, {name}", frozen_output[name], expected[name], floor=1.0)

    # Training mode with no hidden states asked for takes every shortcut, so the gradients check those.
    losses = [_loss(result, real) for result in (ours.train()(**inputs), expected)]
    yield compare("loss", "loss", losses[0], losses[1], floor=1.0)
    mine, reference = (_gradients(model, loss) for model, loss in zip((ours, stock), losses, strict=True))
    # Some gradients, such as the key bias's, are zero but for rounding. They are judged on the others' scale.
    floor = 0.01 * max(gradient.abs().max().item() for gradient in reference.values())
    each = [
        compare("gradients", "gradients", mine.get(name, torch.zeros_like(gradient)), gradient, floor)
        for name, gradient in reference.items()
    ]
    yield max(each, key=lambda c: (not c.passed, c.difference / (c.limit or 1)))


def _stock_output(stock: PreTrainedModel, inputs: dict[str, Tensor], real: Tensor) -> transformers.utils.ModelOutput:
    inputs = {name: x.to(stock.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    if not hasattr(stock, "qa_outputs"):
        return stock(**inputs, output_hidden_states=True)
    # Stock lets padding compete for the answer. Ruling it out gives its loss on each sequence alone.
    with stock.qa_outputs.register_forward_hook(lambda _, __, out: out.masked_fill(~real[..., None], -torch.inf)):
        return stock(**inputs, output_hidden_states=True)


def _loss(output: transformers.utils.ModelOutput, real: Tensor) -> Tensor:
    """A bare encoder has no loss, so any smooth function of its output stands in."""
    return output["loss"] if "loss" in output else output["last_hidden_state"][real].sin().sum(1).mean()


def _gradients(model: PreTrainedModel, loss: Tensor) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))  # Tied weights go by either name.
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
