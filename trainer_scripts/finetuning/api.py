"""The `finetune` function."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenization.errors import InputError
from tokenization.tables.columns import Columns
from tokenization.tables.in_memory import Rows, located

from ..runs.options import Execution, check_fields
from ..settings import Place, gathered, place, setting
from .data import LabelledRows
from .model import check_can_use_lora
from .plan import FinetuneSettings
from .results import Finetuned
from .run import FinetuningRun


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
    """Train `model` for a task, and keep its best epoch in the folder `out`. The same call resumes it.

    `train` and `eval` are a path, a Hub name, a list of mappings, a `DataFrame` or a `Dataset`. Without `eval`, a tenth
    of `train` is held out. Other keywords go to `TrainingArguments`.
    """
    given = dict(locals())
    check_fields(arguments, given)
    if arguments.get("save_strategy") == "no" and arguments.get("eval_strategy") != "no":
        raise InputError("`save_strategy` no would lose the best epoch. Add `eval_strategy` no to keep the last.")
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
