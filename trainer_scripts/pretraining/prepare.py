"""The `tokenizer` and `prepare` commands."""

import shlex
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tokenization import bpe
from tokenization.corpus.prepared import write_prepared
from tokenization.corpus.sources import PREPARED_RECORD, find_corpus
from tokenization.corpus.text import CorpusText, Reading, read_corpus
from tokenization.folders import new_folder, scratch_beside
from tokenization.tokenizer_files import TOKENIZER_MARKER, load_tokenizer, save_tokenizer

from ..results import Result, say


def reading_from(options: Namespace) -> Reading:
    return Reading(options.text, options.encoding, options.document or "file")


def run_tokenizer(options: Namespace) -> Result:
    base = load_tokenizer(options.extend) if options.extend else None
    vocab_size = options.vocab_size or (len(base) + bpe.DEFAULT_NEW_TOKENS if base else bpe.OFFICIAL_VOCAB_SIZE)
    bpe.check_vocab_size(vocab_size, base)
    corpus = find_corpus(options.corpus)
    with (
        new_folder(options.out, TOKENIZER_MARKER) as staging,
        scratch_beside(staging) as scratch,
        closing(read_corpus(corpus, reading_from(options), scratch)) as text,
    ):
        tokenizer, fit = learn_tokenizer(text, vocab_size, base)
        if base:
            fit["tokens_per_word_before"] = bpe.describe_fit(base, text)["tokens_per_word"]
        save_tokenizer(tokenizer, staging)
    start = f" --from {shlex.quote(options.extend)}" if base else ""
    return Result(
        {**text.report, **fit, "out": str(options.out)},
        advice=f"Next: roberta-repro pretrain CORPUS{start} --tokenizer {quoted(options.out)} --out MODEL",
    )


def learn_tokenizer(
    text: CorpusText, vocab_size: int, base: PreTrainedTokenizerBase | None = None
) -> tuple[PreTrainedTokenizerBase, dict[str, Any]]:
    say(f"Learning a vocabulary of {vocab_size:,} from {len(text):,} characters.")
    tokenizer = bpe.extend_tokenizer(base, text, vocab_size) if base else bpe.train_tokenizer(text, vocab_size)
    fit = bpe.describe_fit(tokenizer, text)
    if len(tokenizer) < vocab_size:
        fit["warnings"].append(
            f"The corpus ran out of pairs to merge at {len(tokenizer):,} of {vocab_size:,} entries, so its rarest "
            "words became tokens. Use more text, or a smaller --vocab-size."
        )
    for warning in fit["warnings"]:
        say(f"warning: {warning}")
    return tokenizer, fit


def run_prepare(options: Namespace) -> Result:
    tokenizer = load_tokenizer(options.tokenizer)
    corpus = find_corpus(options.corpus)
    with (
        new_folder(options.out, PREPARED_RECORD) as staging,
        scratch_beside(staging) as scratch,
        closing(read_corpus(corpus, reading_from(options), scratch)) as text,
    ):
        report = write_prepared(text, tokenizer, options.max_length or 512, options.packing or "full", staging, scratch)
    return Result(
        {**report, "out": str(options.out)}, advice=f"Next: roberta-repro pretrain {quoted(options.out)} --out MODEL"
    )


def quoted(path: Path) -> str:
    return shlex.quote(str(path))
