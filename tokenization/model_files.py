"""Finding the files of a model or a tokenizer, in a folder or on the Hub."""

import functools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from .errors import NO_ROOM, InputError, cause_like, first_line

# `from_pretrained` finds nothing in a folder without these.
MODEL_MARKER, TOKENIZER_MARKER = "config.json", "tokenizer_config.json"
# Fingerprints of what a model has trained on. They would confirm a guess at a row or a sentence, so they stay private.
TRAINING_ROWS_FILE, TRAINING_TEXT_FILE = "training_rows.npy", "training_text.npy"


class HubName(str):
    """The name of a repository on the Hub. All files that are read through one such object come from one commit."""

    revision: str | None

    def __new__(cls, name: str, revision: str | None = None) -> Self:
        self = super().__new__(cls, name)
        self.revision = revision
        return self

    @functools.cached_property
    def commit(self) -> str | None:
        """The commit that the `revision` stood for when it was first needed. None if it has no model or tokenizer."""
        markers = (_download(self, file, self.revision) for file in (MODEL_MARKER, TOKENIZER_MARKER))
        return next((marker.parent.name for marker in markers if marker), None)


def commit_of(name: str) -> str | None:
    """What to give Transformers' loaders as the `revision`. It is None for a folder."""
    if Path(name).is_dir():
        return None
    return (name if isinstance(name, HubName) else HubName(name)).commit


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
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    commit = commit_of(name) or getattr(name, "revision", None)
    cached = try_to_load_from_cache(name, file, revision=commit)
    if cached is _CACHED_NO_EXIST or (not cached and _is_known_to_lack(name, file, commit)):
        return None
    return Path(cached) if cached else _download(name, file, commit)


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


def _download(name: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download, is_offline_mode
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RevisionNotFoundError

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # HTTP, network and naming errors share no base class.
        if cause_like(NO_ROOM, error):
            raise
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        if isinstance(cause, RevisionNotFoundError):
            raise InputError(f"{name} has no commit, branch or tag {revision!r}. Check `revision`.") from None
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
            _cache_the_listing(name, revision)
            return None
        if isinstance(error, LocalEntryNotFoundError) and _is_known_to_lack(name, file, revision):
            return None
        if isinstance(error, LocalEntryNotFoundError) and is_offline_mode():
            raise _not_cached(name, file, revision) from None
        raise InputError(
            f"Cannot get {file} of {name}. It is no folder here, and the Hub gives: {first_line(cause)}. Check the "
            "name and the connection, and try again."
        ) from None


def _cache_the_listing(name: str, revision: str | None) -> None:
    """So that offline, the files that another command looks for are known to be absent too."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with suppress(Exception), disable_progress_bars():  # A mirror may serve files and no listing.
        snapshot_download(name, revision=revision, allow_patterns=[MODEL_MARKER, TOKENIZER_MARKER])


def _is_known_to_lack(name: str, file: str, revision: str | None) -> bool:
    """Whether the cache shows that the repository has no such file, and not only that it was never asked for."""
    from huggingface_hub import _CACHED_NO_EXIST, get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return file not in {entry.path for entry in get_cached_repo_tree(name, revision=revision)}
    except CachedRepoTreeNotFoundError:
        return try_to_load_from_cache(name, file, revision=revision) is _CACHED_NO_EXIST


def _not_cached(name: str, file: str, revision: str | None) -> InputError:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, MODEL_MARKER, revision=revision)
    if not isinstance(config, str):
        return InputError(
            f"{name} is no folder, and is not in the cache of downloads. Unset HF_HUB_OFFLINE to download it."
        )
    snapshot = Path(config).parent
    others = [folder for folder in snapshot.parent.iterdir() if folder != snapshot]
    latest = max(others, key=lambda folder: folder.stat().st_mtime, default=None)
    earlier = f", or give `revision` {latest.name} for the copy that was cached before" if latest else ""
    return InputError(
        f"The cache of downloads has no {file} of {name}, and its answers may depend on one. Run this "
        f"once without HF_HUB_OFFLINE{earlier}."
    )
