"""Our own readers give rows or an `InputError`, whatever they are given."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenization.errors import InputError
from trainer_scripts.files.columns import Columns
from trainer_scripts.tasks import TASK_NAMES
from trainer_scripts.tasks.shared.registry import task_named

NAMES = ["text", "label", "tokens", "tags", "question", "context", "answers", "choices", "data", "annotations"]
NAMES += ["start", "end", "result", "value", "sentence_id", "word", "entities", "paragraphs", "qas", "answer"]
PIECES = [*NAMES, *',;\t\t\n\n\n\r"[]{}:# ', "0", "1", "O", "B-X", "__label__", "null", "sep=", "\ufeff", "\0"]
BYTES = st.lists(st.one_of(st.sampled_from(PIECES).map(str.encode), st.binary(max_size=2)), max_size=40).map(b"".join)
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(-1, 3), st.floats(), st.sampled_from(["", "a b", "O", "accept"])),
    lambda inner: st.one_of(st.lists(inner, max_size=3), st.dictionaries(st.sampled_from(NAMES), inner, max_size=4)),
)
ROWS = st.lists(st.fixed_dictionaries({"text": st.just("a b") | VALUES, "label": VALUES}) | VALUES, max_size=3)


def read(encoder, task, path):
    with suppress(InputError):
        reader, examples = task_named(task)(encoder).reader().read([str(path)], Columns(), None)
        assert examples and all(reader.task.training_rows(x, reader.task.encode(x.inputs)) for x in examples)


@pytest.mark.parametrize("task", ["classify", "tag"])
@pytest.mark.parametrize("suffix", ["txt", "csv", "tsv", "json", "jsonl", "conll"])
@settings(max_examples=100)
@given(content=BYTES)
def test_any_bytes(encoder, tmp_path_factory, task, suffix, content):
    (path := tmp_path_factory.getbasetemp() / f"bytes.{suffix}").write_bytes(content)
    read(encoder, task, path)


@pytest.mark.parametrize("task", TASK_NAMES)
@settings(max_examples=100)
@given(rows=ROWS)
def test_any_json(encoder, tmp_path_factory, task, rows):
    (path := tmp_path_factory.getbasetemp() / "rows.json").write_text(json.dumps(rows))
    read(encoder, task, path)
