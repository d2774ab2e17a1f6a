import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from support.flags import changed
from support.task_files import classify_rows, write_rows
from support.text import QUICK
from torch.testing import assert_close

from trainer_scripts.files import folders
from trainer_scripts.pretraining import run as pretraining
from trainer_scripts.runs.trainer import GuardedTrainer

# The paper's recipe has dropout, so these runs also depend on torch's random state.
FLAGS = ["--size", "tiny", "--recipe", "paper", "--steps", "12", "--batch-size", "6", "--save-every", "3"]
FLAGS += ["--per_device_train_batch_size", "3", "--json"]

KILLED_IN_MID_SAVE = """
import os, signal, sys, torch
from trainer_scripts.cli import main

def save(value, file, save=torch.save):
    save(value, file)
    if str(file).endswith("checkpoint-9/optimizer.pt"):
        os.truncate(file, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
main(sys.argv[1:])
"""


def weights(folder):
    return load_file(folder / "model.safetensors")


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


@pytest.fixture(scope="module")
def unbroken(cli, prepared, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return out, cli("pretrain", prepared, "--out", out, *FLAGS).json


@pytest.fixture
def run(cli, prepared, tmp_path):
    return lambda *flags: cli("pretrain", prepared, "--out", tmp_path, *changed(FLAGS, *flags))


@pytest.fixture
def assert_resumes(run, unbroken, tmp_path):
    def check(step, *flags):
        outcome = run(*flags)
        assert f"Resuming from {tmp_path}/checkpoint-{step}" in outcome.err
        assert outcome.json["masked_loss"] == unbroken[1]["masked_loss"]
        assert_close(weights(tmp_path), weights(unbroken[0]), atol=0, rtol=0)

    return check


def before_micro_batch(monkeypatch, number, action):
    calls, original = iter(range(1, 999)), GuardedTrainer.training_step

    def training_step(self, model, *arguments):
        if next(calls) == number:
            action(model)
        return original(self, model, *arguments)

    monkeypatch.setattr(GuardedTrainer, "training_step", training_step)


def test_old_checkpoints_are_pruned(unbroken):
    assert checkpoints(unbroken[0]) == [9, 12]


def test_a_kill_in_the_middle_of_a_save_loses_nothing(prepared, tmp_path, assert_resumes):
    command = [sys.executable, "-c", KILLED_IN_MID_SAVE, "pretrain", prepared, "--out", tmp_path, *FLAGS]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert checkpoints(tmp_path) == [3, 6] and not (tmp_path / "config.json").exists()
    assert_resumes(6)


@pytest.mark.parametrize(("number", "micro_batch", "step"), [(signal.SIGINT, 9, 4), (signal.SIGTERM, 10, 5)])
def test_a_signal_saves_first_even_in_mid_accumulation(run, monkeypatch, assert_resumes, number, micro_batch, step):
    before_micro_batch(monkeypatch, micro_batch, lambda _: os.kill(os.getpid(), number))
    stopped = run()
    assert stopped.code == 128 + number and f"Stopped after step {step} of 12" in stopped.err
    assert_resumes(step, "--save-every", 5, "--dataloader_num_workers", 2)


def test_a_full_disk_keeps_the_last_good_checkpoint(run, monkeypatch, assert_resumes):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_micro_batch(patch, 9, lambda _: patch.setattr(torch, "save", full))
        run().refused("No space left", "checkpoint-3", "same command")
    assert_resumes(3)


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(run, monkeypatch, tmp_path):
    before_micro_batch(monkeypatch, 11, lambda model: model.lm_head.dense.weight.data.fill_(torch.nan))
    run().refused("diverged at step 6", "checkpoint-3", "--learning_rate")
    assert checkpoints(tmp_path) == [3] and not (tmp_path / "config.json").exists()
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "checkpoint-3").values())


@pytest.mark.parametrize(("damaged", "step"), [(None, 12), ("optimizer.pt", 9), ("model.safetensors", 9)])
def test_a_run_cut_off_at_its_end_is_finished_from_a_whole_checkpoint(
    unbroken, tmp_path, assert_resumes, damaged, step
):
    shutil.copytree(unbroken[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    if damaged:
        os.truncate(tmp_path / "checkpoint-12" / damaged, 5000)
    assert_resumes(step)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--steps", 20], "--steps was 12 and is now 20"),
        (["--seed", 1], "--seed was 0 by default and is now 1"),
        (["--learning_rate", 0.1], "--learning_rate was 0.0006 by default and is now 0.1"),
        (["--masking", "word"], "--masking"),
    ],
)
def test_other_settings_are_refused_by_name(cli, prepared, unbroken, flags, phrase):
    cli("pretrain", prepared, "--out", unbroken[0], *changed(FLAGS, *flags)).refused(phrase)


def test_spelling_out_a_default_is_no_difference(cli, prepared, unbroken):
    assert cli("pretrain", prepared, "--out", unbroken[0], *FLAGS, "--seed", 0).json == unbroken[1]


def test_the_corpus_may_move_but_not_change(cli, corpus, pretrained, tmp_path):
    moved = shutil.copytree(corpus, tmp_path / "moved")
    command = ["pretrain", moved, "--out", pretrained[0], *QUICK, "--steps", 150]
    assert cli(*command).code == 0
    (moved / "07.txt").write_text("Something else.")
    cli(*command).refused("corpus has other content")


def test_a_second_run_in_the_same_folder_is_refused_and_harms_nothing(run, monkeypatch, unbroken, tmp_path):
    second = []
    before_micro_batch(monkeypatch, 9, lambda _: second.append(subprocess.run(command, capture_output=True, text=True)))
    command = [sys.executable, "-m", "trainer_scripts", "pretrain", "any-text", "--out", tmp_path]
    assert run().code == 0 and second[0].returncode == 1 and "in use by another run" in second[0].stderr
    assert_close(weights(tmp_path), weights(unbroken[0]), atol=0, rtol=0)


def test_a_kill_just_after_the_model_appears_leaves_no_second_copy_of_a_file(cli, base, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.csv", classify_rows(40))
    command = ["finetune", base, "--task", "classify", "--train", rows, "--epochs", 1, "--out", tmp_path / "out"]

    def publish_and_die(*given, publish=folders.publish):
        publish(*given)
        if (tmp_path / "out/config.json").exists():
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(folders, "publish", publish_and_die)
        cli(*command)
    assert (tmp_path / "out/config.json").exists() and cli(*command).code == 0
    assert not list(tmp_path.rglob("*.old-*"))


def test_ctrl_c_inside_a_library_is_an_interruption(run, monkeypatch):
    def save_model(*_):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        raise ValueError("could not determine the shape")

    monkeypatch.setattr(pretraining, "save_model", save_model)
    assert (outcome := run()).code == 130 and outcome.err.endswith("Interrupted.\n")


def test_a_disk_that_fills_during_a_copy_is_named_by_the_target(run, monkeypatch, tmp_path):
    def full(source, target, **_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), source, None, target)

    monkeypatch.setattr(shutil, "copyfile", full)
    run().refused(f"Could not write to {tmp_path}/", ": No space left on device. ")
