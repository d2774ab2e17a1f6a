"""Trimming a model and its tokenizer to the pieces that some texts use."""

from collections import Counter

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tokenization.errors import InputError

from ..inference.batching import CHUNK_ROWS, in_chunks
from ..tasks.reader import LONGEST_WHOLE_TEXT
from .subjects import Subject, strings_in
from .texts import Texts


def check_can_trim(texts: Texts, name: str) -> None:
    if any(len(text) > LONGEST_WHOLE_TEXT for row in texts.rows for text in strings_in(row)):
        raise InputError(f"{name}: a text has over {LONGEST_WHOLE_TEXT:,} characters, the limit here. Split it.")


def used_ids(subject: Subject, tokenizer: PreTrainedTokenizerBase, texts: Texts) -> set[int]:
    """By the whole of each text, at the start or after a word, and by the form in which the model gets it."""
    used = {number for ids in (*texts.sequences, *texts.held_out_sequences) for number in ids.tolist()}
    literal, specials = subject.loaded.encoder.backend, tokenizer.all_special_tokens
    for rows in in_chunks(texts.rows, CHUNK_ROWS, "Finding the pieces"):
        strings = [form for row in rows for text in strings_in(row) for form in (text, f" {text}")]
        used.update(*(encoding.ids for encoding in literal.encode_batch_fast(strings)))
        # Outside our commands, a <mask> in a text divides it.
        divided = (text for text in strings if any(token in text for token in specials))
        used.update(*(tokenizer(text, verbose=False)["input_ids"] for text in divided))
    return used


def unseen_share(texts: Texts) -> float:
    """Of the tokens in new text, how many a trimmed tokenizer lacks: about as many as occur once (Good, 1953)."""
    distinct = {ids.tobytes(): ids for ids in (*texts.sequences, *texts.held_out_sequences)}
    counts = Counter(number for ids in distinct.values() for number in ids.tolist())
    return sum(count == 1 for count in counts.values()) / counts.total()


@torch.no_grad()
def trim_model(model: PreTrainedModel, kept: list[int]) -> None:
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
