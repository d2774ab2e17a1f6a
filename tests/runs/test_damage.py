"""Damage and failure are told truly."""

import errno
import io
import json
import mmap
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file
from support.flags import changed
from support.kernel_sets import on_torch
from transformers import PreTrainedModel, Trainer

from tokenization import bpe
from trainer_scripts.cli import TRACEBACK, main
from trainer_scripts.corpus import prepared as prepared_module
from trainer_scripts.files.folders import read_record, write_record

FLAGS = ["--size", "tiny", "--steps", 4, "--save-every", 2, "--batch-size", 4]


def zero(file):
    data = bytearray(file.read_bytes())
    middle, size = len(data) // 2, min(len(data) // 4, 20_000)
    data[middle : middle + size] = bytes(size)
    file.write_bytes(data)


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture(scope="module")
def finished(cli, prepared, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert cli("pretrain", prepared, "--out", out, *FLAGS).code == 0
    return out


@pytest.mark.parametrize("spoil", [zero, cut])
@pytest.mark.parametrize("name", ["train/*.arrow", "validation/*.arrow", "token_counts.npy"])
def test_damaged_blocks_are_refused(cli, prepared, tmp_path, name, spoil):
    spoil(next(shutil.copytree(prepared, tmp_path / "data").glob(name)))
    cli("pretrain", tmp_path / "data", "--out", tmp_path / "out", *FLAGS).refused("damaged", "prepare it anew")


def test_damage_that_the_sample_of_a_large_set_misses_stops_training(cli, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(prepared_module, "_check_contents", lambda data: None)
    zero(next(shutil.copytree(prepared, tmp_path / "data").glob("train/*.arrow")))
    cli("pretrain", tmp_path / "data", "--out", tmp_path / "out", *changed(FLAGS, "--batch-size", 32)).refused(
        "Block", "damaged"
    )


@pytest.mark.parametrize("spoil", [zero, cut])
@pytest.mark.parametrize("name", ["rng_state.pth", "model.safetensors", "trainer_state.json", "optimizer.pt"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_resumes(cli, prepared, finished, tmp_path, name, spoil):
    out = shutil.copytree(finished, tmp_path / "out")
    (out / "model.safetensors").unlink()
    if (name, spoil) == ("rng_state.pth", zero):  # Most of it is zeros already.
        (out / "checkpoint-4" / name).write_bytes(bytes(14_000))
    spoil(out / "checkpoint-4" / name)
    outcome = cli("pretrain", prepared, "--out", out, *FLAGS)
    assert outcome.code == 0 and f"damaged ({name})" in outcome.err and f"from {out / 'checkpoint-2'}" in outcome.err
    assert (out / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


@pytest.mark.parametrize("spoil", [zero, cut])
def test_a_finished_model_that_is_damaged_is_not_called_finished(cli, prepared, finished, tmp_path, spoil):
    spoil(shutil.copytree(finished, tmp_path / "out") / "model.safetensors")
    cli("pretrain", prepared, "--out", tmp_path / "out", *FLAGS).refused("model.safetensors is damaged")


@pytest.mark.parametrize(
    ("error", "said", "not_said"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "Free some space", "memory"),
        (ConnectionError("the logger's server is down"), "logger's server", "disk"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Out of memory", "disk"),
    ],
)
def test_a_failure_in_training_has_its_own_cause(cli, prepared, tmp_path, monkeypatch, error, said, not_said):
    monkeypatch.setattr(Trainer, "training_step", raising(error))
    (outcome := cli("pretrain", prepared, "--out", tmp_path, *FLAGS)).refused(said, "no checkpoint yet")
    assert not_said not in outcome.err.splitlines()[-1]
    monkeypatch.setenv(TRACEBACK, "1")
    assert "in training_step" in cli("pretrain", prepared, "--out", tmp_path, *FLAGS).err


def test_no_memory_for_loading_is_not_blamed_on_the_download(cli, finished, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", raising(MemoryError()))
    with on_torch():
        cli("fill-mask", finished, "<mask>").refused("Out of memory")
    monkeypatch.setattr(mmap, "mmap", raising(OSError(errno.ENOMEM, "Cannot allocate memory")))
    cli("fill-mask", finished, "<mask>").refused("Out of memory")


def test_a_full_disk_behind_a_librarys_own_error_is_found(cli, corpus, tmp_path, monkeypatch):
    (wrapped := RuntimeError("An error occurred")).__cause__ = Exception("No space left on device (os error 28)")
    monkeypatch.setattr(bpe, "train_tokenizer", raising(wrapped))
    cli("tokenizer", corpus, "--out", tmp_path / "out").refused("Could not write", "out", "Free some space")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_behind_standard_output(finished, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdout", full := io.StringIO())
    full.write = raising(OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(SystemExit, match="1"):
        main(["fill-mask", str(finished), "<mask>"])
    assert "Could not write to standard output" in capsys.readouterr().err


def test_only_a_newer_format_is_refused(tmp_path):
    write_record(tmp_path / "record.json", 1, {"kept": True})
    assert read_record(tmp_path / "record.json", newest_version=2) == {"kept": True}


def test_a_diverged_model_gives_an_error_and_no_nan(cli, finished, tmp_path):
    file = shutil.copytree(finished, tmp_path / "model") / "model.safetensors"
    save_file({name: weight * float("nan") for name, weight in load_file(file).items()}, file)
    cli("fill-mask", file.parent, "<mask>", "--json").refused("NaN")


def test_flags_that_set_the_batch_belong_to_the_run(cli, prepared, tmp_path):
    command = ["pretrain", prepared, "--out", tmp_path, *FLAGS[:4], "--per_device_train_batch_size", 2]
    assert cli(*command, "--gradient_accumulation_steps", 2).code == 0
    cli(*command, "--gradient_accumulation_steps", 3).refused("--batch-size was 4 and is now 6")


def test_a_strategy_by_epoch_means_passes_over_the_data(cli, prepared, tmp_path):
    half = json.loads((prepared / "prepared.json").read_text())["train_blocks"] // 2 + 1
    flags = ["--size", "tiny", "--steps", 3, "--batch-size", half, "--save_strategy", "epoch"]
    assert cli("pretrain", prepared, "--out", tmp_path, *flags).code == 0
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
