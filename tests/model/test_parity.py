import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import HEADS, gradients, inputs_for, labels_for, our_model, padded_batch, twins
from torch.testing import assert_close

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def test_default_config_is_roberta_base():
    with torch.device("meta"):
        model = RobertaReproForMaskedLM(RobertaReproConfig())
    assert model.num_parameters() == 124_697_433
    assert (model.config.max_position_embeddings, model.config.layer_norm_eps) == (514, 1e-5)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("lengths", [(9, 2, 5, 5), (6, 6)])
@pytest.mark.parametrize("head", [head for head in HEADS if head not in ("Model", "ForQuestionAnswering")])
def test_logits_loss_and_gradients_match_stock(head, lengths, training):
    model, stock = twins(head)
    batch = inputs_for(head, lengths)
    batch |= labels_for(head, batch)
    mine, reference = model.train(training)(**batch), stock(**batch)
    assert type(mine) is type(reference)
    assert_close(mine.loss, reference.loss)
    assert_close(gradients(model, mine.loss), gradients(stock, reference.loss), **CLOSE)
    if head == "ForMaskedLM" and training:
        assert mine.logits is None
    else:
        real = batch["attention_mask"].bool() if mine.logits.ndim == 3 else slice(None)
        assert_close(mine.logits[real], reference.logits[real], **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_question_answering_matches_stock_on_each_sequence_alone(side):
    model, stock = twins("ForQuestionAnswering")
    batch = padded_batch(side=side)
    real = batch["attention_mask"].bool()
    first, end = real.int().argmax(1), real.sum(1) - 1
    mine = model(**batch, start_positions=first + 1, end_positions=first + end)
    alone = [
        stock(ids[kept][None], start_positions=torch.tensor([1]), end_positions=last[None])
        for ids, kept, last in zip(batch["input_ids"], real, end, strict=True)
    ]
    loss = torch.stack([output.loss for output in alone]).mean()
    assert_close(mine.loss, loss)
    assert_close(mine.end_logits[real], torch.cat([output.end_logits[0] for output in alone]), **CLOSE)
    assert (mine.start_logits[~real] == torch.finfo(torch.float32).min).all()
    assert_close(gradients(model, mine.loss), gradients(stock, loss), **CLOSE)


@pytest.mark.parametrize(
    ("classes", "labels"), [(1, torch.tensor([0.5, 2, -1, 0])), (3, torch.tensor([[1.0, 0, 1]] * 4))]
)
def test_regression_and_multi_label_match_stock(classes, labels):
    model, stock = twins("ForSequenceClassification", num_labels=classes)
    batch = padded_batch()
    assert_close(model(**batch, labels=labels).loss, stock(**batch, labels=labels).loss)
    assert model.config.problem_type == stock.config.problem_type


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.sampled_from(["left", "right"]))
def test_padding_never_changes_a_result(lengths, side):
    model, stock = twins("Model")
    batch = padded_batch(lengths, side)
    real = batch["attention_mask"].bool()
    alone = [stock(ids[kept][None]) for ids, kept in zip(batch["input_ids"], real, strict=True)]
    embeds = model.get_input_embeddings()(batch["input_ids"])
    for output in (model(**batch), model(inputs_embeds=embeds, attention_mask=real)):
        assert_close(output.last_hidden_state[real], torch.cat([one[0][0] for one in alone]), **CLOSE)
        assert_close(output.pooler_output, torch.cat([one.pooler_output for one in alone]), **CLOSE)
        assert not output.last_hidden_state[~real].any()


def test_left_padding_classifies_from_the_first_real_token():
    model = our_model("ForSequenceClassification")
    batch = padded_batch((7, 3), "left")
    assert_close(model(**batch).logits[1], model(batch["input_ids"][1:, 4:]).logits[0], **CLOSE)


def test_hidden_states_attention_maps_and_tuples_match_stock():
    model, stock = twins("Model")
    stock.set_attn_implementation("eager")
    batch = {**padded_batch(), "output_hidden_states": True, "output_attentions": True, "return_dict": False}
    real = batch["attention_mask"].bool()
    (_, pooled, states, maps, _), (_, stock_pooled, stock_states, stock_maps, _) = model(**batch), stock(**batch)
    assert_close(pooled, stock_pooled, **CLOSE)
    assert_close([x[real] for x in states], [x[real] for x in stock_states], **CLOSE)
    assert_close([x.transpose(1, 2)[real] for x in maps], [x.transpose(1, 2)[real] for x in stock_maps], **CLOSE)


@pytest.mark.parametrize(
    "extra",
    [
        {"position_ids": torch.arange(7, 12)[None]},
        {"position_ids": torch.tensor([[7, 3, 9, 20, 4]]), "attention_mask": torch.ones(2, 5)},
        {"token_type_ids": torch.tensor([[0, 0, 1, 1, 1]] * 2)},
        {"attention_mask": torch.tensor([[1, 0, 1, 0, 1], [1, 1, 1, 1, 1]])},
        {"attention_mask": torch.ones(2, 1, 5, 5).tril().bool()},
        {"input_ids": torch.tensor([[0, 9, 1, 1, 2]] * 2)},
    ],
)
def test_unusual_inputs_match_stock(extra):
    model, stock = twins("Model", type_vocab_size=2)
    inputs = {"input_ids": padded_batch((5, 5))["input_ids"], **extra}
    assert_close(model(**inputs)[0][:, ::2], stock(**inputs)[0][:, ::2], **CLOSE)


def test_a_row_with_no_real_token_leaves_the_others_alone():
    model = our_model("ForSequenceClassification")
    batch = padded_batch((4, 0))
    assert_close(model(**batch).logits[0], model(batch["input_ids"][:1]).logits[0], **CLOSE)
    assert model(batch["input_ids"], torch.zeros(2, 4)).logits.isfinite().all()


def test_logits_come_back_in_training_when_asked_for():
    model = our_model("ForMaskedLM").train()
    batch = padded_batch()
    batch |= labels_for("ForMaskedLM", batch)
    loss, logits = model(**batch, return_dict=False)
    assert_close(model(**batch).loss, loss)
    model.config.sparse_prediction = False
    assert_close(model(**batch).logits, logits)


@pytest.mark.parametrize("head", HEADS)
def test_bf16_weights_and_autocast_stay_near_fp32(head):
    model = our_model(head, initializer_range=0.05, attention_probs_dropout_prob=1e-4).train()
    batch = inputs_for(head)
    batch |= labels_for(head, batch)
    exact = model(**batch)[0]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(**batch)[0]
    assert all(gradient.isfinite().all() for gradient in gradients(model, mixed.sum()).values())
    for rough in (mixed, model.bfloat16()(**batch)[0]):
        assert_close(rough.float(), exact, atol=0.06, rtol=0.02)  # bf16 keeps 8 bits.


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient_with_dropout_on(reentrant):
    model = our_model("ForMaskedLM", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2).train()
    batch = padded_batch()
    batch |= labels_for("ForMaskedLM", batch)
    torch.manual_seed(1)
    plain = gradients(model, model(**batch).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_close(gradients(model, model(**batch).loss), plain)
