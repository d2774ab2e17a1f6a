"""The student: the teacher's embeddings and head around some of its layers, with the vocabulary trimmed if asked."""

from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tokenization.errors import InputError

from ..checkpoints.loading import load_model
from ..files.progress import in_chunks
from ..inference.answers import CHUNK_ROWS
from ..tasks.shared.examples import texts_of
from ..tasks.shared.reader import LONGEST_WHOLE_TEXT
from .adapters import ModelAdapter
from .data import Texts


def whole_model(adapter: ModelAdapter) -> PreTrainedModel:
    return load_model(adapter.loaded.name, adapter.loaded.head, dtype=torch.float32)


def layers_to_keep(adapter: ModelAdapter, depth: int, layers: int) -> list[int]:
    """Which of the teacher's layers the student starts from: some of the lowest, and the rest from the top.

    The last stays, since the head reads its output. A student of one layer has the first, which reads the embeddings.
    In trials, a fine-tuned model missed its lower layers most, and an embedder its upper ones.
    """
    lower = max(1, layers - 1 if adapter.is_finetuned else layers // 3)
    return [*range(lower), *range(depth - layers + lower, depth)]


def with_layers(model: PreTrainedModel, kept: list[int]) -> PreTrainedModel:
    encoder = model.base_model.encoder
    encoder.layer = nn.ModuleList(encoder.layer[number] for number in kept)
    model.config.num_hidden_layers = len(kept)
    return model


def ready_to_learn(student: PreTrainedModel, with_head: bool, has_pooling_layer: bool) -> PreTrainedModel:
    """Keep the embeddings fixed, so that words which the texts lack keep their meaning, and turn dropout off."""
    student.requires_grad_(with_head).base_model.embeddings.requires_grad_(False)
    student.base_model.encoder.requires_grad_(True)
    if has_pooling_layer:
        student.base_model.encoder.layer[-1].requires_grad_(False)
    for module in student.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return student


def restore(trained: PreTrainedModel, checkpoint: Path) -> None:
    trained.load_state_dict(load_file(checkpoint / "model.safetensors"))


def check_can_trim(adapter: ModelAdapter, texts: Texts, name: str) -> None:
    if any(len(text) > LONGEST_WHOLE_TEXT for row in texts.rows for text in texts_of(row)):
        raise InputError(f"{name}: a text has over {LONGEST_WHOLE_TEXT:,} characters, the limit here. Split it.")


def used_ids(adapter: ModelAdapter, tokenizer: PreTrainedTokenizerBase, texts: Texts) -> set[int]:
    """The ids that the texts need: whole, at the start or after a word, and as the model gets them."""
    used = {number for ids in (*texts.sequences, *texts.held_out_sequences) for number in ids.as_list()}
    literal, specials = adapter.loaded.encoder.backend, tokenizer.all_special_tokens
    for rows in in_chunks(texts.rows, CHUNK_ROWS, "Finding the tokens"):
        strings = [form for row in rows for text in texts_of(row) for form in (text, f" {text}")]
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
