"""The `fill-mask` command."""

import math
from argparse import Namespace
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.corpus.packing import literal_encoder
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..results import Result, say
from .batching import checked, load_for_inference
from .likelihood import Query, log_probabilities


def run(options: Namespace) -> Result:
    model, tokenizer = load_for_inference(options, "ForMaskedLM"), load_tokenizer(options.model)
    if options.targets:
        filled = rank_targets(model, tokenizer, options.text, options.targets, options.top)
    else:
        filled = fill_masks(model, tokenizer, options.text, options.top or 5)
    return Result(filled, text=show(filled))


@torch.inference_mode()
def fill_masks(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, top: int) -> dict[str, Any]:
    ids = _checked_ids(model, tokenizer, text)
    is_mask = ids == tokenizer.mask_token_id
    probabilities = checked(model.lm_head(model.roberta(ids).last_hidden_state[is_mask]), model).softmax(-1)
    best = probabilities.topk(min(top, probabilities.shape[1]))
    masks = [
        [{"token": tokenizer.decode([i]), "id": i, "probability": p} for i, p in zip(row_ids, row, strict=True)]
        for row_ids, row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
    return {"text": text, "masks": masks}


def rank_targets(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, targets: list[str], top: int | None
) -> dict[str, Any]:
    """A word of several pieces gets a mask for each, and they are filled from left to right."""
    ids, mask = _checked_ids(model, tokenizer, text)[0].tolist(), tokenizer.mask_token_id
    words = list(dict.fromkeys(_valid(word).strip() for word in targets))
    encoder, masks = literal_encoder(tokenizer), []
    places = [place for place, token in enumerate(ids) if token == mask]
    for place, before in zip(places, text.split(tokenizer.mask_token), strict=False):
        candidates: list[dict[str, Any]] = []
        for word in words:
            token = f" {word}" if before[-1:].isspace() else word  # The mask swallowed that space.
            pieces = encoder.encode(token).ids
            if not word or not pieces or len(ids) - 1 + len(pieces) > longest_sequence(model.config):
                raise InputError(f"The target {word[:40]!r} is empty, or makes the text too long. Leave it out.")
            queries = (
                Query([*ids[:place], *pieces[:n], *[mask] * (len(pieces) - n), *ids[place + 1 :]], place + n, piece)
                for n, piece in enumerate(pieces)
            )
            probability = math.exp(sum(log_probabilities(model, queries)))
            candidates.append({"token": token, "ids": pieces, "probability": probability})
        masks.append(sorted(candidates, key=lambda candidate: -candidate["probability"])[:top])
    return {"text": text, "masks": masks}


def _checked_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> torch.Tensor:
    ids = tokenizer(_valid(text), return_tensors="pt")["input_ids"].to(model.device)
    is_mask, length = ids == tokenizer.mask_token_id, ids.shape[1]
    if not is_mask.any():
        raise InputError(f'The text has no {tokenizer.mask_token}. Put one in, as in "It is a {tokenizer.mask_token}."')
    if length > (limit := longest_sequence(model.config)):
        raise InputError(f"The text has {length} tokens, but this model takes {limit}. Shorten it.")
    if int(ids.max()) >= model.config.vocab_size:
        raise InputError(f"The tokenizer of {model.name_or_path} has more tokens than its model. Save them together.")
    if length > tokenizer.model_max_length:
        say(f"warning: the text has {length} tokens, but this model was trained on {tokenizer.model_max_length}.")
    return ids


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The text is not valid UTF-8. Check your terminal's encoding.") from None
    return text


def show(filled: dict[str, Any]) -> str:
    lines = [filled["text"]]
    for number, candidates in enumerate(filled["masks"], start=1):
        if len(filled["masks"]) > 1:
            lines.append(f"mask {number}")
        lines += [f"  {_figure(candidate['probability'])}  {candidate['token']!r}" for candidate in candidates]
    return "\n".join(lines)


def _figure(probability: float) -> str:
    return f"{probability:.4f}" if probability >= 1e-4 else f"{probability:6.0e}"
