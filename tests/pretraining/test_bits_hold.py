"""A run that starts from a model is compared with that model as it was given, on text that neither has trained on."""

import random
import shutil
import string

import pytest
from support.text import QUICK, prose

from tokenization.tokenizer_files import load_tokenizer
from trainer_scripts import MaskedLM
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining import seen_text
from trainer_scripts.pretraining.run import PretrainingRun


def lines(first, last):
    """Lines that share no phrase. Each opens with its number."""

    def line(number):
        chance = random.Random(number)
        return f"#{number}# " + " ".join("".join(chance.choices(string.ascii_lowercase, k=4)) for _ in range(10)) + "."

    return "".join(f"{line(number)}\n" for number in range(first, last))


def numbers_in(data, split):
    text = "".join(data.tokenizer.batch_decode(list(data.blocks[split]["input_ids"]), skip_special_tokens=True))
    return set(map(int, text.split("#")[1::2]))


@pytest.fixture
def pretrain(cli, tmp_path, monkeypatch):
    """Runs a step on a text. Returns the outcome, and the numbers of the lines that it trained and scored on."""
    runs, save = [], PretrainingRun.save
    monkeypatch.setattr(PretrainingRun, "save", lambda run, *given: runs.append(run) or save(run, *given))

    def run(out, text, start=None, *flags):
        (file := tmp_path / f"{out}.txt").write_text(text)
        origin = ["--from", tmp_path / start] if start else QUICK[:4]
        outcome = cli("pretrain", file, *origin, "--max-length", 60, *flags, "--steps", 1, "--out", tmp_path / out)
        assert outcome.code == 0, outcome.err
        data = runs[-1].training.data
        return outcome, numbers_in(data, "train"), numbers_in(data, "validation")

    return run


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (lines(400, 600) + lines(0, 202), []),  # Its end now reaches back into what was trained on.
        (lines(200, 400) + lines(0, 150), ["--fit-vocabulary"]),  # All of its end was.
        (lines(0, 60) + lines(300, 400), ["--document", "line"]),
    ],
    ids=["grown", "grown at the front", "by lines"],
)
def test_no_scored_text_was_trained_on_in_this_run_or_before(pretrain, text, flags):
    _, first_trained, _ = pretrain("first", lines(0, 200))
    outcome, trained, scored = pretrain("second", text, "first", *flags)
    assert scored and not scored & (first_trained | trained) and "flatter" not in outcome.err


def test_a_model_remembers_its_forebears_text_from_a_sample_of_it(pretrain, monkeypatch):
    monkeypatch.setattr(seen_text, "MOST_FINGERPRINTS", 3000)
    _, first_trained, _ = pretrain("first", lines(0, 200))
    pretrain("second", lines(200, 300), "first")
    _, _, scored = pretrain("third", lines(300, 350) + lines(0, 100), "second")
    assert scored and not scored & first_trained


def test_a_text_that_was_all_trained_on_is_named(pretrain):
    pretrain("first", lines(0, 200))
    assert "trained on all of this text" in pretrain("second", lines(0, 100), "first")[0].err


def test_damaged_fingerprints_are_named(cli, base, prepared, tmp_path):
    shutil.copytree(base, tmp_path / "model")
    (tmp_path / "model/training_text.npy").write_bytes(b"cut")
    flags = ["--from", tmp_path / "model", "--steps", 1, "--out", tmp_path / "out"]
    cli("pretrain", prepared, *flags).refused("training_text.npy is damaged")


def test_under_other_tokens_before_is_the_given_model_in_bits_and_a_loss_is_named(cli, base, corpus, tmp_path):
    outcome = cli("pretrain", corpus, "--from", base, "--fit-vocabulary", "--steps", 1, "--out", tmp_path, "--json")
    result, data = outcome.json, load_prepared(tmp_path / "_work/data")
    held_out = data.tokenizer.batch_decode([block[1:] for block in data.blocks["validation"]["input_ids"]])
    given = MaskedLM(base).evaluate([" ".join(held_out).replace("</s>", " ")]).bits_per_character
    assert "masked_loss_before" not in result and result["bits_per_character_before"] == pytest.approx(given, abs=1e-3)
    assert result["bits_per_character"] > given and "no better than it began: bits_per_character" in outcome.err


def test_a_vocabulary_is_not_fitted_to_the_held_out_text(cli, base, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join([*prose(1, 60), " ".join(["quux"] * 40)]), encoding="utf-8")
    flags = ["--from", base, "--fit-vocabulary", "--steps", 1, "--out", tmp_path / "out"]
    assert cli("pretrain", tmp_path / "a.txt", *flags).code == 0
    assert "Ġquux" not in load_tokenizer(str(tmp_path / "out")).get_vocab()
