"""The Python API. Each name is imported when it is first used, so that importing this package does not load torch."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenization.errors import InputError, needs_full_install

if TYPE_CHECKING:
    from .checkpoints.export import export
    from .checkpoints.verify import verify
    from .finetuning.run import finetune
    from .inference.embedder import Embedder
    from .inference.masked_lm import MaskedLM
    from .inference.predictor import Predictor
    from .labelling.review import review
    from .pretraining.prepare import prepare, train_tokenizer
    from .pretraining.run import pretrain
    from .shrinking.run import shrink

__all__ = ["review", "finetune", "Predictor", "Embedder", "shrink", "pretrain", "MaskedLM"]
__all__ += ["train_tokenizer", "prepare", "export", "verify", "InputError"]
_HOMES = {
    "train_tokenizer": "pretraining.prepare",
    "prepare": "pretraining.prepare",
    "pretrain": "pretraining.run",
    "finetune": "finetuning.run",
    "review": "labelling.review",
    "shrink": "shrinking.run",
    "export": "checkpoints.export",
    "verify": "checkpoints.verify",
    "Predictor": "inference.predictor",
    "Embedder": "inference.embedder",
    "MaskedLM": "inference.masked_lm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_full_install(name):
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
