"""From a corpus to a tokenizer, and to blocks."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tokenization import bpe
from tokenization.tokenizer_files import TOKENIZER_MARKER, load_tokenizer, save_tokenizer

from ..corpus.prepared import write_prepared
from ..corpus.sources import PREPARED_RECORD, Corpus, corpus_arguments, find_corpus
from ..corpus.text import CorpusText, Reading, read_corpus
from ..files.folders import new_folder, scratch_beside
from ..files.in_memory import Rows
from ..files.progress import dataset_bars, shows_bars
from ..isolation import quiet
from ..results import Result
from ..settings import Place, gathered, place, setting

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CorpusReport(Result):
    corpus: list[str]
    hub_datasets: list[str]
    assumed: list[str]
    skipped: list[str]
    documents: int


@dataclass(frozen=True, kw_only=True)
class TokenizerReport(CorpusReport):
    vocab_size: int
    tokens_per_word: float
    characters_per_token: float
    warnings: list[str]
    tokens_per_word_before: float | None = None
    out: str


@dataclass(frozen=True, kw_only=True)
class PreparedReport(CorpusReport):
    packing: str
    max_length: int
    tokens: int
    blocks: int
    train_blocks: int
    validation_blocks: int
    fill: float
    digest: str
    out: str


@quiet()
def train_tokenizer(
    *corpus: Rows,
    out: Place,
    vocab_size: int | None = None,
    extend: Place | None = None,
    text: str | None = None,
    encoding: str | None = None,
    document: str | None = None,
) -> TokenizerReport:
    """Learn a byte-level BPE tokenizer into a new folder, or `extend` one and keep its ids."""
    reading, folder = gathered(Reading, locals()), Path(place("out", out))
    base = load_tokenizer(place("extend", extend)) if extend else None
    usual_size = len(base) + bpe.DEFAULT_NEW_TOKENS if base else bpe.OFFICIAL_VOCAB_SIZE
    bpe.check_vocab_size(size := setting("vocab_size", vocab_size) or usual_size, base)
    sources = find_corpus(corpus_arguments(corpus), reading.text)
    with new_folder(folder, TOKENIZER_MARKER) as staging, opened(sources, reading, staging) as (read, _):
        tokenizer, fit = learn_tokenizer(read, size, base)
        if base:
            fit["tokens_per_word_before"] = bpe.describe_fit(base, read)["tokens_per_word"]
        save_tokenizer(tokenizer, staging)
    return TokenizerReport(**read.report, **fit, out=str(folder))


@quiet()
def prepare(
    *corpus: Rows,
    tokenizer: Place,
    out: Place,
    packing: str | None = None,
    max_length: int | None = None,
    text: str | None = None,
    encoding: str | None = None,
    document: str | None = None,
) -> PreparedReport:
    """Tokenize a corpus and pack it into blocks, in a new folder that `pretrain` takes."""
    reading, folder, loaded = (
        gathered(Reading, locals()),
        Path(place("out", out)),
        load_tokenizer(place("tokenizer", tokenizer)),
    )
    length, layout = setting("max_length", max_length) or 512, setting("packing", packing or "full")
    sources = find_corpus(corpus_arguments(corpus), reading.text)
    with new_folder(folder, PREPARED_RECORD) as staging, opened(sources, reading, staging) as (read, scratch):
        return PreparedReport(**write_prepared(read, loaded, length, layout, staging, scratch), out=str(folder))


@contextmanager
def opened(corpus: Corpus, reading: Reading, staging: Path) -> Iterator[tuple[CorpusText, Path]]:
    """The text, and room for intermediate files."""
    with (
        scratch_beside(staging) as scratch,
        dataset_bars(shows_bars()),
        closing(read_corpus(corpus, reading, scratch)) as text,
    ):
        yield text, scratch


def learn_tokenizer(
    text: CorpusText, vocab_size: int, base: PreTrainedTokenizerBase | None = None
) -> tuple[PreTrainedTokenizerBase, dict[str, Any]]:
    log.info(f"Learning a vocabulary of {vocab_size:,} from {len(text):,} characters.")
    tokenizer = bpe.extend_tokenizer(base, text, vocab_size) if base else bpe.train_tokenizer(text, vocab_size)
    fit = bpe.describe_fit(tokenizer, text)
    if len(tokenizer) < vocab_size:
        fit["warnings"].append(
            f"The corpus ran out of pairs to merge at {len(tokenizer):,} of {vocab_size:,} entries, so its rarest "
            "words became tokens. Use more text, or a smaller `vocab_size`."
        )
    for warning in fit["warnings"]:
        log.warning(warning)
    return tokenizer, fit
