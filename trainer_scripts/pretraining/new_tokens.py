"""Giving a trained model the tokens that an extended tokenizer has."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tokenization.errors import InputError


def check_keeps_ids(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, model_name: str) -> None:
    vocabulary = new.get_vocab()
    if moved := sorted((i, token) for token, i in old.get_vocab().items() if vocabulary.get(token) != i):
        raise InputError(
            f"{new.name_or_path} does not keep the ids of {model_name}'s tokenizer ({moved[0][1]!r} is no longer "
            f"{moved[0][0]}), so the weights would mean other tokens. Use that model's tokenizer, or train one with "
            f"`extend` {model_name}."
        )


@torch.no_grad()
def add_new_tokens(model: PreTrainedModel, old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> None:
    """Each new token starts as the mean of the pieces that used to spell it."""
    if len(new) > model.config.vocab_size:
        model.resize_token_embeddings(len(new), mean_resizing=False)
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    known, added = old.get_vocab(), new.get_added_vocab()
    for token, token_id in new.get_vocab().items():
        if token in known:
            continue
        if token in added:  # From `add_tokens`: written as plain text, not in the model's byte alphabet.
            pieces = old.encode(token, add_special_tokens=False)
        else:
            pieces = [piece.id for piece in old.backend_tokenizer.model.tokenize(token)]
        for table in (inputs.weight, outputs.weight):
            table[token_id] = table[pieces].mean(0)
        # A token is no more frequent than its rarest piece.
        outputs.bias[token_id] = outputs.bias[pieces].min()
