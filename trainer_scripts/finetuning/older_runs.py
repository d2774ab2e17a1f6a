"""The model and the rows that the checkpoints of an `OlderRun` fit."""

from dataclasses import replace

from ..checkpoints.description import Reading
from ..checkpoints.older_formats import OlderRun, was_marked_few_shot
from ..tasks.shared.examples import Example, copy_key
from ..tasks.shared.task import Task
from .data import FinetuningData
from .holding_out import HELD_OUT_SHARE, hold_out
from .origin import Origin, tokenizer_for
from .plan import FinetuningPlan
from .roles import without_copies_of

CALIBRATION_ROWS = 30


def origin_as_begun(origin: Origin, kind: type[Task], max_length: int, older: OlderRun) -> Origin:
    model, has_template = origin.model, origin.reading.has_template
    return replace(
        origin,
        earlier=origin.earlier if older.keeps_head else None,
        reading=Reading(has_template=has_template),
        tokenizer=tokenizer_for(model, max_length, adds_space=kind.read_by.takes_words),
        has_pooling_layer=False,
        has_fixed_head=has_template or was_marked_few_shot(model.config),
    )


def parted_as_begun(
    task: Task, examples: list[Example], given: list[Example], origin: Origin, plan: FinetuningPlan, older: OlderRun
) -> FinetuningData:
    """`given` are the rows of `eval`."""
    if plan.few_shot or not older.knows_its_rows:  # It may have trained on any of the examples.
        seen = {copy_key(example.inputs) for example in examples}
        return FinetuningData(task, examples, [example for example in given if copy_key(example.inputs) not in seen])
    trained, scored = (without_copies_of(given, examples), given) if given else hold_out(task, examples)
    set_aside = list[Example]()
    if plan.calibrate or plan.chooses_epoch:
        fewest = 1.2 * (CALIBRATION_ROWS if plan.calibrate else 1)
        share = min(fewest / len(trained), 0.5) if HELD_OUT_SHARE * len(trained) < fewest else None
        trained, set_aside = hold_out(task, trained, share)
    return FinetuningData(task, trained, [] if origin.model.has_unrecorded_rows and not given else scored, set_aside)
