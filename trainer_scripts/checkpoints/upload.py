"""Uploading a finished model to the Hub.

`Trainer`'s own push sends whatever lies in the folder and replaces the model card. This sends a list.
"""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from tokenization.errors import InputError, first_line

from ..results import Result
from .card import CARD_FILE, model_line


class UploadFailed(InputError):
    """The model is whole, and `result` holds what the call would have returned."""

    result: Result


def check_can_upload(repository: str, fields: dict[str, Any]) -> str:
    """Returns the repository's full name. Nothing is created."""
    token = fields.get("hub_token") or get_token()
    if not token:
        raise InputError(f"`push_to_hub` {repository} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    api, is_public = HfApi(token=token), False
    try:
        name = repository if "/" in repository else f"{api.whoami()['name']}/{repository}"
        try:
            is_public = not api.repo_info(name).private
            api.auth_check(name, write=True)
        except RepositoryNotFoundError:
            _check_can_create(name, api.whoami())
    except Exception as error:  # HTTP, network and naming errors share no base class.
        raise InputError(
            f"Cannot write to {repository} on the Hub: {first_line(error)}. Check the name and that your token may "
            "write there, or leave `push_to_hub` out and add it once the run has finished."
        ) from None
    if is_public and fields.get("hub_private_repo"):
        raise InputError(f"{name} is public, and a private upload was asked for. Make it private, or name another.")
    return name


def _check_can_create(name: str, account: dict[str, Any]) -> None:
    owners = [owner["name"].casefold() for owner in (account, *account.get("orgs", []))]
    if name.partition("/")[0].casefold() not in owners:
        raise PermissionError(f"the token is {account['name']}'s, who is not in {name.partition('/')[0]}")
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PermissionError("the token may only read")


def upload(repository: str, folder: Path, files: list[str], fields: dict[str, Any]) -> str:
    """Send `files` in one commit, and return the repository's address."""
    api = HfApi(token=fields.get("hub_token"))
    try:
        name = check_can_upload(repository, fields)
        paths = [path for file in files for path in (folder / file, *(folder / file).glob("*")) if path.is_file()]
        contents: dict[str, Path | bytes] = {path.relative_to(folder).as_posix(): path for path in paths}
        if CARD_FILE in contents:
            # The card's example loads a local folder. On the Hub it should load the repository.
            card = (folder / CARD_FILE).read_text(encoding="utf-8")
            contents[CARD_FILE] = re.sub(r"(?m)^name = .*$", lambda _: model_line(name), card, count=1).encode()
        operations = [CommitOperationAdd(file, content) for file, content in contents.items()]
        api.create_repo(name, private=fields.get("hub_private_repo"), exist_ok=True)
        api.create_commit(name, operations, commit_message="Upload the model trained with roberta-repro")
    except Exception as error:
        raise UploadFailed(
            f"The upload to {repository} failed: {first_line(error)}. The model is whole in {folder}. Run "
            "the same call again to retry the upload; it will not train again."
        ) from None
    return f"{api.endpoint}/{name}"
