"""The student: the teacher's embeddings and head around some of its layers, with the vocabulary trimmed if asked."""

from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tokenization.errors import InputError

from ..checkpoints.loading import load_model
from ..inference.batching import CHUNK_ROWS, in_chunks
from ..tasks.shared.reader import LONGEST_WHOLE_TEXT
from .adapters import Subject, TaskModel, strings_in
from .data import Texts


def whole_model(subject: Subject) -> PreTrainedModel:
    return load_model(subject.loaded.name, subject.loaded.head, dtype=torch.float32)


def layers_to_keep(subject: Subject, depth: int, layers: int) -> list[int]:
    """One run of layers is cut out. The last stays, since only its output is in the terms that the head reads.
    A student of one layer has the first, which alone can read the embeddings.

    In trials, a fine-tuned model missed its lower layers most, and an embedder its upper ones.
    """
    lower = max(1, layers - 1 if isinstance(subject, TaskModel) else layers // 3)
    return [*range(lower), *range(depth - layers + lower, depth)]


def with_layers(model: PreTrainedModel, kept: list[int]) -> PreTrainedModel:
    encoder = model.base_model.encoder
    encoder.layer = nn.ModuleList(encoder.layer[number] for number in kept)
    model.config.num_hidden_layers = len(kept)
    return model


def ready_to_learn(student: PreTrainedModel) -> PreTrainedModel:
    """Only the layers learn, so words that the texts lack keep their meaning. Dropout would only blur the targets."""
    student.requires_grad_(False).base_model.encoder.requires_grad_(True)
    for module in student.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return student


def restore(student: PreTrainedModel, checkpoint: Path) -> None:
    student.base_model.load_state_dict(load_file(checkpoint / "model.safetensors"))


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
