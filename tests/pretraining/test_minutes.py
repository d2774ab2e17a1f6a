"""`--minutes`, on a clock that only the steps move."""

import itertools
import json
import os
import signal
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerState, get_linear_schedule_with_warmup

from trainer_scripts.pretraining import trainer as training
from trainer_scripts.pretraining.trainer import Timing
from trainer_scripts.runs import clock
from trainer_scripts.runs.processes import Processes
from trainer_scripts.runs.trainer import GuardedTrainer

FLAGS = ["--size", "tiny", "--batch-size", 2, "--minutes", 1, "--logging_steps", 1, "--json"]


@pytest.fixture
def machine(monkeypatch):
    """Timed at two seconds a step, which plans 30. Step n then takes `pace(n)`."""
    machine = SimpleNamespace(now=0.0, steps=0, pace=lambda _: 2.0, stop_at=None)
    original = GuardedTrainer.training_step

    def training_step(*arguments):
        machine.steps += 1
        machine.now += machine.pace(machine.steps)
        if machine.steps == machine.stop_at:
            os.kill(os.getpid(), signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(GuardedTrainer, "training_step", training_step)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(training, "time_step", lambda *_: Timing(2.0, 0))
    return machine


def shares_of_the_peak_rate(out, steps):
    history = json.loads((out / f"checkpoint-{steps}/trainer_state.json").read_text())["log_history"]
    rates = [entry["learning_rate"] for entry in history if "learning_rate" in entry]
    return [rate / max(rates) for rate in rates]


@pytest.mark.parametrize("pace", [lambda n: 1, lambda n: 3, lambda n: 3 if n < 10 else 1, lambda n: 0.7 + n / 25])
def test_the_run_and_its_schedule_end_with_the_time(cli, prepared, tmp_path, machine, pace):
    machine.pace = pace
    result = cli("pretrain", prepared, "--out", tmp_path, *FLAGS).json
    assert machine.now == pytest.approx(60, rel=0.05) and result["steps"] == machine.steps
    shares = shares_of_the_peak_rate(tmp_path, machine.steps)
    assert all(a >= b for a, b in itertools.pairwise(shares[shares.index(1) :])) and 0 < shares[-1] < 0.15


def test_a_resumed_run_gets_the_time_that_is_left(cli, prepared, tmp_path, machine):
    command = ["pretrain", prepared, "--out", tmp_path, *FLAGS]
    machine.stop_at, machine.pace = 20, lambda n: 2 if n <= 20 else 0.5
    assert cli(*command).code == 130
    machine.now += 1000
    result = cli(*command).json
    assert result["steps"] == machine.steps == 60 and shares_of_the_peak_rate(tmp_path, 60)[-1] < 0.05
    assert "already finished" in cli(*command).err
    (tmp_path / "config.json").unlink()
    assert cli(*command).json == result and machine.steps == 60


def test_a_run_that_was_stored_with_a_count_of_steps_goes_on_by_the_clock(cli, prepared, tmp_path, machine):
    command = ["pretrain", prepared, "--out", tmp_path, *FLAGS]
    machine.stop_at, machine.pace = 5, lambda _: 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer_scripts.pretraining.run.TimeLimit", lambda *_: None)
        assert cli(*command).code == 130
    assert 50 <= cli(*command).json["steps"] <= 65  # About a minute of them, where its count was 30.


def test_a_warm_up_in_steps_takes_that_many(cli, prepared, tmp_path, machine):
    machine.pace = lambda _: 4
    assert cli("pretrain", prepared, "--out", tmp_path, *FLAGS, "--warmup_steps", 4).code == 0
    assert shares_of_the_peak_rate(tmp_path, 15)[:5] == pytest.approx([0, 0.25, 0.5, 0.75, 1])


def test_updates_that_fp16_skips_do_not_move_the_schedule_back(machine):
    def rates(skipped):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        schedule, state, found = get_linear_schedule_with_warmup(optimizer, 3, 30), TrainerState(), []
        timer = clock.Clock(60, 30, 10**6, 0, None, Processes())
        timer.on_train_begin(None, state, None)
        while state.global_step < state.max_steps:
            machine.now += 0.1
            state.global_step += 1
            if state.global_step not in skipped:
                optimizer.step()
                schedule.step()
            timer.on_step_end(None, state, None, schedule)
            found += schedule.get_last_lr()
        return found[:-1]

    assert rates({1, 2, 3, 4, 200}) == pytest.approx(plain := rates(set())) and min(plain) > 0
