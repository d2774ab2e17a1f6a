import dataclasses

import datasets
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM
from modeling_roberta_repro.configuration import SIZES
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining import head_start as vectors
from trainer_scripts.pretraining.head_start import start_with_neighbours


def test_tokens_that_fill_the_same_slot_get_the_nearest_vectors():
    slots = np.random.default_rng(0).integers(5, size=(2000, 4)) + [0, 5, 10, 15]
    found = vectors.word_vectors(slots.flatten(), 20, 8)
    same_slot, similarity = torch.arange(20)[:, None] // 5 == torch.arange(20) // 5, found @ found.T
    assert similarity[same_slot].min() > 0.8 and similarity[~same_slot].max() < 0.2


@given(st.lists(st.integers(0, 11), min_size=3, max_size=40), st.integers(12, 40), st.integers(2, 50))
def test_any_text_gives_every_token_a_vector_of_length_one(ids, vocab_size, width):
    assert_close(vectors.word_vectors(np.array(ids), vocab_size, width).norm(dim=1), torch.ones(vocab_size))


def test_a_large_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(vectors, "COUNTED_TOKENS", 8)
    blocks = datasets.Dataset.from_dict({"input_ids": [[number] * 2 for number in range(12)]})
    assert vectors.sample_tokens(blocks, 24).tolist() == [0, 0, 3, 3, 6, 6, 9, 9]


def test_the_start_depends_on_the_seed_and_not_on_held_out_text(prepared):
    def start(data, seed):
        torch.manual_seed(seed)
        model = RobertaReproForMaskedLM(RobertaReproConfig(**SIZES["tiny"], vocab_size=len(data.tokenizer)))
        start_with_neighbours(model, data)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    data = load_prepared(prepared)
    blind = dataclasses.replace(data, blocks={"train": data.blocks["train"]})
    assert torch.equal(start(data, 0), start(blind, 0)) and not torch.equal(start(data, 0), start(data, 1))
