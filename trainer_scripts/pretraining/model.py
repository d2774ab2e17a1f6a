"""The model at a run's first step, or at the step where it resumes."""

from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM
from modeling_roberta_repro.configuration import SIZES
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_model
from ..corpus.prepared import Prepared
from .head_start import start_with_neighbours
from .plan import Plan


def starting_model(plan: Plan, data: Prepared, checkpoint: Path | None) -> PreTrainedModel:
    set_seed(plan.seed)
    if checkpoint:
        model = _loaded(str(checkpoint))
    elif plan.start_from:
        model = _loaded(plan.start_from)
        add_new_tokens(model, load_tokenizer(plan.start_from), data.tokenizer)
    else:
        model = _fresh(plan, data)
    set_dropout(model, plan.dropout)
    return model


def set_dropout(model: nn.Module, share: float) -> None:
    """Set dropout on the modules and not in the config, so that the saved model keeps its own for fine-tuning."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = share


def trained_length(plan: Plan) -> int:
    """The longest blocks that the finished model has learned from, in this run or before."""
    if plan.start_from is None:
        return plan.max_length
    return max(plan.max_length, min(load_tokenizer(plan.start_from).model_max_length, 512))


def _fresh(plan: Plan, data: Prepared) -> PreTrainedModel:
    assert plan.size is not None
    tokenizer = data.tokenizer
    config = RobertaReproConfig(
        **SIZES[plan.size],
        vocab_size=len(tokenizer),
        max_position_embeddings=max(512, plan.max_length) + tokenizer.pad_token_id + 1,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = RobertaReproForMaskedLM(config)
    if plan.neighbour_initialisation:
        start_with_neighbours(model, data)
    return model


def _loaded(name: str) -> PreTrainedModel:
    model = load_model(name, "ForMaskedLM", dtype=torch.float32)
    # LoadedModel weights may be mapped from the file at any alignment, and kernels round differently by alignment.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


@torch.no_grad()
def add_new_tokens(model: PreTrainedModel, old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> None:
    """Give the model the tokens of an extended tokenizer. Each starts as the mean of those that used to spell it."""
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
