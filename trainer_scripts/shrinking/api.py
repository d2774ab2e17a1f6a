"""The `shrink` function."""

from collections.abc import Sequence
from typing import Any

from tokenization.tables.columns import Columns
from tokenization.tables.in_memory import Rows

from ..runs.options import Execution, check_fields
from ..settings import Place, gathered, place, setting
from .plan import ShrinkSettings
from .reading import GivenRows
from .results import Shrunk
from .run import ShrinkingRun


def shrink(
    model: Place,
    texts: Rows,
    *,
    out: Place,
    layers: int | None = None,
    trim_vocabulary: bool = False,
    eval: Rows = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    text: str | None = None,
    text_pair: str | None = None,
    choices: Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    encoding: str | None = None,
    seed: int | None = None,
    save_as: str | None = None,
    push_to_hub: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    **arguments: Any,
) -> Shrunk:
    """Distil `model` into fewer `layers` (half, by default), in the folder `out`. The same call resumes it.

    `texts` need no labels, and are a file, a folder, a Hub name, a list, a `DataFrame` or a `Dataset`. Both models are
    scored on the labelled rows of `eval`. Other keywords go to `TrainingArguments`.
    """
    given = dict(locals())
    check_fields(arguments, given)
    settings = gathered(ShrinkSettings, given)
    rows = GivenRows(texts, eval, gathered(Columns, given), encoding, setting("labels", labels))
    execution = Execution.of(out, device, precision, push_to_hub, arguments)
    return ShrinkingRun(place("model", model), rows, settings, execution).carry_out()
