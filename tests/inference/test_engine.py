"""The seam: whatever is asked of the engine, each sequence gets what the padded model gives it alone."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.kernel_sets import needs_kernels

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForTokenClassification, unpadding
from trainer_scripts.inference.engine import run_sequences
from trainer_scripts.inference.torch_engine import TorchEngine
from trainer_scripts.tasks.shared.encoding import Pair

SEQUENCES = st.lists(st.lists(st.integers(0, 39), min_size=1, max_size=12), min_size=1, max_size=7)
TYPED = SimpleNamespace(has_token_types=True)


def tagger():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
    config = RobertaReproConfig(vocab_size=40, type_vocab_size=2, initializer_range=0.3, **sizes)
    return RobertaReproForTokenClassification(config).eval()


@pytest.mark.parametrize("way", ["reference", "the fastest", "hooked"])
@given(sequences=SEQUENCES, batch_tokens=st.integers(1, 60), every=st.sampled_from([None, 1, 3]))
def test_each_sequence_gets_the_logits_of_the_padded_model(way, sequences, batch_tokens, every):
    engine = TorchEngine(model := tagger())
    engine.batch_tokens = batch_tokens
    positions = every and [range(0, len(ids), every) for ids in sequences]
    with pytest.MonkeyPatch.context() as patch:
        if way == "hooked":
            model.roberta.encoder.layer[0].register_forward_hook(lambda _, __, states: states[:, :, :])
        elif way != "the fastest":
            patch.setenv("ROBERTA_REPRO_KERNELS", way)
        found = run_sequences(engine, TYPED, [Pair(ids, len(ids) // 2) for ids in sequences], "logits", positions)
    for ids, logits in zip(sequences, found, strict=True):
        types = (torch.arange(len(ids)) >= len(ids) // 2).long()
        alone = model(torch.tensor([ids]), token_type_ids=types[None]).logits[0, ::every]
        np.testing.assert_allclose(logits, alone.detach(), atol=1e-5)


@needs_kernels
def test_nothing_is_padded_on_the_way(monkeypatch):
    for method in ("gather", "scatter"):
        monkeypatch.setattr(unpadding.Selection, method, None)
    states = run_sequences(TorchEngine(tagger()), TYPED, [[0, 5, 6, 7, 2], [0, 2]], "states", None)
    assert [part.shape for part in states] == [(5, 16), (2, 16)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[[0, 40]]], "vocabulary has ids 0 to 39"),
        ([[[5] * 513]], "positions for only 512"),
        ([[]], "at least one sequence"),
        ([[[0, 2], []]], "at least one token"),
        ([[[0, 2]], [0]], "one for each of the 2 tokens"),
        ([[[0, 2]], [0, 2]], "type_vocab_size=2"),
        ([[[0, 2]], None, [1, 0]], "ascend"),
        ([[[0, 2]], None, [2]], "ascend"),
    ],
)
def test_encode_sequences_explains_what_it_cannot_take(arguments, message):
    with pytest.raises(ValueError, match=message):
        tagger().roberta.encode_sequences(*arguments)
