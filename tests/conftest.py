import contextlib
import gc
import io
import json
import os
from dataclasses import asdict, dataclass
from unittest import mock

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from filelock import FileLock
from huggingface_hub import snapshot_download
from hypothesis import settings
from matplotlib.figure import Figure
from support import task_files
from support.servers import served  # noqa: F401
from support.text import QUICK, prose
from transformers import AutoTokenizer

from trainer_scripts.cli import main, process
from trainer_scripts.finetuning import cross_validation
from trainer_scripts.finetuning.cross_validation import ENOUGH_ROWS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    # Archives hold the time they were made, and parallel workers must agree on every test's name.
    return argname if isinstance(val, bytes) else None


def pytest_collection_finish():
    gc.freeze()  # Accelerate collects garbage in each run, and would walk through all that was ever imported.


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
        # What a command sets for its own process must not reach later tests.
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(process, "ctypes"),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as exit,
        ):
            main([str(argument) for argument in arguments])
        return Outcome(exit.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def pictures():
    """Each kind of picture is rendered once. Rendering would be half of a tiny run."""
    render, rendered = Figure.savefig, {}

    def save(figure, file, **options):
        kind = file.name, *(line.get_label() for axes in figure.axes for line in axes.lines)
        if kind not in rendered:
            render(figure, file, **options)
            rendered[kind] = file.read_bytes()
        file.write_bytes(rendered[kind])

    with mock.patch.object(Figure, "savefig", save):
        yield


@pytest.fixture(scope="module")
def one_fold():
    """For tests that are not about scores: few rows are then trained on twice, and not six times."""
    with mock.patch.object(cross_validation, "ENOUGH_ROWS", 1):
        yield


@pytest.fixture
def every_fold(monkeypatch):
    """Undoes `one_fold` for a test."""
    monkeypatch.setattr(cross_validation, "ENOUGH_ROWS", ENOUGH_ROWS)


@pytest.fixture(scope="session")
def download():
    def fetch(name, weights=True):
        files = ["*.json", "merges.txt", "vocab.txt", *["model.safetensors"] * weights]
        try:
            snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(
                f"{name} cannot be downloaded, probably because this machine is offline: {type(error).__name__}"
            )
        return name

    return fetch


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """A folder that is filled once for all workers, and what filling it gave."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def once(name, fill):
        folder, record = root / name, root / f"{name}.json"
        with FileLock(root / f"{name}.lock"):
            if not record.exists():
                folder.mkdir(exist_ok=True)
                record.write_text(json.dumps(asdict(fill(folder) or Outcome(0, "", ""))))
        outcome = Outcome(**json.loads(record.read_text()))
        assert outcome.code == 0, outcome.err
        return folder, outcome

    return once


@pytest.fixture(scope="session")
def corpus(shared):
    def write(folder):
        for number in range(30):
            (folder / f"{number:02}.txt").write_text("\n".join(prose(number, 6)), encoding="utf-8")

    return shared("stories", write)[0]


@pytest.fixture(scope="session")
def tokenizer_folder(cli, corpus, shared):
    return shared("tokenizer", lambda out: cli("tokenizer", corpus, "--out", out, "--vocab-size", 360))[0]


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture(scope="session")
def prepared(cli, corpus, tokenizer_folder, shared):
    flags = ["--tokenizer", tokenizer_folder, "--max-length", 32]
    return shared("prepared", lambda out: cli("prepare", corpus, "--out", out, *flags))[0]


@pytest.fixture(scope="session")
def pretrained(cli, corpus, shared):
    """A folder made by `pretrain` from raw text, and what the command printed."""
    return shared("pretrained", lambda out: cli("pretrain", corpus, "--out", out, *QUICK, "--steps", 150, "--json"))


@pytest.fixture(scope="session")
def base(pretrained):
    return pretrained[0]


@pytest.fixture(scope="session")
def tuned(cli, base, shared):
    """By kind of data: the fine-tuned folder, its training file and the result."""

    def of_kind(kind):
        def tune(folder):
            file = task_files.write_rows(folder / "train.jsonl", getattr(task_files, f"{kind}_rows")())
            # Each of several labels is rare, and is learned late.
            rate, epochs = (1e-3, 20) if kind == "multi_label" else (2e-3, 8)
            flags = ["--task", kind.replace("multi_label", "classify"), "--learning_rate", rate, "--epochs", epochs]
            flags += ["--eval_strategy", "steps"]  # That holds a tenth out. Cross-validation would train five times.
            return cli("finetune", base, *flags, "--train", file, "--out", folder / "model", "--json")

        folder, outcome = shared(f"tuned-{kind}", tune)
        return folder / "model", folder / "train.jsonl", outcome.json

    return of_kind
