"""Nothing of the user's is deleted or replaced, whatever it is called."""

import ast
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.task_files import classify_rows, write_rows
from support.text import QUICK

import tokenization
import trainer_scripts


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("inside", ["_work/data", "_work/saving", "_work/scratch", "_partial", "checkpoint-1"])
@pytest.mark.parametrize("command", ["pretrain", "finetune", "tokenizer"])
def test_a_folder_that_has_one_of_our_names_is_left_alone(cli, corpus, pretrained, tmp_path, command, inside):
    out = tmp_path / "out"
    theirs = shutil.copytree(corpus, out / inside)
    rows, before = write_rows(tmp_path / "rows.csv", classify_rows(20)), snapshot(out)
    arguments = {
        "pretrain": [theirs, *QUICK, "--steps", 1],
        "finetune": [pretrained[0], "--task", "classify", "--train", rows],
        "tokenizer": [theirs],
    }
    cli(command, *arguments[command], "--out", out).refused("--out")
    assert snapshot(out) == before


def test_what_a_user_adds_to_a_run_survives_pruning_and_publishing(cli, prepared, tmp_path):
    command = ["pretrain", prepared, "--out", tmp_path, "--size", "tiny", "--steps", 4, "--save-every", 1]
    assert cli(*command, "--save_total_limit", 4).code == 0
    for name in ("checkpoint-4", "checkpoint-3"):
        shutil.rmtree(tmp_path / name)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "checkpoint-1/notes.txt").write_text("mine")
    (tmp_path / "README.md").write_text("my own card")
    outcome = cli(*command, "--save_total_limit", 1)
    assert outcome.code == 0 and "README.md.old-1" in outcome.err
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-4"]
    assert (tmp_path / "README.md.old-1").read_text(encoding="utf-8") == "my own card"


def test_one_module_alone_deletes_or_renames():
    def removes(call):
        name = getattr(call.func, "attr", None)
        if name in ("replace", "remove"):  # A string's `replace` takes two arguments, and a path's takes one.
            return getattr(call.func.value, "id", "") == "os" or (name == "replace" and len(call.args) == 1)
        return name in ("rmtree", "unlink", "rmdir", "rename", "renames", "removedirs", "move")

    files = [file for package in (tokenization, trainer_scripts) for file in Path(package.__path__[0]).rglob("*.py")]
    calls = {
        file: [x for x in ast.walk(ast.parse(file.read_text(encoding="utf-8"))) if isinstance(x, ast.Call)]
        for file in files
    }
    assert [file.name for file in files if any(map(removes, calls[file]))] == ["folders.py"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_a_terminated_command_leaves_no_partial_file(pretrained, tmp_path):
    command = [sys.executable, "-m", "trainer_scripts", "embed", pretrained[0], "-", "--out", tmp_path / "a.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdin.write(b"The old miller\n")
        process.stdin.flush()
        while not list(tmp_path.rglob("a.npy")) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143
    assert not list(tmp_path.iterdir())


def test_what_a_killed_command_left_is_cleared_by_the_next(cli, pretrained, corpus, tmp_path):
    (left := tmp_path / ".a.npy.partial/files").mkdir(parents=True)
    (left / "a.npy").write_bytes(b"half")
    (left.parent / "roberta-repro-scratch.lock").touch()
    assert cli("embed", pretrained[0], corpus / "00.txt", "--out", tmp_path / "a.npy").code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["a.npy"]
