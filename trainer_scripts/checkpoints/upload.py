"""Uploading a finished model to the Hub.

`Trainer`'s own push sends whatever lies in the folder and replaces the model card. This sends a list.
"""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from tokenization.errors import InputError, first_line
from tokenization.model_files import TRAINING_ROWS_FILE, TRAINING_TEXT_FILE

from ..results import Result
from .card import CARD_FILE
from .usage import model_line


class UploadFailed(InputError):
    """The upload failed after training. The model is whole, and `result` is what the call would have returned."""

    result: Result


def check_can_upload(repository: str, fields: dict[str, Any]) -> str:
    """Return the repository's full name. Nothing is created.

    One that the token cannot write to is refused, and so is a public one unless a public upload was asked for.
    """
    token = fields.get("hub_token") or get_token()
    if not token:
        raise InputError(f"`push_to_hub` {repository} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    api, is_private = HfApi(token=token), None
    try:
        name = repository if "/" in repository else f"{api.whoami()['name']}/{repository}"
        try:
            is_private = bool(api.repo_info(name).private)
            api.auth_check(name, write=True)
        except RepositoryNotFoundError:
            _check_can_create(name, api.whoami())
    except Exception as error:  # HTTP, network and naming errors share no base class.
        raise InputError(
            f"Cannot write to {repository} on the Hub: {first_line(error)}. Check the name and that your token may "
            "write there, or leave `push_to_hub` out and add it once the run has finished."
        ) from None
    if is_private and _asks_for_public(fields):
        raise InputError(f"{name} is private, and a public upload was asked for. Make it public, or name another.")
    if is_private is False and not _asks_for_public(fields):
        raise InputError(
            f"{name} is public, so anyone could download the model. Make it private or name another, or give "
            "`hub_private_repo` false to publish it."
        )
    return name


def _asks_for_public(fields: dict[str, Any]) -> bool:
    return fields.get("hub_private_repo") is False


def _check_can_create(name: str, account: dict[str, Any]) -> None:
    owner = name.partition("/")[0]
    roles = {member["name"].casefold(): member.get("roleInOrg") for member in (account, *account.get("orgs", []))}
    if owner.casefold() not in roles:
        raise PermissionError(f"the token is {account['name']}'s, who is not in {owner}")
    if roles[owner.casefold()] in ("read", "no_access"):
        raise PermissionError(f"{account['name']} may only read in {owner}")
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise PermissionError("the token may only read")
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        writable = [scope["entity"].get("name", "") for scope in scopes if "repo.write" in scope["permissions"]]
        if owner.casefold() not in map(str.casefold, writable):
            raise PermissionError(f"the token's scopes do not let it create repositories under {owner}")


def upload(repository: str, folder: Path, files: list[str], fields: dict[str, Any]) -> str:
    """Send `files` in one commit, and return the repository's address. A new one is private by default."""
    api = HfApi(token=fields.get("hub_token"))
    try:
        name = check_can_upload(repository, fields)
        is_public = _asks_for_public(fields)
        if is_public:
            files = [file for file in files if file not in (TRAINING_ROWS_FILE, TRAINING_TEXT_FILE)]
        paths = [path for file in files for path in (folder / file, *(folder / file).glob("*")) if path.is_file()]
        contents: dict[str, Path | bytes] = {path.relative_to(folder).as_posix(): path for path in paths}
        if CARD_FILE in contents:
            # The card's example loads a local folder. On the Hub it should load the repository.
            card = (folder / CARD_FILE).read_text(encoding="utf-8")
            contents[CARD_FILE] = re.sub(r"(?m)^name = .*$", lambda _: model_line(name), card, count=1).encode()
        operations = [CommitOperationAdd(file, content) for file, content in contents.items()]
        api.create_repo(name, private=not is_public, exist_ok=True)
        api.create_commit(name, operations, commit_message="Upload the model trained with roberta-repro")
    except Exception as error:
        raise UploadFailed(
            f"The upload to {repository} failed: {first_line(error)}. The model is whole in {folder}. Run "
            "the same call again to retry the upload; it will not train again."
        ) from None
    return f"{api.endpoint}/{name}"
