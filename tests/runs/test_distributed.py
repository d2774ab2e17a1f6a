import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from support.flags import changed
from support.task_files import tag_rows, write_rows
from torch.testing import assert_close

# Seven sequences do not divide between two processes, so one micro-batch of every step is empty.
FLAGS = ["--size", "tiny", "--vocab-size", "360", "--max-length", "32", "--steps", "4", "--batch-size", "7"]
FLAGS += ["--per_device_train_batch_size", "1", "--save-every", "2", "--precision", "fp32", "--device", "cpu", "--json"]
# Adam would hide a wrong scale of the gradient, and plain descent shows it.
FLAGS += ["--optim", "sgd", "--learning_rate", "0.1", "--max_grad_norm", "0"]


def in_two_processes(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "trainer_scripts"]
    done = subprocess.run([*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def runs(cli, corpus, tmp_path_factory):
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    done = in_two_processes("pretrain", corpus, "--out", two, *FLAGS)
    return one, cli("pretrain", corpus, "--out", one, *FLAGS).json, two, done


def test_two_processes_make_the_update_of_one(runs):
    one, alone, two, done = runs
    assert_close(load_file(two / "model.safetensors"), load_file(one / "model.safetensors"), atol=1e-6, rtol=1e-5)
    assert json.loads(done.stdout)["masked_loss"] == pytest.approx(alone["masked_loss"], abs=2e-4)
    assert done.stderr.count("Learning a vocabulary") == 1


def test_one_process_resumes_what_two_began(cli, corpus, runs, tmp_path):
    one, _, two, _ = runs
    out = shutil.copytree(two, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-4"))
    (out / "model.safetensors").unlink()
    assert "checkpoint-2" in cli("pretrain", corpus, "--out", out, *FLAGS).err
    assert_close(load_file(out / "model.safetensors"), load_file(one / "model.safetensors"), atol=1e-6, rtol=1e-5)


def test_two_processes_agree_when_the_minutes_are_over(prepared, tmp_path):
    flags = ["--size", "tiny", "--batch-size", 2, "--minutes", 0.01, "--device", "cpu", "--json"]
    steps = json.loads(in_two_processes("pretrain", prepared, "--out", tmp_path, *flags).stdout)["steps"]
    state = json.loads((tmp_path / f"checkpoint-{steps}/trainer_state.json").read_text())
    assert state["max_steps"] == steps and "Clock" in state["stateful_callbacks"]


def test_fine_tuning_makes_one_update_however_a_batch_is_divided(cli, runs, tmp_path):
    start = shutil.copytree(runs[0], tmp_path / "start")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(
        json.dumps(config | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    )
    command = [
        "finetune",
        start,
        "--task",
        "tag",
        "--train",
        write_rows(tmp_path / "a.jsonl", tag_rows(40)),
        "--epochs",
        1,
    ]
    command += FLAGS[FLAGS.index("--precision") :]
    done = in_two_processes(*command, "--out", tmp_path / "two", "--per_device_train_batch_size", 3)
    assert json.loads(done.stdout)["examples"] == cli(*command, "--out", tmp_path / "one").json["examples"]
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")), atol=1e-6, rtol=1e-5)


def test_shrinking_makes_one_update_however_a_batch_is_divided(cli, tuned, tmp_path):
    command = ["shrink", *tuned("tag")[:2], *FLAGS[FLAGS.index("--steps") : FLAGS.index("--save-every")]]
    command += FLAGS[FLAGS.index("--precision") :]
    done = in_two_processes(*command, "--out", tmp_path / "two")
    alone = cli(*changed(command, "--per_device_train_batch_size", 7), "--out", tmp_path / "one")
    assert json.loads(done.stdout)["agreement"] == alone.json["agreement"]
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")), atol=1e-6, rtol=1e-5)
