"""What a CORPUS argument names: files, folders, globs or a Hub data set."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from ..errors import InputError, first_line
from ..folders import MARK, PARTIAL
from ..tables.lines import COMPRESSION_SUFFIXES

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
PREPARED_RECORD = "prepared.json"
# A folder that holds one of these is a model, a tokenizer or prepared data.
OUTPUT_MARKS: tuple[str, ...] = (PREPARED_RECORD, "tokenizer_config.json", "_work/run.json", "_work/finetune.json")
OUTPUT_MARKS += (f"_work/scratch/{MARK}", f"{PARTIAL}/{MARK}", "_work/lock", f"{PARTIAL}/lock")


@dataclass(frozen=True)
class FileSource:
    path: Path
    found_in_folder: bool

    def __str__(self) -> str:
        return str(self.path)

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
    format = "Hub data set"

    def __str__(self) -> str:
        return self.name


Source = FileSource | HubSource


@dataclass
class Corpus:
    names: list[str] = field(default_factory=list)  # Safe to publish: no folders, only last components.
    sources: list[Source] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def digest(self) -> str:
        """Identifies the content, wherever it lies and whatever it is called."""
        digest = xxhash.xxh3_128()
        for source in self.sources:
            if isinstance(source, HubSource):
                for rows in source.dataset.with_format("arrow").iter(256):
                    digest.update(ascii(rows.to_pydict()).encode())
            else:
                with source.path.open("rb") as stream:
                    while chunk := stream.read(1 << 22):
                        digest.update(chunk)
            digest.update(b"\0")
        return digest.hexdigest()


def find_corpus(arguments: Sequence[str]) -> Corpus:
    """Sources in the order given, and within a folder or a glob in the order of their names."""
    corpus, seen = Corpus(), set[Path]()
    for argument in arguments:
        path = Path(argument).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        corpus.names.append(path.resolve().name if matches else argument)
        if not matches:
            corpus.sources.append(source := load_from_hub(argument, ["train"]))
            corpus.skipped += [f"{argument}: the {name} split" for name in source.other_splits if "@" not in argument]
        elif (path / PREPARED_RECORD).exists():
            raise InputError(f"{path} is prepared data, which only `pretrain` takes, and alone. Name the text instead.")
        for match in matches:
            for file in _files_under(match, corpus.skipped, seen):
                corpus.sources.append(FileSource(file, found_in_folder=file != path))
    if not corpus.sources:
        reason = f" ({corpus.skipped[0]})" if corpus.skipped else ""
        raise InputError(f"{', '.join(arguments)}: no files to read{reason}. Name the files that hold your text.")
    return corpus


def _files_under(path: Path, skipped: list[str], seen: set[Path]) -> Iterator[Path]:
    if (resolved := path.resolve()) in seen:
        return
    seen.add(resolved)
    if not path.is_dir():
        check_readable(path)
        yield path
        return
    for entry in sorted(path.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            skipped.append(f"{entry}: hidden")
        elif entry.is_dir() and any((entry / mark).exists() for mark in OUTPUT_MARKS):
            skipped.append(f"{entry}: a model, a tokenizer or prepared data")
        else:
            yield from _files_under(entry, skipped, seen)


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
