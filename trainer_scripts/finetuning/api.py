"""The `finetune` function."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenization.errors import InputError
from tokenization.tables.columns import Columns
from tokenization.tables.in_memory import Rows, located

from ..runs.options import Execution, check_fields, check_keeps_last_step, check_scores_in_own_batches
from ..settings import Place, gathered, place, setting
from .data import LabelledRows
from .model import check_can_use_lora
from .results import Finetuned
from .run import FinetuningRun
from .settings import FinetuneSettings


def finetune(
    model: Place,
    *,
    task: str,
    train: Rows,
    out: Place,
    eval: Rows = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lora: bool = False,
    windows: bool = False,
    calibrate: bool = False,
    few_shot: bool = False,
    template: str | None = None,
    label_words: Mapping[str, str] | Sequence[str] | None = None,
    text: str | None = None,
    text_pair: str | None = None,
    choices: Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    multi_label: bool | None = None,
    encoding: str | None = None,
    seed: int | None = None,
    save_as: str | None = None,
    push_to_hub: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    **arguments: Any,
) -> Finetuned:
    """Train `model` for a task, into the folder `out`. The same call resumes it.

    `train` and `eval` are a path, a Hub name, a list of mappings, a `DataFrame` or a `Dataset`. Without `eval`, a tenth
    of `train` is held out. Other keywords go to `TrainingArguments`.
    """
    given = dict(locals())
    check_fields(arguments, given)
    if "metric_for_best_model" not in arguments:
        check_keeps_last_step(arguments)
    elif few_shot:
        raise InputError("`few_shot` trains on every row, and has none to choose an epoch on. Leave one out.")
    elif "no" in (arguments.get("save_strategy"), arguments.get("eval_strategy")):
        raise InputError("`metric_for_best_model` needs each epoch scored and saved. Leave out the strategy no.")
    check_scores_in_own_batches(arguments)
    if few_shot and calibrate and eval is None:
        raise InputError("`few_shot` holds out no rows to `calibrate` on. Give `eval`, or leave one out.")
    if lora:
        check_can_use_lora()
    settings, execution = (
        gathered(FinetuneSettings, given),
        Execution.of(out, device, precision, push_to_hub, arguments),
    )
    scored = None if eval is None else located(eval, "eval")
    rows = LabelledRows(
        located(train, "train"), scored, gathered(Columns, given), encoding, setting("labels", labels), multi_label
    )
    return FinetuningRun(place("model", model), rows, settings, execution).carry_out()
