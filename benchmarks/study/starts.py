"""An arm's first weights: the fast recipe's, with a part undone, or the usual ones."""

import torch
from transformers import set_seed

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM
from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.layers import Attention
from trainer_scripts.checkpoints.loading import set_dropout
from trainer_scripts.corpus.prepared import Prepared
from trainer_scripts.pretraining.head_start import start_with_neighbours

from .arms import Arm


@torch.no_grad()
def first_weights(size: str, data: Prepared, arm: Arm, seed: int) -> RobertaReproForMaskedLM:
    set_seed(seed)
    model = RobertaReproForMaskedLM(RobertaReproConfig(**SIZES[size], vocab_size=len(data.tokenizer)))
    set_dropout(model, arm.dropout)
    if arm.start != "usual":
        start_with_neighbours(model, data)
    if arm.start == "no-counts":
        # Dealing the vectors out to other tokens keeps their scale, and loses what was counted.
        words = model.get_input_embeddings().weight[model.config.pad_token_id + 1 :]
        words.copy_(words[torch.randperm(len(words))])
    if arm.start == "no-neighbours":
        for attention in (module for module in model.modules() if isinstance(module, Attention)):
            for linear in (attention.self.query, attention.self.key):
                linear.weight.normal_(std=model.config.initializer_range)
    return model
