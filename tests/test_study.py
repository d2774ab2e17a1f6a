"""The study and the runs of equal time. Nothing here asserts on time."""

import numpy as np
import pytest
import torch
from support.text import prose
from transformers import RobertaConfig, RobertaForMaskedLM

from benchmarks.study import contenders, equal_time
from benchmarks.study.__main__ import main
from benchmarks.study.arms import QUESTIONS, Arm, arms_of
from benchmarks.study.examples import Examples
from benchmarks.study.report import verdict
from benchmarks.study.runs import Runs
from benchmarks.study.starts import first_weights
from tokenization.errors import InputError
from trainer_scripts.checkpoints.loading import load_model
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining.data import HeldOut
from trainer_scripts.runs.processes import Processes


@pytest.mark.parametrize("questions", QUESTIONS.values(), ids=list(QUESTIONS))
def test_each_arm_changes_one_decision(questions):
    for question in questions:
        first, *others = map(vars, question.arms.values())
        assert all(sum(first[name] != other[name] for name in first) == 1 for other in others)
    assert len({arm.name for arm in arms_of(questions)}) == len(arms_of(questions))


@pytest.mark.parametrize(("masks", "distinct"), [(1, 1), (10, 10), (None, 40)])
def test_a_block_gets_as_many_masks_as_the_arm_says(tokenizer, masks, distinct):
    examples = Examples([tokenizer.encode(" ".join(prose(0, 2)))], tokenizer, Arm(masks=masks), seed=0)
    assert len({examples[epoch]["labels"].tobytes() for epoch in range(40)}) == distinct


def test_a_pair_is_labelled_next_exactly_when_its_parts_belong_together(tokenizer):
    examples = Examples([[0, *[token] * 20, 2] for token in range(10, 14)], tokenizer, Arm(inputs="pairs"), seed=0)
    rows = [examples[item] for item in range(200)]
    for row in rows:
        ids = np.where(row["labels"] < 0, row["input_ids"], row["labels"])
        assert (ids[1] == ids[-2]) == row["is_next"] and list(ids).count(2) == 3
    assert 80 < sum(row["is_next"] for row in rows) < 120


def test_arms_train_on_equal_tokens_and_a_seed_repeats(prepared):
    runs = Runs("tiny", dict.fromkeys(["full", "doc"], load_prepared(prepared)))
    arms = [Arm(), Arm(), Arm(inputs="pairs"), Arm(holds_rate=True)]
    tokens, _, (first, again, *others) = zip(*(runs.run(arm, 0, 4000)[-1] for arm in arms), strict=True)
    assert set(tokens) == {4000} and first == again and first not in others


def test_a_difference_within_the_seeds_range_is_called_so():
    assert verdict([5.0, 5.2], [4.9, 5.0]) == "+0.150, within the spread"
    assert verdict([5.0, 5.02], [4.9, 4.92]) == "+0.100, worse"
    assert verdict([4.0], [5.0]) == "-1.000, one seed"


@pytest.mark.parametrize(("start", "parts"), [("no-counts", {"word_embeddings"}), ("no-neighbours", {"query", "key"})])
def test_a_start_undoes_only_its_own_part(prepared, start, parts):
    whole, undone = (first_weights("tiny", load_prepared(prepared), arm, 0) for arm in (Arm(), Arm(start=start)))
    changed = [name for name, x in whole.named_parameters() if not torch.equal(x, undone.get_parameter(name))]
    assert {name.split(".")[-2] for name in changed} == parts


def test_a_study_resumes_without_training_and_refuses_other_settings(tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("\n\n".join(prose(0, 100)))
    out = tmp_path / "study"
    flags = [str(tmp_path / "text.txt"), "--out", str(out), "--questions", "long-run", "--seeds", "1", "--tokens"]
    main([*flags, "100"])
    printed = capsys.readouterr().out
    assert "one seed" in printed and (out / "long-run.png").exists()
    assert [load_model(str(folder)).config.hidden_size for folder in (out / "models").iterdir()] == [128, 128]
    monkeypatch.setattr(Runs, "run", None)
    main([*flags, "100"])
    assert capsys.readouterr().out == printed
    with pytest.raises(InputError, match="holds a study with --tokens"):
        main([*flags, "200"])


def test_the_races_table_gives_means_and_ranges_over_the_seeds():
    run = {"seconds": 3600.2, "tokens": 2e6, "masked_loss": 3.0}
    scores = {"a": dict(zip(equal_time.SETS, ([0.1, 0.3], [0.5, 0.5], [0.6, 1.0]), strict=True))}
    *_, tuned, trial = equal_time.table({"a": run, "b": run}, scores, {"a": 0.7}).splitlines()
    assert tuned.startswith("| a | 3,600 | 2.0 | 3.000 | 0.200 (0.100 to 0.300) |")
    assert tuned.endswith("| 0.500 (0.400 to 0.600) | 0.700 |") and trial.count("|") == tuned.count("|")


@pytest.mark.parametrize("batch_size", [1, 3, 1000])
def test_stock_and_ours_get_one_score_for_the_same_weights(prepared, batch_size):
    data = load_prepared(prepared)
    ours, held_out = first_weights("tiny", data, Arm(), seed=0), HeldOut(data)
    stock = RobertaForMaskedLM(RobertaConfig(**{**ours.config.to_dict(), "model_type": "roberta"}))
    stock.load_state_dict(ours.state_dict())
    expected = held_out.masked_loss(ours, 32, Processes())
    assert held_out.masked_loss(stock, batch_size, Processes()) == pytest.approx(expected, abs=1e-4)


def test_stock_stops_by_the_clock_and_is_saved_for_fine_tuning(prepared, tmp_path):
    outcome = contenders.stock(prepared, tmp_path, minutes=1e-9, batch_size=2, rate=1e-3)
    assert 0 < outcome["tokens"] <= 2 * 2 * load_prepared(prepared).report["max_length"]
    assert load_model(str(tmp_path), "ForMaskedLM").config.hidden_dropout_prob == 0.1
