"""Running on the `reference` kernels, and seeing which compiled functions run."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from modeling_roberta_repro.kernels import FORCED_SET
from trainer_scripts.inference import loaded
from trainer_scripts.machine import why_no_compiled_kernels

needs_kernels = pytest.mark.skipif(bool(why_no_compiled_kernels()), reason="the kernels were not compiled")


def on_reference():
    return patch.dict(os.environ, {FORCED_SET: "reference"})


def on_torch():
    """A model that loads meanwhile takes the torch engine."""
    return patch.object(loaded, "why_unfit", lambda *_: "a test asks for torch")


@contextmanager
def calls_of(build, function):
    with patch.object(build, function, wraps=getattr(build, function)) as spy:
        yield spy


def distance(output, expected):
    return ((output.double() - expected.double()).norm() / expected.double().norm()).item()
