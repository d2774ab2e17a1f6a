"""Dropping the tokens that the texts never use, from a student and from its tokenizer."""

from collections import Counter
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer
from tokenization.trimming import check_can_be_trimmed, needed_ids, trimmed

from ..files.progress import in_chunks
from ..inference.answers import CHUNK_ROWS
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.examples import texts_of
from ..tasks.shared.reader import LONGEST_WHOLE_TEXT
from .data import Texts


def check_can_trim(model: str, texts: Texts, name: str) -> None:
    check_can_be_trimmed(load_tokenizer(model))
    if any(len(text) > LONGEST_WHOLE_TEXT for text in texts_of(texts.rows)):
        raise InputError(f"{name}: a text has over {LONGEST_WHOLE_TEXT:,} characters, the limit here. Split it.")


def trim(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, encoder: TextEncoder, texts: Texts, scratch: Path
) -> PreTrainedTokenizerBase:
    """Trim the model in place, and return its new tokenizer."""
    kept = needed_ids(tokenizer, _used_ids(encoder, tokenizer, texts))
    _trim_model(model, kept)
    return trimmed(tokenizer, kept, scratch)


def _used_ids(encoder: TextEncoder, tokenizer: PreTrainedTokenizerBase, texts: Texts) -> set[int]:
    """The ids that the texts need: whole, at the start or after a word, and as the model gets them."""
    used = {number for ids in (*texts.sequences, *texts.held_out_sequences) for number in ids.as_list()}
    literal, specials = encoder.backend, tokenizer.all_special_tokens
    for rows in in_chunks(texts.rows, CHUNK_ROWS, "Finding the tokens"):
        strings = [form for text in texts_of(rows) for form in (text, f" {text}")]
        used.update(*(encoding.ids for encoding in literal.encode_batch_fast(strings)))
        # Outside our commands, a <mask> in a text divides it.
        with_specials = (text for text in strings if any(token in text for token in specials))
        used.update(*(tokenizer(text, verbose=False)["input_ids"] for text in with_specials))
    return used


def unseen_share(texts: Texts) -> float:
    """The share of new text's tokens that a trimmed tokenizer lacks: about that of those seen once (Good, 1953)."""
    distinct = {ids.array.tobytes(): ids for ids in (*texts.sequences, *texts.held_out_sequences)}
    counts = Counter(number for ids in distinct.values() for number in ids.as_list())
    return sum(count == 1 for count in counts.values()) / counts.total()


@torch.no_grad()
def _trim_model(model: PreTrainedModel, kept: list[int]) -> None:
    def rows_of(weight: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(weight[kept])

    config, embeddings = model.config, model.get_input_embeddings()
    embeddings.weight, embeddings.num_embeddings = rows_of(embeddings.weight), len(kept)
    if head := getattr(model, "lm_head", None):
        is_tied, decoder = config.tie_word_embeddings, head.decoder
        head.bias, decoder.out_features = rows_of(head.bias), len(kept)
        decoder.weight = embeddings.weight if is_tied else rows_of(decoder.weight)
        decoder.bias = head.bias if is_tied else rows_of(decoder.bias)
    config.vocab_size = len(kept)
    for name in ("bos_token_id", "eos_token_id"):
        setattr(config, name, kept.index(getattr(config, name)) if getattr(config, name) in kept else None)
