"""Which task a name or a fine-tuned model stands for."""

from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ...checkpoints.loading import load_config, saved_head
from ...checkpoints.provenance import finetuned_under
from ...checkpoints.sentence_modules import text_settings
from ..choice import Choice
from ..classify import Classify
from ..qa import QuestionAnswering
from ..regress import Regress
from ..tag import Tag
from .encoding import TextEncoder
from .task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, Regress, Tag, QuestionAnswering, Choice)}


def load_task(name: str, as_of: int | None = None) -> Task:
    """`as_of` is an earlier format version, for a stored run that has to read its texts as it did then."""
    config, head = load_config(name), saved_head(name)
    kind = next((task for task in TASKS.values() if task.head == head), None)
    if kind is None:
        raise InputError(f"{name} is not fine-tuned for a task. Fine-tune it, or use it to embed, score or fill masks.")
    if kind is Classify and config.num_labels == 1:
        kind = Regress
    elif kind is Classify and config.problem_type == "regression":
        raise InputError(f"{name} predicts {config.num_labels} numbers, not one. Use it through the model's own class.")
    version = finetuned_under(name, config)
    settings = text_settings(name) if version is None and not as_of else None
    encoder = TextEncoder(load_tokenizer(name), config, settings, as_of or version)
    return kind.of_model(encoder, config, name)
