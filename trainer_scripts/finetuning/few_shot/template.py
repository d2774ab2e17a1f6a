"""A template around each text, built into the tokenizer and the positions, so that the model needs no code of ours.

A classifier reads the first token. Attention has no order of its own, so `<mask>` can go there and keep its position.
"""

import re
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.families import position_origin
from tokenization.built_in import surrounding
from tokenization.errors import InputError

MASK = "<mask>"


@dataclass(frozen=True)
class Template:
    """The words around a text or a pair."""

    before: str  # It holds the mask.
    between: str = ""
    after: str = ""

    @classmethod
    def parsed(cls, text: str) -> Self:
        """From the user's text. The part with the mask moves to the front, where its position never varies."""
        places = re.findall(r"\{\w*\}", text)
        if text.count(MASK) != 1 or places not in ([], ["{}"], ["{text}"], ["{text}", "{text_pair}"]):
            raise InputError(
                f"`template` needs one {MASK}, and may have {{text}} and then {{text_pair}}. "
                f'Write it like "This is {MASK}: {{text}}".'
            )
        before, *rest = re.split(r"\{\w*\}", text)
        between, after = ["", "", *rest][-2:]
        moved = [part for part in (between, after) if MASK in part]
        kept = ("" if part in moved else part.rstrip(" ") for part in (between, after))
        return cls(" ".join(part.strip(" ") for part in [*moved, before]).strip(" "), *kept)

    def as_text(self, for_pairs: bool) -> str:
        return f"{self.before} {{text}}" + (f"{self.between or ' '}{{text_pair}}" if for_pairs else "") + self.after

    def parts(self, tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int], list[int]]:
        """The ids before, between and after the texts, with the special tokens."""
        texts = (part.replace(MASK, tokenizer.mask_token) for part in (self.before, self.between, self.after))
        before, between, after = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts)
        start, end = tokenizer.cls_token_id, tokenizer.sep_token_id
        return [start, *before], between or [end, end], [*after, end]

    def mask_place(self, tokenizer: PreTrainedTokenizerBase) -> int:
        return self.parts(tokenizer)[0].index(tokenizer.mask_token_id)

    def built_into(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """A tokenizer that adds this template."""
        before, between, after = self.parts(tokenizer)
        if 2 * len(before + between + after) > tokenizer.model_max_length:
            raise InputError("The template takes over half of an input. Shorten `template`, or raise `max_length`.")
        before.insert(0, before.pop(self.mask_place(tokenizer)))
        return surrounding(tokenizer, [before, between, after])


@torch.no_grad()
def give_first_token_the_position(model: PreTrainedModel, place: int) -> None:
    """Rotate the position vectors, so that the mask keeps that of its `place` although it now comes first."""
    first = position_origin(model.config) + 1
    rows = model.base_model.embeddings.position_embeddings.weight[first : first + place + 1]
    rows.copy_(rows.roll(1, 0))
