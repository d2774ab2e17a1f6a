"""Loading and saving Transformers' tokenizers, for training."""

import json
from pathlib import Path

import xxhash
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from .errors import InputError
from .model_files import TOKENIZER_MARKER, check_folder_or_hub_name, commit_of, find_file
from .saved_tokenizer import check_tokenizer, unreadable_tokenizer
from .words import add_prefix_space, keeps_marks


def load_tokenizer(name: str, **options: bool) -> PreTrainedTokenizerBase:
    check_folder_or_hub_name(name)
    find_file(name, TOKENIZER_MARKER)  # Transformers would go on without it if the Hub failed to send it.
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=commit_of(name), trust_remote_code=False, **options)
    except Exception as error:  # `tokenizers` raises the bare class for a damaged file.
        raise unreadable_tokenizer(name, error) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {name}, {type(tokenizer).__name__}, is written in Python, and this needs one "
            "from the `tokenizers` library. Use our model classes directly, with its own tokenizer."
        )
    check_tokenizer(name, tokenizer)
    if options.get("add_prefix_space"):  # The generic class does not apply it.
        add_prefix_space(tokenizer.backend_tokenizer)
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    settings = folder / TOKENIZER_MARKER  # Transformers 4 knows the generic class only by its older name.
    settings.write_bytes(settings.read_bytes().replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"'))
    # vocab.json and merges.txt are for older tools, which would split words as GPT-2 does.
    if isinstance(tokenizer.backend_tokenizer.model, BPE) and not keeps_marks(tokenizer.backend_tokenizer):
        tokenizer.backend_tokenizer.model.save(str(folder))


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """A hash that is equal for tokenizers that give text the same ids, whichever release saved them."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges")
    splitting = ["keeps marks"] if keeps_marks(tokenizer.backend_tokenizer) else []
    return xxhash.xxh3_128_hexdigest(json.dumps([sorted(tokenizer.get_vocab().items()), merges, *splitting]).encode())
