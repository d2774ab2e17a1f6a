import functools

import pytest
from support import task_files
from transformers import AutoConfig

from trainer_scripts.parser import build_parser
from trainer_scripts.task_runs import read_examples
from trainer_scripts.tasks.encoding import TextEncoder
from trainer_scripts.tasks.registry import TASKS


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


@pytest.fixture(scope="session")
def encoder(tokenizer):
    return TextEncoder(tokenizer, AutoConfig.for_model("roberta-repro", max_position_embeddings=34))


@pytest.fixture
def read(encoder, tmp_path):
    """Reads a training file as `finetune` would, and gives the task and its examples."""

    def run(name, content, task="classify", *flags):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        options = build_parser().parse_args(["evaluate", "model", str(tmp_path / name), *flags])
        reader = TASKS[task](encoder)
        return reader, read_examples(reader, options.file, options, "train")[1]

    return run
