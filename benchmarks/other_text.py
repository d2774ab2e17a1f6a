"""`masked_loss` of a finished `pretrain` run on text from elsewhere, beside that of the run's own token frequencies.

roberta-repro prepare OTHER_TEXT --tokenizer RUN --max-length 128 --out BLOCKS
python benchmarks/other_text.py RUN BLOCKS
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import datasets

from tokenization.errors import InputError
from tokenization.tokenizer_files import tokenizer_digest
from trainer_scripts.checkpoints.loading import load_model
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining.data import HeldOut
from trainer_scripts.runs.processes import Processes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run from raw text, which keeps its blocks in _work/data")
    parser.add_argument("blocks", type=Path)
    options = parser.parse_args()
    own, other = load_prepared(options.run / "_work" / "data"), load_prepared(options.blocks)
    if tokenizer_digest(own.tokenizer) != tokenizer_digest(other.tokenizer):
        raise InputError(f"{options.blocks} has another tokenizer. Prepare it with --tokenizer {options.run}.")
    held_out = HeldOut(replace(own, blocks=datasets.DatasetDict(validation=other.blocks["train"])))
    masked_loss = held_out.masked_loss(load_model(str(options.run)), 32, Processes())
    print(f"masked_loss {masked_loss:.3f}, unigram_loss {held_out.unigram_loss:.3f}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
