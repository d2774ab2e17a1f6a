import contextlib
import functools
import io
import json
import os
from dataclasses import dataclass

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import settings
from support import task_files
from support.text import QUICK, prose
from transformers import AutoTokenizer

from trainer_scripts.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    # Archives hold the time they were made, and parallel workers must agree on every test's name.
    return argname if isinstance(val, bytes) else None


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases):
        assert self.code != 0 and "Traceback" not in self.err and self.out == ""
        message = self.err[self.err.rindex("error: ") :]
        assert len(message) < 900
        for phrase in phrases:
            assert phrase in message


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process, which saves importing torch each time."""

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return Outcome(exit.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def download():
    def fetch(name):
        try:
            snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*")
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(
                f"{name} cannot be downloaded, probably because this machine is offline: {type(error).__name__}"
            )
        return name

    return fetch


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stories")
    for number in range(30):
        (folder / f"{number:02}.txt").write_text("\n".join(prose(number, 6)), encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def tokenizer_folder(cli, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("tokenizer")
    assert cli("tokenizer", corpus, "--out", out, "--vocab-size", 360).code == 0
    return out


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture(scope="session")
def prepared(cli, corpus, tokenizer_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("prepared")
    assert cli("prepare", corpus, "--tokenizer", tokenizer_folder, "--out", out, "--max-length", 32).code == 0
    return out


@pytest.fixture(scope="session")
def pretrained(cli, corpus, tmp_path_factory):
    """A folder made by `pretrain` from raw text, and what the command printed."""
    out = tmp_path_factory.mktemp("pretrained")
    return out, cli("pretrain", corpus, "--out", out, *QUICK, "--steps", 150, "--json")


@pytest.fixture(scope="session")
def base(pretrained):
    return pretrained[0]


@pytest.fixture(scope="session")
def tuned(cli, base, tmp_path_factory):
    """By kind of data: the fine-tuned folder, its training file and the result."""

    @functools.cache
    def tune(kind):
        folder = tmp_path_factory.mktemp(kind)
        file = task_files.write_rows(folder / "train.jsonl", getattr(task_files, f"{kind}_rows")())
        flags = ["--task", kind.replace("multi_label", "classify"), "--learning_rate", "2e-3", "--epochs", 8]
        return (
            folder / "model",
            file,
            cli("finetune", base, *flags, "--train", file, "--out", folder / "model", "--json").json,
        )

    return tune
