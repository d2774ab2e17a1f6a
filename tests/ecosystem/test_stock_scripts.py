import json
import pickle

import pytest
import torch
import transformers
from support.models import HEADS, SMALL, auto_class, labels_for, padded_batch, twins
from support.text import prose
from torch.testing import assert_close
from transformers import AutoTokenizer, Trainer, TrainingArguments, pipeline

from modeling_roberta_repro import use_for_roberta

TEXTS = ["The old miller wrote about the frozen river.", "Her cousin sang."]


def is_ours(model):
    return type(model).__module__.startswith("modeling_roberta_repro")


@pytest.fixture
def stock_folder(tokenizer, tmp_path):
    def save(head, **fields):
        model, stock = twins(head, **fields)
        for each, name in ((stock, "stock"), (model, "ours")):
            each.save_pretrained(tmp_path / name)
            tokenizer.save_pretrained(tmp_path / name)
        return tmp_path / "stock"

    return save


@pytest.mark.parametrize("head", HEADS)
def test_use_for_roberta_loads_our_code_and_saves_plain_roberta(stock_folder, tokenizer, tmp_path, head):
    folder = stock_folder(head)
    with use_for_roberta():
        model = auto_class(head).from_pretrained(folder)
        assert type(AutoTokenizer.from_pretrained(folder)) is type(tokenizer)
    assert is_ours(model) and is_ours(pickle.loads(pickle.dumps(model)))
    model.save_pretrained(tmp_path / "again")
    assert json.loads((tmp_path / "again/config.json").read_text()) == json.loads((folder / "config.json").read_text())
    assert not list((tmp_path / "again").glob("*.py"))
    again = auto_class(head).from_pretrained(tmp_path / "again")
    assert not is_ours(again)
    assert_close(again.state_dict(), model.state_dict())


def test_use_for_roberta_nests_undoes_and_keeps_logits(stock_folder):
    folder, load = stock_folder("ForMaskedLM"), transformers.AutoModelForMaskedLM.from_pretrained
    override = use_for_roberta()
    try:
        with use_for_roberta():
            pass
        model = load(folder)
    finally:
        override.undo()
    assert is_ours(model) and not is_ours(load(folder))
    batch = padded_batch()
    assert model.train()(**batch, **labels_for("ForMaskedLM", batch)).logits.shape == (4, 9, 600)


def assert_same_answers(mine, reference):
    if isinstance(reference, dict):
        assert mine.keys() == reference.keys()
        mine, reference = list(mine.values()), list(reference.values())
    if isinstance(reference, list):
        for pair in zip(mine, reference, strict=True):
            assert_same_answers(*pair)
    else:
        assert mine == (reference if isinstance(reference, str) else pytest.approx(reference, abs=1e-4))


@pytest.mark.parametrize(
    ("task", "head", "options"),
    [
        ("fill-mask", "ForMaskedLM", {}),
        ("text-classification", "ForSequenceClassification", {"top_k": None}),
        ("token-classification", "ForTokenClassification", {"aggregation_strategy": "simple"}),
        ("zero-shot-classification", "ForSequenceClassification", {"candidate_labels": ["water", "music"]}),
        ("feature-extraction", "Model", {}),
    ],
)
def test_pipelines_give_stocks_answers(stock_folder, task, head, options):
    names = ["contradiction", "neutral", "entailment"]
    folder = stock_folder(
        head, vocab_size=360, id2label=dict(enumerate(names)), label2id={n: i for i, n in enumerate(names)}
    )
    texts = [f"{text} <mask>" for text in TEXTS]
    # Stock's feature-extraction pipeline would return vectors for padding too.
    options = {**options, "batch_size": 1 if task == "feature-extraction" else 2}
    reference = pipeline(task, str(folder), device="cpu")(texts, **options)
    with use_for_roberta():
        pipelines = [pipeline(task, str(each), device="cpu") for each in (folder, folder.with_name("ours"))]
    for each in pipelines:
        assert is_ours(each.model)
        assert_same_answers(each(texts, **options), reference)


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        loss = torch.nn.functional.cross_entropy(output.logits, inputs["labels"], weight=torch.tensor([1.0, 3.0]))
        return (loss, output) if return_outputs else loss


@pytest.mark.parametrize(
    ("trainer_class", "extra"),
    [(Trainer, {}), (Trainer, {"label_smoothing_factor": 0.1}), (WeightedTrainer, {})],
)
def test_fine_tuning_follows_stocks_curve(tokenizer, tmp_path, trainer_class, extra):
    rows = [{**tokenizer(text[: 20 + n]), "labels": int("e" in text[:3])} for n, text in enumerate(prose(0, 40))]
    curves = []
    for model in twins("ForSequenceClassification"):
        trainer = trainer_class(
            model,
            TrainingArguments(
                tmp_path / type(model).__name__,
                learning_rate=1e-3,
                logging_steps=1,
                eval_strategy="epoch",
                save_strategy="epoch",
                load_best_model_at_end=True,
                use_cpu=True,
                **extra,
            ),
            train_dataset=rows[:32],
            eval_dataset=rows[32:],
            processing_class=tokenizer,
            compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
        )
        trainer.train()
        trainer.evaluate()
        names = ("loss", "eval_loss", "eval_accuracy")
        curves.append([entry[name] for entry in trainer.state.log_history for name in names if name in entry])
    assert len(curves[0]) == 20 and curves[0] == pytest.approx(curves[1], abs=1e-4)


@pytest.mark.parametrize("family", ["XLMRoberta", "Camembert"])
def test_use_for_roberta_takes_the_relatives_too(family, tmp_path):
    stock = getattr(transformers, f"{family}ForMaskedLM")(getattr(transformers, f"{family}Config")(**SMALL)).eval()
    stock.save_pretrained(tmp_path / "stock")
    with use_for_roberta():
        model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "stock")
    assert is_ours(pickle.loads(pickle.dumps(model)))
    assert_close(*(x(**padded_batch((6, 6)) | {"input_ids": torch.full((2, 6), 9)}).logits for x in (model, stock)))
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    assert not is_ours(transformers.AutoModel.from_pretrained(tmp_path / "again"))
