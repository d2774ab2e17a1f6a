"""The `fill-mask` command."""

from argparse import Namespace
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from .hardware import choose_device
from .loading import load_model
from .results import Result, say


def run(options: Namespace) -> Result:
    device = choose_device(options.device)
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    model = load_model(options.model, "ForMaskedLM", dtype=dtype).to(device)
    filled = fill_masks(model, load_tokenizer(options.model), options.text, options.top)
    return Result(filled, text=show(filled))


@torch.inference_mode()
def fill_masks(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, top: int) -> dict[str, Any]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The text is not valid UTF-8. Check your terminal's encoding.") from None
    ids = tokenizer(text, return_tensors="pt")["input_ids"].to(model.device)
    is_mask, length = ids == tokenizer.mask_token_id, ids.shape[1]
    if not is_mask.any():
        raise InputError(f'The text has no {tokenizer.mask_token}. Put one in, as in "It is a {tokenizer.mask_token}."')
    if length > (limit := longest_sequence(model.config)):
        raise InputError(f"The text has {length} tokens, but this model takes {limit}. Shorten it.")
    if int(ids.max()) >= model.config.vocab_size:
        raise InputError(f"The tokenizer of {model.name_or_path} has more tokens than its model. Save them together.")
    if length > tokenizer.model_max_length:
        say(f"warning: the text has {length} tokens, but this model was trained on {tokenizer.model_max_length}.")

    probabilities = model.lm_head(model.roberta(ids).last_hidden_state[is_mask]).float().softmax(-1)
    best = probabilities.topk(min(top, probabilities.shape[1]))
    masks = [
        [{"token": tokenizer.decode([i]), "id": i, "probability": p} for i, p in zip(row_ids, row, strict=True)]
        for row_ids, row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
    return {"text": text, "masks": masks}


def show(filled: dict[str, Any]) -> str:
    lines = [filled["text"]]
    for number, candidates in enumerate(filled["masks"], start=1):
        if len(filled["masks"]) > 1:
            lines.append(f"mask {number}")
        lines += [f"  {candidate['probability']:.4f}  {candidate['token']!r}" for candidate in candidates]
    return "\n".join(lines)
