"""The processes that make batches ahead."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from trainer_scripts.pretraining import trainer as training
from trainer_scripts.pretraining.data import RowPadder

# It has no main guard, and starts processes as Python 3.14 does. Its fifth step signals every process of the run.
SCRIPT = """
import multiprocessing, os, signal, sys, time
from trainer_scripts.cli import main
from trainer_scripts.runs.trainer import GuardedTrainer

multiprocessing.set_start_method("forkserver")

def training_step(self, *arguments, original=GuardedTrainer.training_step):
    if self.state.global_step == 4:
        everyone = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        assert len(everyone) == 3
        if not (sender := os.fork()):
            for process in everyone:
                os.kill(process, signal.SIGTERM)
            os._exit(0)
        os.waitpid(sender, 0)
        time.sleep(0.5)
    return original(self, *arguments)

GuardedTrainer.training_step = training_step
main(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only there can a loader tell who sent a signal.")
def test_a_stop_that_signals_every_process_saves_the_last_step(prepared, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = ["--size", "tiny", "--steps", "50", "--batch-size", "2", "--dataloader_num_workers", "2"]
    command = [sys.executable, tmp_path / "script.py", "pretrain", prepared, "--out", tmp_path / "out", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr[-2000:]
    assert "Stopped after step 5 of 50" in done.stderr and (tmp_path / "out/checkpoint-5").is_dir()


@pytest.mark.parametrize(("loaders", "seconds"), [(0, 5.0), (1, 3.0), (2, 2.0)])
def test_a_dry_run_counts_making_a_batch_only_where_the_model_waits_for_it(
    cli, prepared, tmp_path, monkeypatch, loaders, seconds
):
    """A batch takes three seconds to make, and two to train on."""
    clock, pad = SimpleNamespace(now=0.0), RowPadder.__call__

    def spend(time):
        clock.now += time

    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(training, "wait_for", lambda _: spend(1.0))
    monkeypatch.setattr(RowPadder, "__call__", lambda *given: spend(3.0) or pad(*given))
    flags = ["--size", "tiny", "--steps", 2, "--batch-size", 2, "--dataloader_num_workers", loaders]
    assert (
        cli("pretrain", prepared, "--out", tmp_path, *flags, "--dry-run", "--json").json["seconds_per_step"] == seconds
    )
