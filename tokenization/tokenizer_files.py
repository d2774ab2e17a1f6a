"""Loading and saving tokenizers."""

import json
from pathlib import Path

import xxhash
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from .errors import NO_ROOM, InputError, cause_like, first_line

# `AutoTokenizer` finds nothing in a folder without this file.
TOKENIZER_MARKER = "tokenizer_config.json"
CONTROL_ROLES = ("bos", "eos", "cls", "sep", "pad", "unk", "mask")


def load_tokenizer(name: str, **options: bool) -> PreTrainedTokenizerBase:
    check_folder_or_hub_name(name)
    find_file(name, TOKENIZER_MARKER)  # Transformers would go on without it if the Hub failed to send it.
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # `tokenizers` raises the bare class for a damaged file.
        raise InputError(
            f"Cannot load a tokenizer from {name}: {first_line(error)}. Give a tokenizer's or "
            "a model's folder, or a Hub name such as FacebookAI/roberta-base."
        ) from None
    # Given a model's folder with no tokenizer files, Transformers builds one of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 4:
        raise InputError(f"{name} holds no tokenizer files. Save the model's tokenizer there with save_pretrained.")
    missing = [role for role in ("cls", "sep", "pad", "mask") if getattr(tokenizer, f"{role}_token_id") is None]
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {name}, {type(tokenizer).__name__}, is written in Python, and this needs one "
            "from the `tokenizers` library. Use our model classes directly, with its own tokenizer."
        )
    if missing:
        raise InputError(
            f"{name} is not a RoBERTa tokenizer: it needs <s>, </s>, <pad> and <mask>. Train one, "
            "or use FacebookAI/roberta-base."
        )
    return tokenizer


def check_folder_or_hub_name(name: str) -> None:
    """Catch a mistyped path here, since the Hub's client would call it a badly formed repository name."""
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file. Give the folder that holds it.")
    if not path.is_dir() and (path.is_absolute() or name.startswith((".", "~")) or len(path.parts) > 2):
        raise InputError(f"{name}: no such folder. Check the path; a name on the Hub looks like owner/name.")


def find_file(name: str, file: str) -> Path | None:
    """A file of a folder or of a Hub repository. None only if it is known to be absent, and not if the Hub fails."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # HTTP, network and naming errors share no base class.
        if cause_like(NO_ROOM, error):
            raise
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
            return None
        is_unreachable = isinstance(error, LocalEntryNotFoundError)
        if is_unreachable and (is_offline_mode() or try_to_load_from_cache(name, file) is _CACHED_NO_EXIST):
            return None
        raise InputError(
            f"Cannot get {file} of {name} from the Hub: {first_line(cause)}. Check the name and "
            "try again, or set HF_HUB_OFFLINE=1 to use only what is cached."
        ) from None


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    settings = folder / TOKENIZER_MARKER  # Transformers 4 knows the generic class only by its older name.
    settings.write_bytes(settings.read_bytes().replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"'))
    if isinstance(tokenizer.backend_tokenizer.model, BPE):
        tokenizer.backend_tokenizer.model.save(str(folder))  # vocab.json and merges.txt, for older tools.


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """A hash that is equal for tokenizers that give text the same ids, whichever release saved them."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges")
    return xxhash.xxh3_128_hexdigest(json.dumps([sorted(tokenizer.get_vocab().items()), merges]).encode())


def literal_encoder(tokenizer: PreTrainedTokenizerBase, keeps_markers: bool = True) -> Tokenizer:
    """The tokenizer's backend, adding nothing, cutting nothing, and reading `<s>` or `<mask>` as text.

    Other special tokens, such as a marker `<e1>`, keep their one id if it `keeps_markers`.
    """
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    literal = {token["content"] for token in spec["added_tokens"] if token["special"]}
    literal |= set(tokenizer.all_special_tokens)
    if keeps_markers:
        controls = tuple(filter(None, (getattr(tokenizer, f"{role}_token") for role in CONTROL_ROLES)))
        literal = {token for token in literal if token.startswith(controls)}  # CamemBERT has <s>NOTUSED too.
    # SentencePiece models also have the special tokens as ordinary pieces. No piece can match a space.
    if spec["model"]["type"] == "Unigram":
        spec["model"]["vocab"] = [[f" {p}" if p in literal else p, score] for p, score in spec["model"]["vocab"]]
    for token in spec["added_tokens"]:
        token["special"] = token["content"] in literal
        if token["special"] and spec["model"]["type"] == "Unigram":
            token["content"] = f" {token['content']}"
    encoder = Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None, "post_processor": None}))
    encoder.encode_special_tokens = True
    return encoder
