"""Which task a name or a fine-tuned model stands for."""

import importlib
from collections.abc import Callable

from tokenization.errors import InputError

from ...checkpoints.config import FINETUNING, Config, read_config
from ...checkpoints.heads import head_of
from ...checkpoints.provenance import finetuned_under
from ...checkpoints.sentence_modules import text_settings
from ...checkpoints.tokenizer import tokenizer_of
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
    return f"the task{'s' if len(names) > 1 else ''} {' and '.join(names)}"


def load_task(name: str, as_of: int | None = None, config: Config = None) -> Task:
    """The task of a fine-tuned model. `as_of` is an earlier format version, for a run that was stored under that."""
    config = config or read_config(name)
    version = finetuned_under(name, config)
    stored_name = getattr(config, FINETUNING)["task"] if version and "task" in getattr(config, FINETUNING) else None
    kind = task_named(stored_name) if stored_name else _task_by_head(name, config)
    settings = text_settings(name) if version is None and not as_of else None
    return kind.of_model(TextEncoder(tokenizer_of(name, config), config, settings, as_of or version), config, name)


def _task_by_head(name: str, config: Config) -> type[Task]:
    """For a model whose config names no task. Of tasks that share a head, the most general is taken."""
    head = head_of(name, config)
    fitting = [kind for kind in map(task_named, TASK_NAMES) if kind.head == head and kind.fits(config)]
    if not fitting:
        raise InputError(f"{name} is not fine-tuned for a task. Fine-tune it, or use it to embed, score or fill masks.")
    return min(fitting, key=lambda kind: len(kind.__mro__))
