"""Which task a name or a fine-tuned model stands for."""

from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config, saved_head
from .choice import Choice
from .classify import Classify
from .encoding import TextEncoder
from .qa import QuestionAnswering
from .regress import Regress
from .tag import Tag
from .task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, Regress, Tag, QuestionAnswering, Choice)}


def load_task(name: str) -> Task:
    config, head = load_config(name), saved_head(name)
    kind = next((task for task in TASKS.values() if task.head == head), None)
    if kind is None:
        raise InputError(f"{name} is not fine-tuned for a task. Fine-tune it, or use it to embed, score or fill masks.")
    if kind is Classify and config.num_labels == 1:
        kind = Regress
    elif kind is Classify and config.problem_type == "regression":
        raise InputError(f"{name} predicts {config.num_labels} numbers, not one. Use it through the model's own class.")
    return kind.of_model(TextEncoder(load_tokenizer(name), config), config, name)
