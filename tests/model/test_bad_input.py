import pytest
import torch
from support.models import our_model, padded_batch
from transformers import MPNetConfig

from modeling_roberta_repro import RobertaReproConfig, RobertaReproModel

IDS = torch.tensor([[0, 9, 8, 2]])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": torch.full((1, 65), 9)}, "65 tokens.*only 64.*max_length=64"),
        ({"inputs_embeds": torch.zeros(1, 70, 32)}, "70 tokens.*only 64"),
        ({"input_ids": torch.tensor([[0, 600]])}, "holds 600.*0 to 599.*resize_token_embeddings"),
        ({"input_ids": torch.tensor([[0, -100]])}, "holds -100"),
        ({"input_ids": IDS, "token_type_ids": torch.ones_like(IDS)}, "token_type_ids holds 1.*no segments"),
        ({"input_ids": IDS, "position_ids": torch.arange(66, 70)[None]}, "position_ids holds 69"),
        ({"input_ids": IDS, "attention_mask": torch.ones(1, 3)}, r"attention_mask has shape \(1, 3\)"),
        ({"input_ids": IDS, "labels": IDS + 595}, "labels holds 604"),
        ({"input_ids": IDS, "labels": IDS[:, :2]}, "labels has shape"),
        ({"input_ids": IDS[0]}, "needs 2 dimensions"),
        ({"input_ids": IDS, "encoder_hidden_states": torch.zeros(1, 2, 32)}, "is an encoder"),
        ({}, "exactly one of"),
    ],
)
def test_the_error_names_the_cause(inputs, message):
    with pytest.raises(ValueError, match=message):
        our_model("ForMaskedLM").train()(**inputs)


def test_the_limit_counts_tokens_not_padding():
    batch = padded_batch((64, 90))
    assert our_model("Model")(batch["input_ids"][:1], batch["attention_mask"][:1])[0].shape == (1, 90, 32)


@pytest.mark.parametrize(
    "fields", [{"is_decoder": True}, {"add_cross_attention": True}, {"position_embedding_type": "relative_key"}]
)
def test_other_architectures_are_refused(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))}=.* is not supported"):
        RobertaReproConfig(**fields)


def test_a_decoder_is_refused_on_loading_too(tmp_path):
    our_model("Model").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is_decoder"):
        RobertaReproModel.from_pretrained(tmp_path, is_decoder=True)


def test_another_family_is_refused_by_name(tmp_path):
    MPNetConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'mpnet' model"):
        RobertaReproModel.from_pretrained(tmp_path)
