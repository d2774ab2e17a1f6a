"""Tokens that fall apart at random, so that a short text reads differently in each pass (Provilkov et al., 2020).

Blocks are stored as ids, so merges are undone here, where the paper skips them while it encodes.
"""

import numpy as np
from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.masking import Ids
from tokenization.trimming import merged_token, specification

NO_PART = -1


class BpeDropout:
    """It leaves the ids of a tokenizer without merges as they are."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, share: float, most_tokens: int) -> None:
        self.share, self.most_tokens = share, most_tokens
        self.parts = np.full((len(tokenizer), 2), NO_PART)
        model = specification(tokenizer)["model"]
        for pair in model.get("merges", []):
            self.parts[model["vocab"][merged_token(pair, model)]] = [model["vocab"][part] for part in pair]

    def __call__(self, ids: Ids, chance: np.random.Generator) -> Ids:
        """Each token falls into the two that made it with the chance `share`, as far as the block has room."""
        chosen = np.flatnonzero((self.parts[ids, 0] != NO_PART) & (chance.random(len(ids)) < self.share))
        chosen = chance.permutation(chosen)[: max(0, self.most_tokens - len(ids))]
        (left, right), split = self.parts[ids[chosen]].T, ids.copy()
        split[chosen] = right
        return np.insert(split, chosen, left)
