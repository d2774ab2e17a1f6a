"""With `meta` as the default device, any tensor made without naming its device has no values, and cannot mix."""

import pytest
import torch
from support.kernel_sets import needs_kernels
from support.models import HEADS, gradients, inputs_for, labels_for, our_model
from torch.testing import assert_close

DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


@pytest.mark.parametrize("lengths", [(9, 2, 5, 5), (60, 2, 5, 5)])
@pytest.mark.parametrize("head", HEADS[1:])
def test_training_makes_no_tensor_on_the_default_device(head, lengths):
    model, batch = our_model(head, **DROPOUT).train(), inputs_for(head, lengths)
    batch |= labels_for(head, batch)
    outcomes = []
    for default in ("cpu", "meta"):
        torch.manual_seed(0)
        with torch.device(default):
            outcomes.append(gradients(model, model(**batch).loss))
    assert_close(*outcomes)


@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("int8", marks=needs_kernels)])
def test_freezing_makes_no_tensor_on_the_default_device(precision):
    outputs = []
    for default in ("cpu", "meta"):
        torch.manual_seed(0)
        model, batch = our_model("ForMaskedLM"), inputs_for("ForMaskedLM")
        with torch.device(default):
            outputs.append(model.freeze_for_inference(precision)(**batch).logits)
    assert_close(*outputs)


@pytest.mark.parametrize("head", HEADS)
def test_a_model_on_another_device_makes_no_tensor_on_the_cpu(head):
    model, batch = our_model(head, **DROPOUT).to("meta").train(), inputs_for(head)
    batch = {name: x.to("meta") for name, x in (batch | labels_for(head, batch)).items()}
    assert all(x.is_meta for x in model(**batch).values())
    assert all(x.is_meta for x in model.freeze_for_inference("bf16")(**batch).values())
