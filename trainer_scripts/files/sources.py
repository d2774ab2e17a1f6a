"""Where rows come from: a file, or a data set on the Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenization.errors import InputError, first_line, needs_full_install

from .lines import COMPRESSION_SUFFIXES

if TYPE_CHECKING:
    import datasets

FORMATS = {
    ".txt": "text",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    ".tab": "TSV",
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".xlsx": "Excel",
    ".xlsm": "Excel",
}
TASK_SUFFIXES = (".conll", ".conllu")


@dataclass(frozen=True)
class FileSource:
    path: Path
    found_in_folder: bool
    part: str | None = None  # A workbook's sheet, or a JSON file's split.

    def __str__(self) -> str:
        return f"{self.path}@{self.part}" if self.part else str(self.path)

    @property
    def format(self) -> str:
        name = Path(self.path.name.lower())
        if name.suffix in COMPRESSION_SUFFIXES:
            name = name.with_suffix("")
        return FORMATS.get(name.suffix, "text")


@dataclass(frozen=True)
class HubSource:
    name: str
    dataset: "datasets.Dataset"
    split: str
    other_splits: list[str]
    format: str = "Hub data set"

    def __str__(self) -> str:
        return self.name


def path_and_part(argument: str) -> tuple[Path, str | None]:
    """Takes `book.xlsx@SHEET` and `file.json@SPLIT` apart."""
    path, named = Path(argument).expanduser(), re.fullmatch(r"(?i)(.*\.(?:xls[xm]|json(?:\.\w+)?))@(.+)", argument)
    return (Path(named[1]).expanduser(), named[2]) if named and not os.path.lexists(path) else (path, None)


def check_readable(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is a pipe, a device or a broken link. Save the text to an ordinary file.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path} cannot be read: permission denied. Change its permissions, or leave it out.")


def load_from_hub(argument: str, preferred: Sequence[str]) -> HubSource:
    """Download one split of `owner/name[:configuration][@split]`."""
    named = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::([^@]+))?(?:@(.+))?", argument)
    path = Path(argument.partition("@")[0])
    if not named or path.parent.is_dir() or path.suffix.lower() in (*FORMATS, *COMPRESSION_SUFFIXES, *TASK_SUFFIXES):
        raise InputError(f"{argument}: no such file or folder. Check the path; a Hub data set is named owner/name.")
    with needs_full_install(f"{argument} is no file, and a data set from the Hub"):
        import datasets

    name, configuration, split = named.groups()
    try:
        builder = datasets.load_dataset_builder(name, configuration)
        files = builder.config.data_files  # None offline, where the library's cache serves what it has.
        splits = list(map(str, files or builder.info.splits))
        wanted = [split] if split else [*preferred, *(splits if len(splits) == 1 else [])]
        if (split := next((x for x in wanted if x in splits), None)) is None:
            whole = argument.partition("@")[0]
            raise InputError(f"{whole} has the splits {', '.join(splits)}. Name one, as in {whole}@{splits[0]}.")
        # Given only a split's name, the library downloads them all.
        alone = {"data_files": {split: list(files[split])}, "features": builder.info.features} if files else {}
        dataset = datasets.load_dataset(name, configuration, split=split, verification_mode="no_checks", **alone)
    except InputError:
        raise
    except Exception as error:  # The library raises a dozen unrelated types.
        cause = " ".join(str(error).split("Example of usage")[0].split())[:400].rstrip(".") or first_line(error)
        raise InputError(
            f"{argument} is not a file or folder, and loading it from the Hub failed: {cause}. Check the name "
            "(owner/name[:configuration][@split]), and run `hf auth login` for a private data set."
        ) from None
    return HubSource(argument, dataset, split, [x for x in splits if x != split])
