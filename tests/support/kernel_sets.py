"""Running on the `reference` kernels, and seeing which compiled functions run."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from modeling_roberta_repro.kernels import FORCED_SET


def on_reference():
    return patch.dict(os.environ, {FORCED_SET: "reference"})


@contextmanager
def calls_of(build, function):
    with patch.object(build, function, wraps=getattr(build, function)) as spy:
        yield spy


def distance(output, expected):
    return ((output.double() - expected.double()).norm() / expected.double().norm()).item()
