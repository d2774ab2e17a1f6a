import pytest
from transformers import AutoConfig

from trainer_scripts.cli.parser import build_parser
from trainer_scripts.inference.predictor import read_examples
from trainer_scripts.tasks.encoding import TextEncoder
from trainer_scripts.tasks.registry import TASKS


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
