"""`shrink --student`: a pretrained model with a tokenizer of its own learns the teacher's logits."""

import json

import pytest
import transformers
from support import task_files
from support.models import SMALL
from transformers import pipeline

from trainer_scripts import Predictor, shrink


@pytest.fixture
def student(tmp_path):
    def save(rows):
        words = sorted({word for row in rows for word in row["text"].lower().replace(".", " ").split()})
        pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "a", "b", *words])
        transformers.BertTokenizer({x: n for n, x in enumerate(pieces)}).save_pretrained(tmp_path / "student")
        config = transformers.BertConfig(**SMALL | {"initializer_range": 0.05, "type_vocab_size": 2})
        transformers.BertModel(config).save_pretrained(tmp_path / "student")
        return tmp_path / "student"

    return save


@pytest.mark.parametrize("kind", ["classify", "multi_label", "regress"])
def test_it_learns_the_teachers_answers_and_runs_in_stock_transformers(tuned, student, tmp_path, kind):
    rows_of = getattr(task_files, f"{kind}_rows")
    rows = rows_of(300) + rows_of(375, new=True)  # The agreement is that on a twentieth of the different texts.
    texts, teacher = [{key: row[key] for key in row if key.startswith("text")} for row in rows], tuned(kind)[0]
    steps = 500 if kind == "multi_label" else 250  # A random student learns the last of three labels late.
    settings = {"student": student(rows), "out": tmp_path / "out", "steps": steps, "learning_rate": 3e-3}
    result = shrink(teacher, texts, **settings)
    assert result.agreement > 0.85 and shrink(teacher, texts, **settings) == result
    wanted, found = (Predictor(model).predict(texts[:50]) for model in (teacher, result.out))
    best = pipeline("text-classification", result.out)(texts[0] if len(texts[0]) > 1 else texts[0]["text"])
    best = best[0] if isinstance(best, list) else best
    if kind == "regress":  # In the teacher's own units.
        numbers = [x.label for x in wanted]
        errors = [abs(x.label - number) for x, number in zip(found, numbers, strict=True)]
        assert sum(errors) / 50 < 0.15 * (max(numbers) - min(numbers))
        assert best["score"] == pytest.approx(found[0].label, rel=1e-4)
    elif kind == "classify":
        assert (best["label"], best["score"]) == (found[0].label, pytest.approx(found[0].probability, abs=1e-5))
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "bert"


def test_what_it_cannot_learn_is_refused(cli, tuned, base, tmp_path):
    for model, flags, phrase in [
        (tuned("tag")[0], [], "for the tasks classify and regress"),
        (base, [], "for the tasks classify and regress"),
        (tuned("classify")[0], ["--layers", 1], "taken whole"),
    ]:
        cli("shrink", model, tuned("classify")[1], "--student", base, "--out", tmp_path / "out", *flags).refused(phrase)
