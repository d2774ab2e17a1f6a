"""The benchmarks' own reasoning. Nothing here asserts on time."""

import numpy as np
import pytest
from support.text import prose

from benchmarks.speed import race, report
from benchmarks.speed.options import conditions, parse
from benchmarks.speed.results import Results
from benchmarks.speed.works import Work
from benchmarks.study.arms import ARMS, QUESTIONS, Arm
from benchmarks.study.examples import Examples
from benchmarks.study.report import verdict
from benchmarks.study.runs import Runs
from tokenization.prepared import load_prepared

BATCH = {"input_ids": np.array([[0, 5, 2], [0, 2, 1]]), "attention_mask": np.array([[1, 1, 1], [1, 1, 0]])}


class Scripted:
    def __init__(self, seconds, output=1.0):
        self.answers = {"seconds": seconds, "output": np.full(3, output), "peak_bytes": 10**9}

    def ask(self, method, *_):
        return self.answers[method]


def run_race(monkeypatch, workers):
    monkeypatch.setattr(race, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(race, "operations_a_second", lambda *_: 1e10)
    return race.race(Work("work", [BATCH], [[BATCH]] * 2), "fp32", "cpu", workers, workers["ours, frozen"])


def test_the_table_counts_real_tokens_and_shows_a_peer_that_wins(monkeypatch):
    result = run_race(monkeypatch, {"ours, frozen": Scripted(0.5), "slow": Scripted(1.0), "fast": Scripted(0.25)})
    ours, slow, fast = report.table([result]).splitlines()[2:]
    assert "| 10 (10 to 10) | 17% of 10 |" in ours  # 5 tokens of 0.17 billion operations each, in half a second.
    assert slow.endswith("| 2.00x (2.00 to 2.00) |") and fast.endswith("| **0.50x (0.50 to 0.50)** |")


@pytest.mark.parametrize("output", [1.01, np.nan])
def test_a_peer_with_other_outputs_stops_the_race(monkeypatch, output):
    with pytest.raises(SystemExit, match="wrong is off by"):
        run_race(monkeypatch, {"ours, frozen": Scripted(1), "wrong": Scripted(1, output)})


def test_a_race_under_other_conditions_is_labelled_and_replaces_nothing(monkeypatch, tmp_path):
    result = run_race(monkeypatch, {"ours, frozen": Scripted(0.5), "stock": Scripted(1.0)})
    Results(tmp_path, []).add_race("long", result)
    Results(tmp_path, conditions(parse(["--only", "long", "--no-onednn"]))).add_race("long", result)
    Results(tmp_path, []).add_memory("a step", "fp32", {"ours": 10**9, "stock": 4 * 10**9})
    text = Results(tmp_path, []).publish()
    assert "| work, fp32 |" in text and "| work, oneDNN off, fp32 |" in text and "a share of 25%" in text
    assert (tmp_path / "speed.md").read_text() == text and (tmp_path / "speed.png").exists()


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [("--only mrpc", "--mrpc"), ("--no-onednn --precision int8", "from: fp32"), ("--only small", "--no-compiled")],
)
def test_a_race_that_cannot_run_is_refused_at_once(monkeypatch, capsys, flags, remedy):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit):
        parse(flags.split())
    assert remedy in capsys.readouterr().err.splitlines()[-1]


def test_each_arm_changes_one_decision():
    for question in QUESTIONS:
        first, *others = map(vars, question.arms.values())
        assert all(sum(first[name] != other[name] for name in first) == 1 for other in others)
    assert len({arm.name for arm in ARMS}) == len(ARMS)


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
    runs = Runs("tiny", *[load_prepared(prepared)] * 2)
    first, again, pairs = (runs.run(arm, 0, 1500)["curve"] for arm in (Arm(), Arm(), Arm(inputs="pairs")))
    assert first == again != pairs and first[-1][0] == pairs[-1][0] == 1500


def test_a_difference_within_the_seeds_range_is_called_so():
    assert verdict([5.0, 5.2], [4.9, 5.0]) == "+0.150, within the spread"
    assert verdict([5.0, 5.02], [4.9, 4.92]) == "+0.100, worse"
    assert verdict([4.0], [5.0]) == "-1.000, one seed"
