"""The `pretrain` function."""

from typing import Any

from tokenization.corpus.sources import corpus_arguments
from tokenization.errors import InputError
from tokenization.tables.in_memory import Rows

from ..runs.options import Execution, check_fields
from ..settings import Place, gathered, setting
from .plan import PretrainSettings
from .run import PretrainingRun


def pretrain(
    *corpus: Rows,
    out: Place,
    size: str | None = None,
    start_from: Place | None = None,
    recipe: str | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    tokenizer: Place | None = None,
    vocab_size: int | None = None,
    packing: str | None = None,
    max_length: int | None = None,
    masking: str | None = None,
    text: str | None = None,
    encoding: str | None = None,
    document: str | None = None,
    seed: int | None = None,
    save_as: str | None = None,
    save_every: int | None = None,
    push_to_hub: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
    **arguments: Any,
) -> Any:
    """Train a masked language model into the folder `out`. The same call resumes it.

    A corpus is a file, a folder, a glob, a Hub name, prepared data, a list of texts, a `DataFrame` or a `Dataset`.
    Other keywords go to `TrainingArguments`. Returns `Pretrained` or, for a `dry_run`, an `Estimate`.
    """
    given = dict(locals())
    check_fields(arguments, given)
    if save_every is not None and "save_steps" in arguments:
        raise InputError("Give only one of `save_every` and `save_steps`.")
    arguments |= {"save_steps": setting("save_every", save_every)} if save_every is not None else {}
    execution = Execution.of(out, device, precision, push_to_hub, arguments)
    run = PretrainingRun(corpus_arguments(corpus), gathered(PretrainSettings, given), execution)
    return run.estimate() if dry_run else run.carry_out()
