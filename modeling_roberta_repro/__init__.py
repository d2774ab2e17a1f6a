"""RoBERTa as a Transformers plugin. Importing it registers the model type `roberta-repro`."""

from . import auto, native
from .auto import use_for_roberta
from .configuration import RobertaReproConfig
from .masking import DataCollatorForDynamicMasking
from .modeling import (
    RobertaReproForMaskedLM,
    RobertaReproForMultipleChoice,
    RobertaReproForQuestionAnswering,
    RobertaReproForSequenceClassification,
    RobertaReproForTokenClassification,
    RobertaReproModel,
)

__all__ = [
    "DataCollatorForDynamicMasking",
    "RobertaReproConfig",
    "RobertaReproForMaskedLM",
    "RobertaReproForMultipleChoice",
    "RobertaReproForQuestionAnswering",
    "RobertaReproForSequenceClassification",
    "RobertaReproForTokenClassification",
    "RobertaReproModel",
    "use_for_roberta",
]

auto.register()
native.register()
