import numpy as np
import pytest
import torch
from support.kernel_sets import on_reference
from support.models import HEADS, gradients, inputs_for, labels_for, our_model, twins
from support.stand_in_gpu import Calls, efficient_attention, stand_in_gpu
from torch.testing import assert_close
from transformers import DataCollatorWithFlattening

from modeling_roberta_repro.cuda_kernels import efficient, flash, working_operator
from modeling_roberta_repro.unpadding import upload

DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
CPU = torch.device("cpu")


def labelled(head, lengths=(9, 2, 5, 5)):
    batch = inputs_for(head, lengths)
    return batch | labels_for(head, batch)


@pytest.mark.parametrize("lengths", [(9, 2, 5, 5), (9, 0, 5, 1)])
@pytest.mark.parametrize("head", HEADS[1:])
def test_the_route_gives_the_references_loss_and_gradients_with_no_padding(head, lengths):
    model, batch = our_model(head).train(), labelled(head, lengths)
    with on_reference():
        expected = gradients(model, model(**batch).loss)
    with stand_in_gpu() as calls:
        assert_close(gradients(model, model(**batch).loss), expected, atol=1e-5, rtol=1e-4)
    assert [call[0].shape[1] for call in calls[-2:]] == [sum(lengths)] * 2


def test_a_flattened_batch_goes_to_the_operator():
    model, texts = our_model("Model"), [{"input_ids": [0, 9, 2]}, {"input_ids": [0, 7, 8, 2]}]
    batch = DataCollatorWithFlattening(position_ids_start=2)(texts)
    expected = model(**batch)[0]
    with stand_in_gpu() as calls:
        assert_close(model(**batch)[0], expected)
    assert calls[-1][4].tolist() == [0, 3, 7]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("layers", "mask"), [(2, "padded"), (2, "none"), (12, "padded"), (12, "full"), (12, "none")])
@pytest.mark.parametrize("head", HEADS)
def test_no_more_waits_and_calls_than_stock(head, layers, mask, training):
    batch, counts = labelled(head, (9, 2, 5, 5) if mask == "padded" else (6,) * 4), []
    if mask == "none":
        del batch["attention_mask"]
    with stand_in_gpu():
        for model in twins(head, num_hidden_layers=layers, **DROPOUT):
            model.train(training)(**batch)  # The operator is probed once.
            with Calls() as calls:
                model(**batch)
            counts.append(calls)
    ours, stock = counts
    assert ours.waits <= stock.waits == (mask != "none")
    assert ours.names.total() <= stock.names.total(), (ours.names - stock.names, stock.names - ours.names)


def missing(*arguments, **options):
    raise RuntimeError("No kernel for this card.")


def blind_to_boundaries(query, key, value, bias, offsets, _, longest, __, *rest):
    whole, tokens = offsets[[0, -1]], query.shape[1]
    return efficient_attention(query, key, value, bias, whole, whole, tokens, tokens, *rest)


def without_dropout(*arguments):
    return efficient_attention(*arguments[:8], 0.0)


def other_dropout_in_backward(*arguments):
    (forward, *rest), (backward, *_) = efficient_attention(*arguments), efficient_attention(*arguments)
    return backward + (forward - backward).detach(), *rest


@pytest.mark.parametrize("operator", [missing, blind_to_boundaries, without_dropout, other_dropout_in_backward])
def test_an_operator_that_fails_its_probe_is_not_used(operator):
    model, batch = our_model("ForMaskedLM", **DROPOUT).train(), labelled("ForMaskedLM")
    with on_reference():
        torch.manual_seed(1)
        expected = model(**batch).loss
    with stand_in_gpu(operator):
        torch.manual_seed(1)
        assert_close(model(**batch).loss, expected)
        assert working_operator(CPU, torch.float32, 8, True) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sound_operator_passes_in_any_mode_and_draws_no_number(dtype):
    before = torch.get_rng_state()
    with stand_in_gpu(), torch.inference_mode(), torch.autocast("cpu"):
        assert working_operator(CPU, dtype, 64, True) is efficient
    assert torch.equal(before, torch.get_rng_state())


def test_the_arguments_fit_torchs_own_operators():
    query, offsets = torch.empty(7, 2, 64, device="meta").half(), torch.empty(3, dtype=torch.int32, device="meta")
    for operator in (flash, efficient):
        assert operator(query, query, query, offsets, 4, 0.1).shape == query.shape


@pytest.mark.parametrize(("operator", "name"), [(flash, "_flash"), (efficient, "_efficient")])
def test_each_argument_reaches_the_parameter_that_torch_declares_for_it(operator, name, monkeypatch):
    """The stand-in takes them in the order that we assume. torch's schema does not."""
    real, given = getattr(torch.ops.aten, f"{name}_attention_forward"), {}
    names = [argument.name for argument in real.default._schema.arguments]
    monkeypatch.setattr(torch.ops.aten, real.__name__, lambda *x: given.update(zip(names, x, strict=False)) or x)
    operator(*torch.ones(3, 7, 2, 8, requires_grad=True), offsets := torch.tensor([0, 3, 7]), 4, 0.1)
    assert [x is offsets for key, x in given.items() if key.startswith(("cu_", "cum_"))] == [True, True]
    assert [x for key, x in given.items() if key.startswith("max_")] == [4, 4] and given["dropout_p"] == 0.1
    assert not any(map(given.get, ["is_causal", "custom_mask_type", "bias"])) and given.get("compute_log_sumexp", True)


def test_only_cuda_is_sent_indices_without_waiting(monkeypatch):
    waits, to = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *_, non_blocking: waits.append(not non_blocking) or to(x, CPU))
    for kind in ("cuda", "mps"):
        upload(torch.device(kind), np.arange(3))
    assert waits == [False, True]
