"""Which task a name or a fine-tuned model stands for."""

from argparse import Namespace

from transformers import PreTrainedConfig

from tokenization.errors import InputError
from tokenization.tables.columns import Columns

from .choice import Choice
from .classify import Classify
from .qa import QuestionAnswering
from .regress import Regress
from .tag import Tag
from .task import Task

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "qa": QuestionAnswering,
    "choice": Choice,
}


def task_of(name: str, head: str, config: PreTrainedConfig) -> type[Task]:
    if head == Regress.head and config.num_labels == 1:
        return Regress
    if head == Regress.head and config.problem_type == "regression":
        raise InputError(f"{name} predicts {config.num_labels} numbers, and this command takes one. Use it in Python.")
    for task in TASKS.values():
        if task.head == head:
            return task
    raise InputError(
        f"{name} is not fine-tuned for a task. Train it with `roberta-repro finetune`, or use it with `embed`, "
        "`score` or `fill-mask`."
    )


def column_flags(options: Namespace, task: Task) -> Columns:
    flags = Columns(options.text, options.text_pair, getattr(options, "label", None), options.choices)
    if flags.choices and not isinstance(task, Choice):
        raise InputError(f"--choices is for the task choice, and this is {task.name}. Leave it out.")
    if flags.text_pair and isinstance(task, Tag):
        raise InputError("--text-pair has no meaning for tagging. Leave it out.")
    if len(flags.label or []) > 1 and not isinstance(task, Classify):
        raise InputError(f"Several --label columns are for the task classify, and this is {task.name}. Give one.")
    return flags
