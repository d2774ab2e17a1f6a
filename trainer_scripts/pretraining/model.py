"""The model at a run's first step, or at the step where it resumes."""

from pathlib import Path

import torch
from transformers import PreTrainedModel, set_seed

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM
from modeling_roberta_repro.configuration import SIZES
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_model, set_dropout
from ..corpus.prepared import Prepared
from .head_start import start_with_neighbours
from .new_rows import change_vocabulary
from .plan import Plan
from .recipes import FULL_LENGTH


def starting_model(plan: Plan, data: Prepared, checkpoint: Path | None) -> PreTrainedModel:
    set_seed(plan.seed)
    if checkpoint:
        model = _loaded(str(checkpoint))
    elif plan.start_from:
        model = _loaded(plan.start_from)
        change_vocabulary(model, load_tokenizer(plan.start_from), data.tokenizer)
    else:
        model = _fresh(plan, data)
    set_dropout(model, plan.dropout)
    return model


def trained_length(plan: Plan) -> int:
    """The longest blocks that the finished model has learned from, in this run or before."""
    if plan.start_from is None:
        return FULL_LENGTH if plan.long_share else plan.max_length
    return max(plan.max_length, min(load_tokenizer(plan.start_from).model_max_length, FULL_LENGTH))


def _fresh(plan: Plan, data: Prepared) -> PreTrainedModel:
    assert plan.size is not None
    tokenizer = data.tokenizer
    config = RobertaReproConfig(
        **SIZES[plan.size],
        vocab_size=len(tokenizer),
        max_position_embeddings=max(FULL_LENGTH, plan.max_length) + tokenizer.pad_token_id + 1,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = RobertaReproForMaskedLM(config)
    if plan.neighbour_initialisation:
        start_with_neighbours(model, data)
    return model


def _loaded(name: str) -> PreTrainedModel:
    return load_model(name, "ForMaskedLM", dtype=torch.float32)
