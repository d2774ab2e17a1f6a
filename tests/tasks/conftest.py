import pytest
from transformers import AutoConfig

from tokenization.errors import InputError
from trainer_scripts.cli.console import Console
from trainer_scripts.cli.parser import build_parser
from trainer_scripts.files.columns import Columns
from trainer_scripts.tasks.shared.encoding import TextEncoder
from trainer_scripts.tasks.shared.registry import task_named


@pytest.fixture(scope="session")
def encoder(tokenizer):
    return TextEncoder(tokenizer, AutoConfig.for_model("roberta-repro", max_position_embeddings=34))


@pytest.fixture
def read(encoder, tmp_path):
    """Reads a training file as `finetune` would, and gives the task and its examples."""

    def run(name, content, task="classify", *flags):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        parser = build_parser()
        options, console = (
            parser.parse_args(["evaluate", "model", str(tmp_path / name), *flags]),
            Console(False),
        )
        try:
            with console.listening():
                reader = task_named(task)(encoder).reader()
                reader, examples = reader.read([options.rows], Columns.of(options), options.encoding)
                return reader.task, examples
        except InputError as error:
            raise InputError(console.with_flags(str(error))) from None

    return run
