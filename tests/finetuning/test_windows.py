import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.task_files import json_lines, write_rows
from support.text import sentence
from transformers import AutoModelForSequenceClassification

from modeling_roberta_repro import RobertaReproConfig
from tokenization.errors import InputError
from trainer_scripts import Embedder, Predictor, finetune
from trainer_scripts.checkpoints.description import Reading
from trainer_scripts.checkpoints.sentence_modules import TextSettings
from trainer_scripts.finetuning.loss import TaskLoss, collate
from trainer_scripts.tasks.shared.encoding import TextEncoder
from trainer_scripts.tasks.shared.examples import Example

pytestmark = pytest.mark.usefixtures("one_fold")

NEEDLES = {"paid": "PAID IN FULL.", "owing": "Due: 1,250,000."}


def documents(count, sentences, seed=0):
    """One sentence in each, anywhere, decides its label."""
    chance, rows = random.Random(seed), []
    for number in range(count):
        (label, needle), parts = [*NEEDLES.items()][number % 2], [sentence(chance) for _ in range(sentences)]
        parts[chance.randrange(sentences)] = needle
        rows.append({"text": " ".join(parts), "label": label})
    return rows


@pytest.fixture(scope="module")
def windowed(base, tmp_path_factory):
    settings = {"epochs": 6, "batch_size": 4, "learning_rate": 1e-3, "out": tmp_path_factory.mktemp("windowed")}
    return finetune(
        base, task="classify", train=documents(200, 8), eval=documents(20, 8, seed=2), windows=True, **settings
    ).out


@functools.cache
def task_of(model):
    return Predictor(model).task


def test_one_sentence_anywhere_in_3000_tokens_decides(windowed):
    predictor, rows = Predictor.from_pretrained(windowed), documents(40, 170, seed=1)
    assert min(len(predictor.encoder.encode(row["text"]).ids) for row in rows) >= 3000
    whole = predictor.evaluate(rows)  # The model remembers its windows.
    assert whole.scores["accuracy"] >= 0.9 and whole.truncated == 0
    predictor.task = predictor.task.with_config(windows=False)
    assert predictor.evaluate(rows).scores["accuracy"] <= 0.65


@given(st.integers(0, 1000), st.integers(2, 200), st.floats(0.05, 50))
def test_a_temperature_changes_no_label_of_a_text_in_windows(windowed, seed, count, temperature):
    task, outputs = task_of(windowed), list(4 * np.random.default_rng(seed).normal(size=(count, 2)))
    cooled = task.at_temperature(temperature).logits([logits / temperature for logits in outputs])
    np.testing.assert_allclose(cooled * temperature, task.logits(outputs))


def test_the_gradient_does_not_depend_on_how_many_windows_run_at_once(windowed):
    task, gradients = Predictor(windowed).task, []
    examples = [Example("", [row["text"]], number % 2) for number, row in enumerate(documents(3, 6))]
    batch = collate([row for x in examples for row in task.training_rows(x, task.encode(x.inputs))], False)
    for at_once in (2, 1000):
        model = AutoModelForSequenceClassification.from_pretrained(windowed)
        TaskLoss(model, task, at_once)(**batch).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


@given(st.lists(st.integers(1, 80), min_size=1, max_size=2))
def test_windows_fit_and_hold_every_token_of_the_longer_text(tokenizer, lengths):
    encoder = TextEncoder(tokenizer, RobertaReproConfig(), Reading(text=TextSettings(max_length=32)))
    texts = ["".join(chr(0x21 + n) for n in range(length)) for length in lengths]
    sequences, is_cut = encoder.encode_windows(*texts)
    parts = [encoder.encode(text).ids for text in texts]
    assert max(map(len, sequences)) <= 32 and set(max(parts, key=len)) <= {x for ids in sequences for x in ids}
    assert is_cut == (len(parts) == 2 and min(map(len, parts)) > 14 and sum(map(len, parts)) > 28)


@pytest.mark.parametrize("kind", ["classify", "multi_label", "regress"])
def test_a_short_text_keeps_its_result_and_a_long_one_names_the_flag(cli, tuned, tmp_path, kind):
    file = write_rows(tmp_path / "rows.csv", [{"text": "The old miller sang."}, {"text": documents(1, 9)[0]["text"]}])
    cut, whole = cli("predict", tuned(kind)[0], file), cli("predict", tuned(kind)[0], file, "--windows")
    assert "--windows" in cut.err and "truncated" not in whole.err
    (short, long), (same, other) = json_lines(cut), json_lines(whole)
    assert all(same[key] == pytest.approx(short[key]) for key in short) and long != other


def test_a_long_texts_vector_depends_on_its_end(base):
    start = documents(1, 9)[0]["text"]
    texts, embedder = ["The old miller", f"{start} A young sailor", f"{start} That clever baker"], Embedder(base)
    cut, whole = embedder.embed(texts), embedder.embed(texts, windows=True)
    assert np.array_equal(cut[0], whole[0]) and np.array_equal(*cut[1:]) and not np.allclose(*whole[1:])


@pytest.mark.parametrize("extra", [{}, {"lora": True}, {"precision": "bf16"}])
def test_numbers_are_learned_on_windows_and_scored_as_evaluate_does(base, tmp_path, extra):
    rows = [{"text": row["text"], "price": 100 * (n % 2)} for n, row in enumerate(documents(130, 3))]
    settings = {"epochs": 3, "batch_size": 4, "learning_rate": 3e-3 if "lora" in extra else 1e-3, **extra}
    result = finetune(base, task="regress", train=rows[30:], eval=rows[:30], out=tmp_path, windows=True, **settings)
    scores = Predictor.from_pretrained(tmp_path).evaluate(rows[:30]).scores
    assert scores == pytest.approx(result.evaluation.scores, abs=1e-3) and scores["rmse"] < scores["baseline_rmse"] / 2


def test_multiple_choice_has_none(tuned):
    with pytest.raises(InputError, match="`windows` has no meaning"):
        Predictor.from_pretrained(tuned("choice")[0], windows=True)
