import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import gradients, our_model, padded_batch, twins
from torch.testing import assert_close
from transformers import DataCollatorWithFlattening

WAYS = [
    {},
    {"position_ids_start": 2},
    {"return_flash_attn_kwargs": True},
    {"return_flash_attn_kwargs": True, "return_position_ids": False},
    {"return_seq_idx": True, "return_position_ids": False},
]


def both_forms(lengths, way):
    padded = padded_batch(lengths)
    labels = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)
    labels[:, 0] = -100  # As the collator does.
    rows = [{"input_ids": ids[:length].tolist()} for ids, length in zip(padded["input_ids"], lengths, strict=True)]
    return padded | {"labels": labels}, DataCollatorWithFlattening(**way)(rows)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.sampled_from(WAYS), st.booleans())
def test_a_flattened_batch_trains_as_the_padded_one(lengths, way, padding_free):
    torch.manual_seed(0)
    model = our_model("ForMaskedLM", padding_free=padding_free).train()
    assert_close(*(gradients(model, model(**x).loss) for x in both_forms(lengths, way)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, {"padding_free": False}, {"attn_implementation": "eager"}])
def test_each_sequence_is_classified(way, options):
    model = our_model("ForSequenceClassification", **options)
    assert_close(*(model(**{**x, "labels": None}).logits for x in both_forms((9, 1, 5), way)))


def test_a_flattened_batch_compiles():
    model, (_, batch) = our_model("ForMaskedLM"), both_forms((9, 1, 5), {})
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(**batch).logits, model(**batch).logits)


def test_heads_that_need_rows_refuse_it():
    batch, at = both_forms((4, 3), {})[1], torch.tensor([1, 2])
    with pytest.raises(ValueError, match="flattened.*padded batch"):
        our_model("ForQuestionAnswering")(**batch, start_positions=at, end_positions=at)
    with pytest.raises(ValueError, match="flattened.*padded batch"):
        our_model("ForMultipleChoice")(batch["input_ids"][None], position_ids=batch["position_ids"][None])


@pytest.mark.parametrize("rows", [1, 2])
def test_positions_from_zero_that_are_not_the_collators_stay_as_in_stock(rows):
    inputs = {"input_ids": padded_batch((6,) * rows)["input_ids"], "position_ids": torch.arange(6)[None]}
    assert_close(*(model(**inputs).logits for model in twins("ForMaskedLM")), atol=2e-5, rtol=1e-4)
