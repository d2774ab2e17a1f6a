"""The choice between few-shot and plain training. Unless the user has made it, the model and the rows decide."""

import logging
import re
from collections import Counter
from typing import Any

from modeling_roberta_repro.families import Step, family_of
from tokenization.errors import InputError

from ...files.columns import listed
from ...runs.run import Run
from ...settings import FinetuneSettings
from ..data import TrainingRows
from ..method import Method
from ..origin import Origin
from ..recipes import recipe_for
from .embedder import FromEmbedder
from .masked_lm import FromMaskedLM
from .method import MOST_ROWS

log = logging.getLogger(__name__)

MOST_CLASSES = 1000  # An embedder takes any number of rows, unless the classes are more than this.
SHORTEST_TEMPLATED_INPUT = 32  # In tokens. A template would take too much of a shorter one.
# Labels that each have one row are taken for classes if they are neither ids nor sentences.
NAME = re.compile(r"(?!(.*\s){4})[^\d@]{1,60}\d?")


def choose_method(
    run: Run[Any, Any], settings: FinetuneSettings, origin: Origin, rows: TrainingRows, resumed: bool | None
) -> Method:
    """`resumed` says whether the run that is being resumed is few-shot, if one is."""
    is_embedder, asked = bool(origin.model.poolings), settings.asks_for_few_shot()
    if not rows.examples and not asked:
        asked = "A `train` without any label"
        if settings.few_shot is False:
            raise InputError(f"{asked} needs few-shot training. Leave out `few_shot`=False, or label some rows.")
    obstacle = _obstacle(settings, run.fields, origin, rows)
    if asked and obstacle:
        raise InputError(f"{asked} {obstacle}")
    if settings.template and is_embedder:
        raise InputError(f"`template` is for a masked-LM model, and {settings.model} is an embedder. Leave it out.")

    if asked or obstacle or settings.few_shot is False:
        is_few_shot = bool(asked)
    elif resumed is not None:
        is_few_shot = resumed
    else:
        is_few_shot = not rows.reader.keeps_head and (is_embedder or _template_helps(origin, rows))
        if is_few_shot:
            reason = "The model is an embedder" if is_embedder else f"{len(rows.examples):,} rows are few"
            log.info(f"{reason}, so this run is few-shot. `few_shot`=False turns that off.")
    if rows.task.classifies_texts and not asked:
        _check_labels_repeat(rows, allows_names=is_few_shot)
    if not is_few_shot:
        return Method()
    return (FromEmbedder if is_embedder else FromMaskedLM)(run, settings, origin, rows.task)


def _obstacle(settings: FinetuneSettings, fields: dict[str, Any], origin: Origin, rows: TrainingRows) -> str | None:
    """Why this run cannot be few-shot, as the end of a sentence about the setting that asks for that."""
    model, count, is_embedder = origin.model, len(rows.examples), bool(origin.model.poolings)
    leave_out = "Leave it out, with any `template` and `label_words`."
    if not rows.task.classifies_texts:
        return f"is for classes of whole texts. {leave_out}"
    if settings.lora:
        return "trains whole layers. Leave out `lora`."
    if "metric_for_best_model" in fields:
        return "keeps its last step. Leave out `metric_for_best_model`."
    if not (is_embedder or model.has_language_head):
        return (
            f"needs a sentence embedder or a masked-LM head, and {model.name} has neither. Start from one such as "
            "sentence-transformers/all-MiniLM-L6-v2 or FacebookAI/roberta-base."
        )
    if Step("activation", "tanh") not in family_of(model.config).heads[rows.task.head]:  # Only that can be made linear.
        return f"cannot set the head of a model of type {model.config.model_type}. Start from a RoBERTa or a BERT."
    if count > MOST_ROWS and (not is_embedder or len(rows.task.labels) > MOST_CLASSES):
        return f"takes {MOST_ROWS:,} rows, and there are {count:,}. {leave_out}"
    if is_embedder and rows.task.needs_pairs():
        return f"reads pairs through a masked-LM head, and {model.name} is an embedder. {leave_out}"
    return None


def _template_helps(origin: Origin, rows: TrainingRows) -> bool:
    recipe = recipe_for(origin.model.config)
    has_room = rows.task.encoder.max_length >= SHORTEST_TEMPLATED_INPUT
    return recipe.gains_from_templates and has_room and recipe.are_few(len(rows.examples), len(rows.task.labels))


def _check_labels_repeat(rows: TrainingRows, allows_names: bool) -> None:
    """Labels that are mostly unique come from a wrong column, unless few-shot training can learn them as names."""
    counts = Counter(number for example in rows.examples for number in rows.task.classes_of(example))
    single = [name for number, name in enumerate(rows.task.labels) if counts[number] == 1]
    are_names = allows_names and len(single) <= MOST_CLASSES and all(map(NAME.fullmatch, single))
    if len(single) > max(20, len(rows.examples) / 2) and not are_names:
        raise InputError(
            f"{rows.examples.source}: {len(single):,} of {len(rows.examples):,} rows have a label of their own, such "
            f"as {listed(single, 3)}. Check `label`. Use `task` regress for numbers, or `few_shot` for one row a class."
        )
