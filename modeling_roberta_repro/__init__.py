"""RoBERTa as a Transformers plugin. Importing it registers the model type `roberta-repro`."""

from .collator import DataCollatorForDynamicMasking
from .configuration import RobertaReproConfig
from .hub import register as _register
from .hub import use_for_roberta
from .modeling import (
    RobertaReproForMaskedLM,
    RobertaReproForMultipleChoice,
    RobertaReproForQuestionAnswering,
    RobertaReproForSequenceClassification,
    RobertaReproForTokenClassification,
    RobertaReproModel,
)
from .native import register as _register_native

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

_register()
_register_native()
