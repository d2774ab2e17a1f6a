"""How likely a masked language model finds given tokens at masked places."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from .batching import as_batch, batch_tokens, checked


class Query(NamedTuple):
    ids: list[int]
    place: int
    token: int


def log_probabilities(model: PreTrainedModel, queries: Iterable[Query]) -> Iterator[float]:
    batch: list[Query] = []
    width = 0
    for query in queries:
        if batch and (len(batch) + 1) * max(width, len(query.ids)) > batch_tokens(model):
            yield from _of_batch(model, batch)
            batch, width = [], 0
        batch.append(query)
        width = max(width, len(query.ids))
    if batch:
        yield from _of_batch(model, batch)


@torch.inference_mode()
def _of_batch(model: PreTrainedModel, queries: list[Query]) -> list[float]:
    """The last layer and the head run on one row of each sequence."""
    sequences, places, tokens = zip(*queries, strict=True)
    batch = as_batch(sequences, model.config.pad_token_id, model.device)
    asked = torch.zeros_like(batch["attention_mask"], dtype=torch.bool)
    asked[range(len(queries)), places] = True
    logits = model.lm_head(model.roberta(**batch, _read=asked).last_hidden_state[asked])
    return checked(logits.float().log_softmax(-1)[range(len(queries)), tokens], model).tolist()
