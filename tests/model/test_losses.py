import pytest
import torch
from support.models import HEADS, gradients, inputs_for, labels_for, our_model, padded_batch
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from modeling_roberta_repro import losses

CASES = [(head, 2) for head in HEADS[1:]] + [("ForSequenceClassification", 1), ("ForSequenceClassification", 3)]


@pytest.mark.parametrize(("head", "classes"), CASES)
def test_accumulation_gives_the_same_loss_and_update(head, classes, tmp_path):
    batch = inputs_for(head, (9, 2, 5, 7, 3, 3, 8, 4))
    batch |= labels_for(head, batch) if classes == 2 else {"labels": torch.rand(8, classes).round().squeeze(1)}
    rows = [{name: x[row] for name, x in batch.items()} for row in range(len(batch["input_ids"]))]
    outcomes = []
    for accumulation in (1, 4):
        torch.manual_seed(0)
        model = our_model(head, num_labels=classes)
        arguments = TrainingArguments(
            tmp_path,
            max_steps=1,
            per_device_train_batch_size=len(rows) // accumulation,
            gradient_accumulation_steps=accumulation,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
        )
        outcomes.append((Trainer(model, arguments, train_dataset=rows).train().training_loss, model.state_dict()))
    assert_close(*outcomes, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("head", ["ForMaskedLM", "ForTokenClassification"])
@pytest.mark.parametrize("count", [None, torch.tensor(0)])
def test_no_targets_give_zero_loss_and_zero_gradients(head, training, count):
    model = our_model(head, hidden_dropout_prob=0.1).train(training)
    batch = padded_batch()
    loss = model(**batch, labels=torch.full_like(batch["input_ids"], -100), num_items_in_batch=count).loss
    loss.backward()
    assert loss == 0
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForTokenClassification"])
def test_labels_on_padding_are_ignored(head):
    model, batch = our_model(head).train(), padded_batch()
    labels = labels_for(head, batch)["labels"]
    on_padding = labels.masked_fill(batch["attention_mask"] == 0, 1)
    assert model(**batch, labels=on_padding).loss == model(**batch, labels=labels).loss


def test_an_answer_outside_the_text_is_ignored():
    model, batch = our_model("ForQuestionAnswering"), padded_batch((6, 3, 3))
    first = model(batch["input_ids"][:1], start_positions=torch.tensor([2]), end_positions=torch.tensor([2])).loss
    positions = torch.tensor([2, 4, 99])
    assert_close(model(**batch, start_positions=positions, end_positions=positions).loss, first)


def test_the_vocabularys_loss_in_fp64_is_plain_cross_entropy():
    head = our_model("ForMaskedLM").double().lm_head
    rows, targets = 30 * torch.randn(5, 32).double(), torch.tensor([0, 255, 256, 599, 599])
    fused = losses.target_loss(head, rows, targets, None)
    plain = torch.nn.functional.cross_entropy(head(rows), targets)
    assert_close(fused, plain)
    assert_close(gradients(head, 3 * fused), gradients(head, 3 * plain))
