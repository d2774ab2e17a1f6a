"""From scratch, or adapt? Each way to a model for a language is fine-tuned alike to tag words, and scored.

The same command goes on where it stopped.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from tokenization.bpe import train_tokenizer
from tokenization.tokenizer_files import save_tokenizer
from trainer_scripts import MaskedLM, Predictor, finetune, pretrain
from trainer_scripts.checkpoints.loading import load_model
from trainer_scripts.cli.process import keep_freed_memory
from trainer_scripts.corpus.split import TrainingText
from trainer_scripts.corpus.text import CorpusOptions, read_corpus
from trainer_scripts.pretraining.recipes import FAST_SMALL

from .arguments import at_least, minutes
from .study.folder import StudyFolder, add_corpus_and_out, run_resumably

XLM_R, ROBERTA = "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"
# The model to start from, and whether it is pretrained on the corpus.
WAYS = {
    "scratch": (None, True),
    "scratch-marks-cut": (None, True),
    "xlm-r": (XLM_R, False),
    "xlm-r-fitted": (XLM_R, True),
    "roberta-fitted": (ROBERTA, True),
}


def pretrained(way: str, folder: StudyFolder, options: argparse.Namespace) -> dict[str, Any]:
    (start, is_trained), out = WAYS[way], folder.path / way
    if not is_trained:
        return {"model": start, "minutes": 0}
    flags: dict[str, Any] = {"start_from": start, "fit_vocabulary": True} if start else {}
    if way == "scratch-marks-cut":
        with tempfile.TemporaryDirectory() as scratch:
            text = read_corpus(folder.corpus, CorpusOptions(), Path(scratch))
            flags["tokenizer"] = folder.path / "marks-cut"
            tokenizer = train_tokenizer(TrainingText(text), FAST_SMALL.vocab_size, keeping_marks=False)
            save_tokenizer(tokenizer, flags["tokenizer"])
    result = pretrain(*options.corpus, out=out, minutes=options.minutes, **flags)
    return {"model": str(out), "minutes": options.minutes, "masked_loss": result.masked_loss}


def language_score(model: str, options: argparse.Namespace) -> dict[str, Any]:
    bits = MaskedLM(model, precision="int8").evaluate(options.text).bits_per_character
    return {"bits_per_character": bits, "million weights": round(load_model(model).num_parameters() / 1e6)}


def tagging_score(model: str, way: str, options: argparse.Namespace) -> dict[str, Any]:
    """The scored rows are given to `finetune` only so that it holds none of the others out."""
    out, rows = options.out / f"{way}-tagger", {"train": options.train, "eval": options.test}
    epochs = options.epochs if WAYS[way][0] else None  # A small model can afford its default.
    evaluation = finetune(model, task="tag", **rows, epochs=epochs, batch_size=8, out=out).evaluation
    assert evaluation
    predictor, lines = Predictor(out), options.text.read_text(encoding="utf-8").splitlines()[:100]
    predictor.predict(lines[:5])
    started = time.process_time()
    predictor.predict(lines)
    seconds = round(time.process_time() - started, 2)
    return {"score": evaluation.scores[predictor.task.main_score], "seconds for 100 lines": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapting", description=__doc__)
    add_corpus_and_out(parser)
    parser.add_argument("--train", type=Path, required=True, help="tagged words")
    parser.add_argument("--test", type=Path, required=True, help="more of them, to score on")
    parser.add_argument("--text", type=Path, required=True, help="sentences that the corpus lacks, one a line")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--minutes", type=minutes, default=30, metavar="M", help="of pretraining (default: 30)")
    parser.add_argument("--epochs", type=at_least(1), default=1, metavar="N", help="of fine-tuning at base size")
    options = parser.parse_args()
    keep_freed_memory()
    folder = StudyFolder(options.out, options.corpus, {"epochs": options.epochs})
    for way in options.ways:
        found = folder.once(way, pretrained, way, folder, options)
        found = found | folder.once(f"{way}, text", language_score, found["model"], options)
        found = found | folder.once(f"{way}, tags", tagging_score, found["model"], way, options)
        print(f"{way}:", ", ".join(f"{name} {value}" for name, value in found.items() if name != "model"), flush=True)


if __name__ == "__main__":
    run_resumably(main)
