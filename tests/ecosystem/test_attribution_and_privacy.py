import peft
import pytest
import torch
from captum.attr import LayerConductance, LayerIntegratedGradients
from opacus import GradSampleModule
from support.models import padded_batch, twins
from torch.testing import assert_close

CLOSE = {"atol": 2e-5, "rtol": 1e-3}


@pytest.mark.parametrize("layer", ["embeddings", "encoder.layer.0.output"])
def test_captum_attributes_as_with_stock(layer):
    (ids, mask), found = padded_batch().values(), []
    for model in twins("ForSequenceClassification"):

        def logits(ids, mask, model=model):
            return model(ids, mask).logits

        method = LayerIntegratedGradients(logits, model.roberta.get_submodule(layer))
        found.append(method.attribute(ids, torch.ones_like(ids), 0, mask, n_steps=4, return_convergence_delta=True))
    assert_close(*found, **CLOSE)


def test_captum_follows_embeddings_through_a_layer():
    (ids, mask), found = padded_batch().values(), []
    for model in twins("ForSequenceClassification"):

        def logits(embedded, mask, model=model):
            return model(inputs_embeds=embedded, attention_mask=mask).logits

        method = LayerConductance(logits, model.roberta.encoder.layer[0])
        found.append(method.attribute(model.get_input_embeddings()(ids), None, 0, mask, n_steps=4))
    assert_close(*found, **CLOSE)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_gets_stocks_gradient_for_each_example():
    batch, found = padded_batch() | {"labels": torch.tensor([0, 1, 1, 0])}, []
    for model in twins("ForSequenceClassification"):
        GradSampleModule(model.train())(**batch).loss.backward()
        found.append({name: weight.grad_sample for name, weight in model.named_parameters()})
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3),
        peft.IA3Config(
            task_type="SEQ_CLS", target_modules=["key", "output.dense"], feedforward_modules=["output.dense"]
        ),
        peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "word_embeddings"], use_dora=True),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_peft_methods_give_stocks_gradients(config):
    batch, found = padded_batch() | {"labels": torch.tensor([0, 1, 1, 0])}, []
    for base in twins("ForSequenceClassification"):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, config)
        model(**batch).loss.backward()
        found.append({name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad})
    assert_close(*found, **CLOSE)
