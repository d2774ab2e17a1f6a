"""What people do to stock's submodules, hooks and outputs gives stock's result, or names the remedy."""

import copy
import inspect

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.models import HEADS, gradients, inputs_for, labels_for, our_model, padded_batch, twins
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
BOTH_SHAPES = pytest.mark.parametrize("padding_free", [True, False])


def assert_same_logits(models, batch=None):
    batch = batch or padded_batch()
    assert_close(*(model(**batch).logits for model in models), **CLOSE)
    with torch.no_grad():  # The compiled kernels take whole layers here.
        assert_close(*(model(**batch).logits for model in models), **CLOSE)


@BOTH_SHAPES
def test_every_hidden_state_gets_stocks_gradient(padding_free):
    batch, found = padded_batch(), []
    for model in twins("ForSequenceClassification", padding_free=padding_free):
        output = model(**batch, output_hidden_states=True)
        found.append(torch.autograd.grad(output.logits.sum(), output.hidden_states))
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize(("wanted", "kept"), [([1], {1}), (-1, {2}), ([0, -2, 7], {0, 1})])
def test_hidden_states_can_be_chosen(wanted, kept):
    model, batch = our_model("ForMaskedLM"), padded_batch()
    every, chosen = (model(**batch, output_hidden_states=x).hidden_states for x in (True, wanted))
    assert_close(chosen, tuple(state if depth in kept else None for depth, state in enumerate(every)))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("head", "name"), [("ForSequenceClassification", "classifier"), ("ForMultipleChoice", "roberta.pooler")]
)
def test_a_subclass_of_a_head_sees_every_position(head, name, side):
    models, batch = twins(head), padded_batch(side=side)
    for part in (model.get_submodule(name) for model in models):

        class Averaging(type(part)):
            def forward(self, features):
                return super().forward(features.mean(1, keepdim=True))

        part.__class__ = Averaging
    assert_same_logits(models, batch if name == "classifier" else {k: x.view(2, 2, -1) for k, x in batch.items()})


def test_embeddings_with_a_masked_token_give_the_logits_of_the_ids():
    (model, stock), batch = twins("ForSequenceClassification"), padded_batch()
    batch["attention_mask"][0, 3] = 0
    embedded = model.get_input_embeddings()(batch["input_ids"])
    assert_close(model(inputs_embeds=embedded, attention_mask=batch["attention_mask"])[0], stock(**batch)[0], **CLOSE)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("head", HEADS)
def test_each_hooked_submodule_takes_and_gives_what_stocks_does(head, implementation):
    models, batch, seen = twins(head, attn_implementation=implementation), inputs_for(head), []
    for model in models:
        seen.append(calls := {})
        for name, module in list(model.named_modules())[1:]:
            module.register_forward_hook(
                lambda _, *call, to=calls, name=name: to.update({name: call}), with_kwargs=True
            )
        model(**batch)
    assert seen[0].keys() == seen[1].keys()
    for name, (arguments, keywords, expected) in seen[1].items():
        own_arguments, _, own = seen[0][name]
        assert_close(own_arguments[:1], arguments[:1], **CLOSE)
        for output in (own, models[0].get_submodule(name)(*arguments, **keywords)):
            assert type(output) is type(expected), name
            assert_close(output, expected, **CLOSE)


@pytest.mark.parametrize("head", HEADS[1:])
def test_padding_free_changes_no_loss_and_no_gradient(head):
    model, batch = our_model(head).train(), inputs_for(head)
    batch = {name: x.flip(-1) for name, x in batch.items()}
    batch |= labels_for(head, batch)
    expected = gradients(model, model(**batch).loss)
    model.config.padding_free = False
    assert_close(gradients(model, model(**batch).loss), expected, **CLOSE)


@pytest.mark.parametrize("head", HEADS)
def test_stocks_attributes_and_arguments_are_all_there(head):
    model, stock = twins(head)
    for name, theirs in stock.named_modules():
        ours = model.get_submodule(name)
        assert not {x for x in dir(theirs) if not x.startswith("_")} - set(dir(ours)), name
        their_names, our_names = (list(inspect.signature(x.forward).parameters) for x in (theirs, ours))
        their_names = [x.replace("past_key_values_length", "cache_length") for x in their_names if x != "kwargs"]
        assert our_names[: len(their_names)] == [x.replace("past_key_values", "cache") for x in their_names], name


PARTS = [name for name, _ in our_model("ForMaskedLM").named_modules() if name.count(".") and "self.dropout" not in name]


@pytest.mark.parametrize("name", [*(name for name in PARTS if not name.endswith(".layer")), "lm_head"])
def test_one_hook_anywhere_reads_and_changes_what_it_does_in_stock(name):
    def reading_and_zeroing(_, __, output):
        states = output if isinstance(output, torch.Tensor) else output[0]
        read.append(states[:, 0].clone())  # On [tokens, hidden], this would be a feature, and raise nothing.
        states[:, 0] = 0

    models, batch, read = twins("ForMaskedLM"), padded_batch(), []
    with torch.no_grad():
        for model in models:
            model.get_submodule(name).register_forward_hook(reading_and_zeroing)
        assert_close(*(model(**batch).logits[batch["attention_mask"] == 1] for model in models), **CLOSE)
    assert_close(*read, **CLOSE)


class Centred(nn.Module):
    """It raises nothing on any shape."""

    def forward(self, states):
        return states - states.mean(1, keepdim=True)


def test_a_module_of_the_users_gets_stocks_shapes_and_arguments():
    model, stock = twins("ForSequenceClassification")
    model.roberta.encoder.layer[0] = copy.deepcopy(stock.roberta.encoder.layer[0])
    assert_same_logits([model, stock])
    for changed in (models := twins("ForSequenceClassification")):
        changed.roberta.encoder.layer[0].output.dropout = Centred()
    assert_same_logits(models)


def test_padding_is_skipped_again_once_the_hook_is_gone_and_under_lora():
    model, batch = our_model("Model"), padded_batch()

    def computes_padding():
        return bool(model(**batch).last_hidden_state[batch["attention_mask"] == 0].any())

    with model.encoder.layer[0].register_forward_hook(lambda *_: None):
        assert computes_padding()
    model.get_input_embeddings().register_forward_hook(lambda *_: None)
    get_peft_model(model, LoraConfig(target_modules=["query", "value"], lora_dropout=0.1))
    assert not computes_padding()


def test_embeddings_in_fp32_go_into_a_model_that_is_frozen_in_bf16():
    model, ids = our_model("Model").freeze_for_inference("bf16"), padded_batch((5, 5))["input_ids"]
    assert_close(model(inputs_embeds=model.get_input_embeddings()(ids).float())[0], model(ids)[0], atol=0.1, rtol=0.05)


def test_a_registered_attention_function_is_called_as_in_stock(monkeypatch):
    def sharper(module, query, *arguments, **options):
        return sdpa_attention_forward(module, 3 * query, *arguments, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "sharper", sharper)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "sharper", sdpa_mask)
    models, batch = twins("ForSequenceClassification"), padded_batch()
    before = models[0](**batch).logits
    for model in models:
        model.set_attn_implementation("sharper")
    assert_same_logits(models, batch)
    assert not torch.allclose(models[0](**batch).logits, before, atol=1e-3)


def drop_a_head(layer):
    own, output = layer.attention.self, layer.attention.output.dense
    for linear in (own.query, own.key, own.value):
        linear.weight, linear.bias = nn.Parameter(linear.weight[8:].clone()), nn.Parameter(linear.bias[8:].clone())
    output.weight = nn.Parameter(output.weight[:, 8:].clone())


def skip_the_feed_forward(layer):
    layer.feed_forward_chunk = lambda attention_output: attention_output


EDITS = [
    drop_a_head,
    skip_the_feed_forward,
    lambda layer: setattr(layer.attention.self, "scaling", 1.0),
    lambda layer: setattr(layer, "chunk_size_feed_forward", 3),
    lambda layer: setattr(layer.intermediate, "intermediate_act_fn", nn.ReLU()),
    lambda layer: prune.l1_unstructured(layer.intermediate.dense, "weight", 0.5),
    lambda layer: nn.utils.parametrizations.weight_norm(layer.attention.self.key),
]


@BOTH_SHAPES
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_layer_gives_stocks_result(edit, padding_free):
    models = twins("ForSequenceClassification", padding_free=padding_free)
    for model in models:
        edit(model.roberta.encoder.layer[-1])
    assert_same_logits(models)


def test_layers_can_be_dropped_and_positions_added():
    models, table = twins("ForSequenceClassification"), nn.Embedding(130, 32, 1)
    for model in models:
        del model.roberta.encoder.layer[0]
        embeddings = model.roberta.embeddings
        embeddings.position_embeddings, embeddings.token_type_ids = table, torch.zeros(1, 130, dtype=torch.long)
    assert_same_logits(models, padded_batch((100, 7)))


def test_causal_attention_is_refused():
    model = our_model("Model")
    model.encoder.layer[0].attention.self.is_causal = True
    with torch.no_grad(), pytest.raises(ValueError, match="is_causal.*encoder"):
        model(**padded_batch())


def test_multiple_choice_takes_probabilities_and_other_heads_refuse_them():
    batch = inputs_for("ForMultipleChoice") | {"labels": torch.tensor([[0.3, 0.7], [1.0, 0.0]])}
    assert_close(*(model(**batch).loss for model in twins("ForMultipleChoice")))
    with pytest.raises(ValueError, match="fractions"):
        our_model("ForTokenClassification")(**padded_batch((2,)), labels=torch.tensor([[0.5, 1]]))


def test_torch_func_gives_stocks_gradient_for_each_example():
    batch, found = padded_batch(), []
    for model in twins("ForSequenceClassification", attn_implementation="eager"):

        def logit(weights, ids, model=model):
            return torch.func.functional_call(model, weights, ids[None]).logits[0, 0]

        found.append(torch.vmap(torch.func.grad(logit), (None, 0))(dict(model.named_parameters()), batch["input_ids"]))
    assert_close(*found, **CLOSE)
