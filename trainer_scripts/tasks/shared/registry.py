"""Which task a name or a fine-tuned model stands for."""

import importlib
from collections.abc import Callable

from tokenization.errors import InputError

from ...checkpoints.description import Description
from .. import TASK_NAMES
from .encoding import TextEncoder
from .task import Task


def task_named(name: str) -> type[Task]:
    if name not in TASK_NAMES:
        raise InputError(f"`task` is {name!r}. Choose from: {', '.join(TASK_NAMES)}.")
    module = importlib.import_module(f"..{name}", __package__)
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Task))
    return next(kind for kind in classes if kind.__module__ == module.__name__)


def tasks_that(has_ability: Callable[[type[Task]], bool]) -> str:
    """For a message, as in "the tasks choice and classify"."""
    names = [name for name in TASK_NAMES if has_ability(task_named(name))]
    return f"the tasks {', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else f"the task {names[0]}"


def load_task(model: Description) -> Task:
    """The task of a fine-tuned model."""
    stored = model.stored_task.get("task")
    kind = task_named(stored) if stored else _task_by_head(model)
    return kind.of_model(TextEncoder.of(model), model)


def _task_by_head(model: Description) -> type[Task]:
    """For a model whose config names no task."""
    fitting = [kind for kind in map(task_named, TASK_NAMES) if kind.head == model.head and kind.fits(model.config)]
    if not fitting:
        model.check_has_no_other_head()
        uses = "embed, score or fill masks" if model.head == "ForMaskedLM" else "embed"
        raise InputError(f"{model.name} is not fine-tuned for a task. Fine-tune it, or use it to {uses}.")
    return fitting[0]
