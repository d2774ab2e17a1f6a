"""What `pretrain` does about a corpus that it could learn by heart."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.text import QUICK, prose
from transformers import AutoTokenizer

from tokenization.bpe import ENOUGH_USES
from trainer_scripts.pretraining.bpe_dropout import BpeDropout
from trainer_scripts.pretraining.data import HeldOut
from trainer_scripts.pretraining.recipes import regularisation
from trainer_scripts.pretraining.report import Pretrained
from trainer_scripts.pretraining.trainer import Pretraining


def stored_plan(folder):
    return json.loads((folder / "_work/run.json").read_text())["plan"]


@pytest.mark.parametrize("command", [["tokenizer"], ["pretrain", "--size", "tiny", "--steps", 1]])
@pytest.mark.parametrize("size", [[], ["--vocab-size", 2000]])
def test_a_rare_word_is_a_token_only_if_the_size_is_given(cli, tmp_path, command, size):
    (text := tmp_path / "text").mkdir()
    for number in range(40):
        rare = [" A zebu."] if number < ENOUGH_USES - 1 else []
        (text / f"{number}.txt").write_text("\n".join(prose(number, 6) + rare), encoding="utf-8")
    assert cli(command[0], text, "--out", tmp_path / "out", *command[1:], *size).code == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert len(tokenizer.tokenize(" harbour")) == 1 and (len(tokenizer.tokenize(" zebu")) == 1) == bool(size)


@given(st.floats(0.01, 100), st.floats(0, 100), st.integers(1, 10**7), st.integers(0, 10**7))
def test_more_passes_or_less_text_never_get_less_regularisation(passes, more_passes, tokens, more_tokens):
    light, heavy = regularisation(passes, tokens + more_tokens), regularisation(passes + more_passes, tokens)
    assert all(x <= y for x, y in zip(light, heavy, strict=True))


@given(st.integers(0, 1000), st.sampled_from([0, 3, 1000]))
def test_split_tokens_spell_the_same_text_and_fit_their_block(tokenizer, seed, room):
    ids = np.array(tokenizer(" ".join(prose(seed, 2)))["input_ids"])
    split = BpeDropout(tokenizer, 1.0, len(ids) + room)(ids, np.random.default_rng(seed))
    merged = sum(len(token) > 1 for token in tokenizer.convert_ids_to_tokens(ids[1:-1].tolist()))
    assert tokenizer.decode(split) == tokenizer.decode(ids) and len(split) == len(ids) + min(room, merged)


@pytest.mark.parametrize(
    ("passes", "flags", "expected"),
    [
        (1, [], (0.0, 0.0, 0.01)),
        (10, ["--weight_decay", 0.3], (0.1, 0.0, 0.3)),
        (30, [], (0.2, 0.1, 0.1)),
        (30, ["--recipe", "paper"], (0.1, 0.0, 0.01)),
    ],
)
def test_a_run_trains_with_the_dropout_and_decay_of_its_passes(cli, tmp_path, monkeypatch, passes, flags, expected):
    (text := tmp_path / "text.txt").write_text("\n".join(prose(0, 12)), encoding="utf-8")
    used, evaluate = Counter(), Pretraining.evaluate

    def recording(self, trainer):
        others = getattr(self.blocks.split_tokens, "share", 0.0), trainer.args.weight_decay
        used.update((x.p, *others) for x in self.model.modules() if isinstance(x, torch.nn.Dropout))
        return evaluate(self, trainer)

    monkeypatch.setattr(Pretraining, "evaluate", recording)
    said = cli("pretrain", text, "--out", tmp_path / "out", *QUICK, "--num_train_epochs", passes, *flags).err
    assert [float(line.split()[1]) for line in said.splitlines() if line.startswith("bpe_dropout")] == [expected[1]]
    plan = stored_plan(tmp_path / "out")
    assert list(used) == [expected] == [(plan["dropout"], plan["bpe_dropout"], plan["arguments"]["weight_decay"])]
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_dropout_prob"] == 0.1


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize(("losses", "kept"), [([3.0, 2.0, 2.5, 2.2], 4), ([3.0, 2.0, 2.5, 2.09], 8)])
def test_the_saved_model_is_never_clearly_worse_than_an_earlier_one(
    cli, prepared, tmp_path, monkeypatch, losses, kept, stops
):
    scripted, on_evaluate = iter(losses), Pretraining.evaluate
    monkeypatch.setattr(HeldOut, "masked_loss", lambda *_: next(scripted))

    def stopping(self, trainer):
        if stops and trainer.state.global_step == 6:
            trainer.safeguards.stopping = trainer.control.should_training_stop = True
        return on_evaluate(self, trainer)

    monkeypatch.setattr(Pretraining, "evaluate", stopping)
    flags = ["--size", "tiny", "--steps", 8, "--eval_steps", 2, "--save-every", 2, "--save_total_limit", 9, "--json"]
    if stops:
        assert cli("pretrain", prepared, "--out", tmp_path, *flags).code != 0
    outcome = cli("pretrain", prepared, "--out", tmp_path, *flags)
    result = json.loads(outcome.out)
    assert (result.get("kept_step") or result["steps"], result["masked_loss"]) == (kept, losses[kept // 2 - 1])
    assert ("rose after step 4" in outcome.err) == (kept == 4)
    saved, wanted = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / f"checkpoint-{kept}"))
    assert saved and all(torch.equal(weight, wanted[name]) for name, weight in saved.items())


@pytest.mark.parametrize("kept_step", [None, 50])
def test_a_run_that_got_worse_is_not_told_to_take_longer(kept_step):
    scores = {"masked_loss": 6.5, "unigram_loss": 6.6, "steps": 900, "tokens_per_second": 1}
    doubts = " ".join(Pretrained(**scores, kept_step=kept_step, loss_curve="", out="").doubts())
    assert "little or nothing" in doubts and ("`minutes`" in doubts) == (kept_step is None)


def test_a_run_that_only_harms_its_model_says_that_it_kept_the_first_weights(cli, base, corpus, tmp_path, monkeypatch):
    scripted = iter([2.0, 2.5, 3.0])
    monkeypatch.setattr(HeldOut, "masked_loss", lambda *_: next(scripted))
    outcome = cli("pretrain", corpus, "--from", base, "--out", tmp_path, "--steps", 4, "--eval_steps", 2, "--json")
    assert json.loads(outcome.out)["kept_step"] == 0 and "rose after step 0" in outcome.err
    saved, wanted = (load_file(folder / "model.safetensors") for folder in (tmp_path, base))
    assert saved and all(torch.equal(weight, wanted[name]) for name, weight in saved.items())
