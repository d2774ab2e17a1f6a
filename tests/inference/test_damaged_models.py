"""A model with a damaged file gives a short error or finite numbers, and never a crash."""

import json
import math
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernel_sets import needs_kernels

from tokenization.errors import InputError
from trainer_scripts import Predictor

pytestmark = needs_kernels
STORED = Path(__file__).parents[1] / "stored"
MODELS = st.sampled_from([STORED / "version-3/model", STORED / "int8/model"])
NUMBERS = st.sampled_from([-1, 0, 1, 3, 8, 9, 16, 2**31, 2**63, 2**64])
VALUES = NUMBERS | st.sampled_from([None, "8", 1.5, True, [], [1], {"a": 1}])


def outcome(model, file, change, precision=None):
    """The message that refuses the model once `change` has rewritten this file, or None if it still answers."""
    with tempfile.TemporaryDirectory() as temporary:
        [path] = (folder := Path(shutil.copytree(model, f"{temporary}/model"))).glob(file)
        path.write_bytes(change(path.read_bytes()))
        try:
            [found] = Predictor.from_pretrained(folder, device="cpu", precision=precision).predict(["The miller " * 40])
        except InputError as error:
            assert str(folder) in str(error) and len(str(error)) < 600
            return str(error)
    assert math.isfinite(found.probability)
    return None


def in_header(edit):
    def change(content):
        size = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + size])
        header.pop("__metadata__", None)
        edit(header)
        return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + content[8 + size :]

    return change


@settings(max_examples=200)
@given(MODELS, st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), min_size=1), st.sampled_from([None, "int8"]))
def test_any_bytes_may_be_overwritten(model, writes, precision):
    def change(content):
        content = bytearray(content)
        for place, value in writes:
            content[int(place * (len(content) - 1))] = value
        return content

    outcome(model, "*.safetensors", change, precision)


@given(MODELS, st.floats(0, 0.999))
def test_a_file_that_is_cut_short_is_refused(model, share):
    assert "Cannot load the weights" in outcome(model, "*.safetensors", lambda x: x[: int(share * len(x))])


@settings(max_examples=200)
@given(MODELS, st.data())
def test_any_entry_of_the_header_may_change(model, data):
    def edit(header):
        entry = header[name := data.draw(st.sampled_from(sorted(header)))]
        field, size = data.draw(st.sampled_from(["shape", "dtype", "data_offsets", "name"])), math.prod(entry["shape"])
        if field == "name":
            header[f"{name}x"] = header.pop(name)
            return
        choices = {
            "shape": st.lists(NUMBERS, max_size=3) | st.sampled_from([[1, size, 1], [2, size // 2, 1]]),
            "dtype": st.sampled_from(["I32", "U32", "U8", "BOOL", "F16", "F64", "F8_E4M3", "x"]),
            "data_offsets": st.lists(NUMBERS, max_size=3),
        }
        entry[field] = data.draw(choices[field].filter(lambda value: value != entry[field]))

    assert outcome(model, "*.safetensors", in_header(edit))


@settings(max_examples=300)
@given(MODELS, st.data(), VALUES)
def test_any_field_of_the_config_may_change(model, data, value):
    config = json.loads((model / "config.json").read_text())
    field = data.draw(st.sampled_from(sorted(config)))
    outcome(model, "config.json", lambda _: json.dumps(config | {field: value}).encode())


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": ', b"\xff"])
def test_a_damaged_json_file_is_refused(file, content):
    assert "Cannot load" in outcome(STORED / "int8/model", file, lambda _: content)


def test_weights_of_another_size_are_named():
    message = outcome(STORED / "int8/model", "config.json", lambda x: x.replace(b'_size": 24', b'_size": 32'))
    assert "intermediate.dense.weight has the shape (24, 16), and its config asks for (32, 16)" in message
