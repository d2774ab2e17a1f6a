"""From a corpus to a tokenizer, and to blocks."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tokenization import bpe
from tokenization.fitting import fit_tokenizer
from tokenization.model_files import TOKENIZER_MARKER
from tokenization.nfc import reading_nfc
from tokenization.saved_tokenizer import check_has_mask
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer

from ..corpus.prepared import write_prepared
from ..corpus.sources import PREPARED_RECORD, Corpus, corpus_arguments, find_corpus
from ..corpus.split import TrainingText
from ..corpus.text import CorpusOptions, CorpusText, read_corpus
from ..declarations import takes
from ..files.folders import new_folder, scratch_beside
from ..files.progress import dataset_bars, shows_bars
from ..isolation import quiet
from ..results import Result
from ..settings import CorpusSettings, PrepareSettings, TokenizerSettings
from .plan import Plan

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
@takes(TokenizerSettings)
def train_tokenizer(settings: TokenizerSettings) -> TokenizerReport:
    """Train a byte-level BPE tokenizer, or extend one."""
    base, folder = load_tokenizer(settings.extend) if settings.extend else None, Path(settings.out)
    most_tokens = len(base) + bpe.DEFAULT_NEW_TOKENS if base else bpe.OFFICIAL_VOCAB_SIZE
    bpe.check_vocab_size(settings.vocab_size or most_tokens, base)
    corpus = find_corpus(corpus_arguments(settings.corpus), settings.text)
    with new_folder(folder, TOKENIZER_MARKER) as staging, opened(corpus, settings, staging) as (text, _):
        tokenizer, fit = learn_tokenizer(text, settings.vocab_size, most_tokens, base)
        if base:
            fit["tokens_per_word_before"] = bpe.describe_fit(base, text)["tokens_per_word"]
        save_tokenizer(tokenizer, staging)
    return TokenizerReport(**text.report, **fit, out=str(folder))


@quiet()
@takes(PrepareSettings)
def prepare(settings: PrepareSettings) -> PreparedReport:
    """Tokenize a corpus and pack it into blocks, which `pretrain` takes in place of the text."""
    tokenizer, folder = reading_nfc(load_tokenizer(settings.tokenizer)), Path(settings.out)
    check_has_mask(tokenizer)
    corpus = find_corpus(corpus_arguments(settings.corpus), settings.text)
    with new_folder(folder, PREPARED_RECORD) as staging, opened(corpus, settings, staging) as (text, scratch):
        report = write_prepared(text, tokenizer, settings.max_length, settings.packing or "full", staging, scratch)
    return PreparedReport(**report, out=str(folder))


@contextmanager
def opened(
    corpus: Corpus, settings: CorpusSettings | Plan, staging: Path, nfc: bool = True
) -> Iterator[tuple[CorpusText, Path]]:
    """Read a corpus. Yields its text, and a folder for intermediate files."""
    options = CorpusOptions(settings.text, settings.encoding, settings.document, nfc)
    with (
        scratch_beside(staging) as scratch,
        dataset_bars(shows_bars()),
        closing(read_corpus(corpus, options, scratch)) as text,
    ):
        yield text, scratch


def text_for_vocabulary(text: CorpusText, doing: str) -> TrainingText:
    """Leave the held-out text out, and say how much that is."""
    seen = TrainingText(text)
    log.info(f"{doing} {len(seen):,} characters. The other {len(text) - len(seen):,} are held out.")
    return seen


def learn_tokenizer(
    text: CorpusText, given_size: int | None, most_tokens: int, base: PreTrainedTokenizerBase | None = None
) -> tuple[PreTrainedTokenizerBase, dict[str, Any]]:
    """Unless a size is given, a new vocabulary has up to `most_tokens`, but only those that the text uses enough."""
    size = given_size or most_tokens
    seen = text_for_vocabulary(text, f"Learning a vocabulary of up to {size:,} from")
    if base:
        tokenizer = bpe.extend_tokenizer(base, seen, size)
    else:
        tokenizer = bpe.train_tokenizer(seen, size, fewest_uses=bpe.FEWEST_USES if given_size else bpe.ENOUGH_USES)
    fit = bpe.describe_fit(tokenizer, text)
    for warning in fit["warnings"]:
        log.warning(warning)
    return tokenizer, fit


def fitted_tokenizer(base: PreTrainedTokenizerBase, text: CorpusText, scratch: Path) -> PreTrainedTokenizerBase:
    fitted = fit_tokenizer(base, text_for_vocabulary(text, "Fitting the vocabulary to"), scratch)
    new = len(fitted.get_vocab().keys() - base.get_vocab().keys())
    before, after = (bpe.describe_fit(tokenizer, text)["tokens_per_word"] for tokenizer in (base, fitted))
    log.info(
        f"Kept {len(fitted) - new:,} of {len(base):,} tokens, and added {new:,}. "
        f"A word now takes {after:.2f} tokens, where it took {before:.2f}."
    )
    return fitted
