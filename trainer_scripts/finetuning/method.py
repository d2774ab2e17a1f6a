"""The choice between few-shot and full training. Unless the user has made it, the model and the rows decide."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from tokenization.errors import InputError

from ..checkpoints.description import Description
from ..settings import FinetuneSettings
from ..tasks.shared.registry import tasks_that
from ..tasks.shared.task import Task
from .recipes import FinetuningRecipe, recipe_for

# A masked-LM model takes no more rows than this. An embedder takes any number, unless the classes are more than that.
MOST_FEW_SHOT_ROWS, MOST_FEW_SHOT_CLASSES = 5000, 1000
SHORTEST_TEMPLATED_INPUT = 32  # In tokens. A template would take too much of a shorter one.

Reading = Literal["mask", "mean", "cls"]


@dataclass(frozen=True)
class Method:
    """What is known before the rows are read."""

    model: str
    few_shot: bool | None  # None leaves it to the rows.
    is_asked_for: bool
    reading: Reading | None  # Where few-shot can read this model: at a template's mask, or as the embedder pools.
    recipe: FinetuningRecipe

    @classmethod
    def of(
        cls,
        settings: FinetuneSettings,
        fields: dict[str, Any],
        task: type[Task],
        model: Description,
        stored: bool | None,
    ) -> Self:
        """`stored` is the choice of the run that is being resumed, if one is."""
        reading, few_shot = _reading_of(model), stored
        able = tasks_that(lambda kind: kind.classifies_texts)
        obstacles = {
            f"is for {able}. Leave it out": not task.classifies_texts,
            "trains whole layers. Leave out `lora`": settings.lora,
            "keeps its last step. Leave out `metric_for_best_model`": "metric_for_best_model" in fields,
            f"needs a sentence embedder or a masked-LM head, and {settings.model} has neither. Start from one such as "
            "sentence-transformers/all-MiniLM-L6-v2 or FacebookAI/roberta-base": reading is None,
        }
        obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
        if asked := settings.asks_for_few_shot():
            few_shot = True
            if obstacle:
                raise InputError(f"{asked} {obstacle}.")
        elif obstacle or settings.few_shot is False:
            few_shot = False
        if settings.template and reading != "mask":
            raise InputError(f"`template` is for a masked-LM model, and {settings.model} is an embedder. Leave it out.")
        return cls(settings.model, few_shot, bool(asked), reading, recipe_for(model.config))

    def is_few_shot(self, task: Task, rows: int, keeps_head: bool) -> bool:
        """The choice, for a `task` that has read so many training rows."""
        if rows > MOST_FEW_SHOT_ROWS and (self.reading == "mask" or len(task.labels) > MOST_FEW_SHOT_CLASSES):
            return self._cannot(f"takes {MOST_FEW_SHOT_ROWS:,} rows, and there are {rows:,}")
        if self.reading != "mask" and task.needs_pairs():
            return self._cannot(f"reads pairs through a masked-LM head, and {self.model} is an embedder")
        if self.few_shot is not None:
            return self.few_shot
        if keeps_head:
            return False
        if self.reading != "mask":
            return True
        has_room = task.encoder.max_length >= SHORTEST_TEMPLATED_INPUT
        return self.recipe.gains_from_templates and has_room and self.recipe.are_few(rows, len(task.labels))

    def _cannot(self, reason: str) -> bool:
        if self.is_asked_for:
            raise InputError(f"`few_shot` {reason}. Leave it out, with any `template` and `label_words`.")
        return False


def _reading_of(model: Description) -> Reading | None:
    if model.poolings:
        return "cls" if model.poolings == ["cls"] else "mean"
    return "mask" if model.has_language_head else None
