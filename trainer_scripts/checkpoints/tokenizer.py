"""A model's tokenizer for inference, which takes Transformers only if nothing else can read it."""

from typing import Any

from tokenization.errors import needs_full_install
from tokenization.saved_tokenizer import SavedTokenizer, check_tokenizer, read_tokenizer

from .config import Config, families

AnyTokenizer = Any  # A `SavedTokenizer`, or one of Transformers', which has the same attributes.


def tokenizer_of(name: str, config: Config) -> SavedTokenizer:
    family = families.FAMILIES.get(config.model_type) or families.family_of(config)
    if tokenizer := read_tokenizer(name, getattr(config, "tokenizer_class", None) or family.tokenizer_class):
        check_tokenizer(name, tokenizer)
        return tokenizer
    with needs_full_install(f"The tokenizer of {name}, which is not saved as a tokenizer.json of a usual class,"):
        from tokenization.tokenizer_files import load_tokenizer

        from ..isolation import quiet
    with quiet():
        loaded = load_tokenizer(name)
    loaded.backend_tokenizer.no_truncation()
    loaded.backend_tokenizer.no_padding()
    return SavedTokenizer(**{field: getattr(loaded, field) for field in SavedTokenizer.__annotations__})
