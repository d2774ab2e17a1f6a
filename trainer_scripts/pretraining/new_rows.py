"""A pretrained model's embedding table under another vocabulary: where the new rows start, and how they catch up."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

FIRST_SHARE = 0.2  # Of a run, in which only the new rows learn.


@torch.no_grad()
def change_vocabulary(model: PreTrainedModel, old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> None:
    """Give each token of `new` its row. One that `old` lacks starts as the mean of those that used to spell it."""
    known, added, vocabulary = old.get_vocab(), new.get_added_vocab(), new.get_vocab()
    if vocabulary == known and len(new) <= model.config.vocab_size:
        return
    before = [table.clone() for table in _tables(model)]
    if len(new) > model.config.vocab_size or not known.keys() <= vocabulary.keys():
        model.resize_token_embeddings(len(new), mean_resizing=False)
    kept, tables = [token for token in vocabulary if token in known], list(zip(_tables(model), before, strict=True))
    for table, was in tables:
        table[[vocabulary[token] for token in kept]] = was[[known[token] for token in kept]]
    for token in vocabulary.keys() - known.keys():
        if token in added:  # From `add_tokens`: written as plain text, not in the model's byte alphabet.
            pieces = old.encode(token, add_special_tokens=False)
        else:
            pieces = [piece.id for piece in old.backend_tokenizer.model.tokenize(token)]
        for table, was in tables:
            # A bias is about a token's frequency, which is no more than that of its rarest piece.
            table[vocabulary[token]] = was[pieces].mean(0) if table.ndim == 2 else was[pieces].min()
    for role in ("bos_token_id", "eos_token_id"):
        if getattr(new, role) != getattr(old, role):
            setattr(model.config, role, getattr(new, role))


def names_of_word_tables(model: PreTrainedModel) -> set[str]:
    tables = set(_tables(model))
    return {name for name, weight in model.named_parameters() if weight in tables}


def _tables(model: PreTrainedModel) -> list[Tensor]:
    """The weights that have a row for each token."""
    outputs = model.get_output_embeddings()
    return list(dict.fromkeys([model.get_input_embeddings().weight, outputs.weight, outputs.bias]))


class NewRowsFirst(TrainerCallback):
    """At first only the new rows learn, so that their errors do not bend the rest. They keep a higher rate throughout.

    An optimizer has one rate for a whole table. So that is `factor` times the run's, and old rows' steps are cut back.
    """

    def __init__(
        self, model: PreTrainedModel, old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, factor: float
    ) -> None:
        known, self.tables, self.factor = old.get_vocab(), _tables(model), factor
        self.old_rows = torch.tensor([x for token, x in new.get_vocab().items() if token in known], device=model.device)
        self.others = set(model.parameters()) - set(self.tables)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.before = [table.detach()[self.old_rows] for table in self.tables]
        self.is_first_part = state.global_step < FIRST_SHARE * state.max_steps
        if self.is_first_part:
            for weight in self.others:
                weight.grad = None

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        for table, before in zip(self.tables, self.before, strict=True):
            table[self.old_rows] = before.lerp_(table[self.old_rows], 0.0 if self.is_first_part else 1 / self.factor)
