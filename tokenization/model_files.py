"""Finding the files of a model or a tokenizer, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any

from .errors import NO_ROOM, InputError, cause_like, first_line

# `from_pretrained` finds nothing in a folder without these.
MODEL_MARKER, TOKENIZER_MARKER = "config.json", "tokenizer_config.json"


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
    return _from_hub(name, file)


def read_json(name: str, file: str, kind: type = dict) -> Any:
    """The contents of a JSON file, which are of this `kind`. An absent file is taken as empty."""
    try:
        contents = json.loads(found.read_bytes()) if (found := find_file(name, file)) else kind()
    except (ValueError, RecursionError) as error:
        raise damaged(name, file, first_line(error)) from None
    if not isinstance(contents, kind):
        raise damaged(name, file, f"it holds no JSON {'object' if kind is dict else 'list'}")
    return contents


def damaged(name: str, file: str, cause: str) -> InputError:
    return InputError(f"Cannot load {name}: {file} is damaged ({cause}). Copy or download it again.")


def _from_hub(name: str, file: str) -> Path | None:
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, is_offline_mode, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    cached = None
    try:
        # A model's config is read first, and asking for it moves the cache to the newest revision. So the other files
        # need no request if the cache knows of them.
        cached = try_to_load_from_cache(name, file)
        if cached is None or file == MODEL_MARKER:
            return Path(hf_hub_download(name, file))
        return None if cached is _CACHED_NO_EXIST else Path(cached)
    except Exception as error:  # HTTP, network and naming errors share no base class.
        if cause_like(NO_ROOM, error):
            raise
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
            return None
        if isinstance(error, LocalEntryNotFoundError) and is_offline_mode() and file == MODEL_MARKER:
            raise InputError(
                f"{name} is no folder, and is not in the cache of downloads. Unset HF_HUB_OFFLINE to download it."
            ) from None
        if isinstance(error, LocalEntryNotFoundError) and (is_offline_mode() or cached is _CACHED_NO_EXIST):
            return None
        raise InputError(
            f"Cannot get {file} of {name} from the Hub: {first_line(cause)}. Check the name and "
            "try again, or set HF_HUB_OFFLINE=1 to use only what is cached."
        ) from None


# Fingerprints of what a model has trained on. They would confirm a guess at a row or a sentence, so they stay private.
TRAINING_TEXT_FILE = "training_text.npy"
TRAINING_ROWS_FILE = "training_rows.npy"
