"""The benchmarks' own reasoning. Nothing here asserts on time."""

import numpy as np
import pytest
from support.stand_in_gpu import stand_in_gpu

from benchmarks.check_gpu import commands, timings
from benchmarks.check_gpu.__main__ import main as check_gpu
from benchmarks.speed import report, rounds
from benchmarks.speed.options import conditions, parse
from benchmarks.speed.results import Results
from benchmarks.speed.works import Work
from modeling_roberta_repro.layers import SelfAttention

pytestmark = pytest.mark.usefixtures("one_fold")

BATCH = {"input_ids": np.array([[0, 5, 2], [0, 2, 1]]), "attention_mask": np.array([[1, 1, 1], [1, 1, 0]])}


class Scripted:
    def __init__(self, seconds, output=1.0):
        self.answers = {"seconds": seconds, "output": np.full(3, output), "peak_bytes": 10**9}

    def ask(self, method, *_):
        return self.answers[method]


def run_comparison(monkeypatch, workers):
    monkeypatch.setattr(rounds, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(rounds, "operations_a_second", lambda *_: 1e10)
    return rounds.compare(Work("work", [BATCH], [[BATCH]] * 2), "fp32", "cpu", workers, workers["ours, frozen"])


def test_the_table_counts_real_tokens_and_shows_a_peer_that_wins(monkeypatch):
    result = run_comparison(monkeypatch, {"ours, frozen": Scripted(0.5), "slow": Scripted(1.0), "fast": Scripted(0.25)})
    ours, slow, fast = report.table([result]).splitlines()[2:]
    assert "| 10 (10 to 10) | 17% of 10 |" in ours  # 5 tokens of 0.17 billion operations each, in half a second.
    assert slow.endswith("| 2.00x (2.00 to 2.00) |") and fast.endswith("| **0.50x (0.50 to 0.50)** |")


@pytest.mark.parametrize("output", [1.01, np.nan])
def test_a_peer_with_other_outputs_stops_the_comparison(monkeypatch, output):
    with pytest.raises(SystemExit, match="wrong is off by"):
        run_comparison(monkeypatch, {"ours, frozen": Scripted(1), "wrong": Scripted(1, output)})


def test_a_comparison_under_other_conditions_is_labelled_and_replaces_nothing(monkeypatch, tmp_path):
    result = run_comparison(monkeypatch, {"ours, frozen": Scripted(0.5), "stock": Scripted(1.0)})
    Results(tmp_path, []).add_comparison("long", result)
    Results(tmp_path, conditions(parse(["--only", "long", "--avx2"]))).add_comparison("long", result)
    Results(tmp_path, []).add_line("memory", "fp32", "a finding")
    text = Results(tmp_path, []).publish()
    assert "| work, fp32 |" in text and "| work, AVX2, fp32 |" in text and "- fp32: a finding" in text
    assert "inference, AVX2: our lead over the best peer is 2.00x" in text
    assert (tmp_path / "speed.md").read_text() == text and (tmp_path / "speed.png").exists()


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [("--only mrpc", "--mrpc"), ("--avx2 --precision bf16", "from: fp32"), ("--only small", "--no-compiled")],
)
def test_a_comparison_that_cannot_run_is_refused_at_once(monkeypatch, capsys, flags, remedy):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit):
        parse(flags.split())
    assert remedy in capsys.readouterr().err.splitlines()[-1]


def test_the_gpu_check_runs_on_a_stand_in_and_notices_wrong_numbers(capsys, monkeypatch):
    monkeypatch.setattr(timings, "BATCHES", 1)
    flags = ["--device", "cpu", "--size", "tiny", "--rows", "1", "--no-compiled", "--no-commands"]
    with stand_in_gpu() as calls:
        check_gpu(flags)
    assert calls and capsys.readouterr().out.count("the best stock") == 2

    monkeypatch.setattr(SelfAttention, "extra_scaling", lambda _: 1.01)
    with pytest.raises(SystemExit, match="numbers are off"):
        check_gpu(flags)


def test_each_training_command_learns_in_the_gpu_checks_short_runs():
    found = dict(commands.trials("cpu"))
    assert len(found) == 5 and all(found.values()), found
