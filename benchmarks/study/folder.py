"""Where a study keeps its blocks and its finished runs, so that the same command resumes it."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenization.bpe import train_tokenizer
from tokenization.errors import InputError
from tokenization.packing import Packing
from trainer_scripts.corpus.prepared import Prepared, is_prepared, load_prepared, write_prepared
from trainer_scripts.corpus.sources import PREPARED_RECORD, find_corpus
from trainer_scripts.corpus.split import TrainingText
from trainer_scripts.corpus.text import CorpusOptions, read_corpus
from trainer_scripts.files.folders import new_folder, read_record, scratch_beside, write_record

FORMAT_VERSION = 1


class StudyFolder:
    def __init__(self, path: Path, corpus: Sequence[str], settings: dict[str, Any]) -> None:
        self.path, self.corpus, self.file = path, find_corpus(list(corpus)), path / "study.json"
        asked = {"corpus": self.corpus.digest(), **settings}
        if not self.file.exists():
            with new_folder(path, self.file.name) as staging:
                write_record(staging / self.file.name, FORMAT_VERSION, {"asked": asked, "results": {}})
        self.record = read_record(self.file, FORMAT_VERSION)
        stored = self.record["asked"]
        if differences := [_as_typed(name, stored.get(name)) for name in asked if asked[name] != stored.get(name)]:
            raise InputError(f"{path} holds a study with {', '.join(differences)}. Ask for that, or change --out.")

    def once(self, name: str, work: Callable[..., Any], *arguments: Any) -> Any:
        """`work(*arguments)`, or what it gave when the command ran before."""
        if name not in self.record["results"]:
            self.record["results"][name] = work(*arguments)
            write_record(self.file, FORMAT_VERSION, self.record)
        return self.record["results"][name]

    def blocks(self, vocab_size: int, max_length: int, packings: Sequence[Packing]) -> dict[str, Prepared]:
        """All packings share a tokenizer, and hold out the same text."""
        if missing := [packing for packing in packings if not is_prepared(self.path / packing)]:
            with scratch_beside(self.path / "text") as scratch:
                text = read_corpus(self.corpus, CorpusOptions(), scratch)
                tokenizer = train_tokenizer(TrainingText(text), vocab_size)
                for packing in missing:
                    with new_folder(self.path / packing, PREPARED_RECORD) as staging, scratch_beside(staging) as own:
                        write_prepared(text, tokenizer, max_length, packing, staging, own)
        return {packing: load_prepared(self.path / packing) for packing in packings}


def _as_typed(name: str, value: Any) -> str:
    if name == "corpus":
        return "another corpus"
    flag = f"--{name.replace('_', '-')}"
    return f"no {flag}" if value is None else f"{flag} {value}"


def add_corpus_and_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", nargs="+", metavar="CORPUS", help="text, as `roberta-repro pretrain` takes it")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for results; the same one resumes")


def run_resumably(main: Callable[[], None]) -> None:
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again to resume.")
