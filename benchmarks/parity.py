"""Real checkpoints of the BERT family, on both engines, against their own libraries. It downloads about 1.7 GB."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from trainer_scripts import Embedder, MaskedLM, Predictor
from trainer_scripts.checkpoints.verify_texts import PASSAGE, SENTENCES
from trainer_scripts.inference.loaded import FORCED_SET

LIMIT = 1e-4
TEXTS = [*SENTENCES, PASSAGE, "  Ada Lovelace wrote to Señor Ortiz in São Paulo, and to 東京.\n"]
PAIRS = [("Who wrote to whom?", text) for text in TEXTS]
NAMES, GAP = "Ada Lovelace left London for Lisbon, to join Siemens.", "The capital of France is [MASK]."
Numbers = Callable[[str], Any]

VECTORS: tuple[Numbers, Numbers] = (
    lambda name: Embedder(name).embed(TEXTS),
    lambda name: SentenceTransformer(name).encode(TEXTS),
)
# By model: our numbers, and its own library's.
CHECKS: dict[str, tuple[Numbers, Numbers]] = {
    "sentence-transformers/all-MiniLM-L6-v2": VECTORS,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": VECTORS,
    "intfloat/e5-small-v2": VECTORS,
    "cross-encoder/ms-marco-MiniLM-L6-v2": (
        lambda name: [found.score for found in Predictor(name).predict(PAIRS)],
        lambda name: CrossEncoder(name).predict(PAIRS),
    ),
    "dslim/bert-base-NER": (
        lambda name: [(x.start, x.end, x.probability) for x in Predictor(name).predict([NAMES])[0].entities],
        lambda name: [
            (x["start"], x["end"], x["score"]) for x in pipeline("ner", name, aggregation_strategy="first")(NAMES)
        ],
    ),
    "google-bert/bert-base-uncased": (
        lambda name: [(found.id, found.probability) for found in MaskedLM(name).fill(GAP).masks[0]],
        lambda name: [(found["token"], found["score"]) for found in pipeline("fill-mask", name)(GAP)],
    ),
}


@torch.no_grad()
def main() -> None:
    largest = 0.0
    for name, (ours, theirs) in CHECKS.items():
        wanted, differences = np.asarray(theirs(name)), {}
        for engine, kernels in [("native", "native"), ("torch", "cpu")]:
            os.environ[FORCED_SET] = kernels
            differences[engine] = float(np.abs(np.asarray(ours(name)) - wanted).max())
        print(f"{name}: " + ", ".join(f"{engine} {x:.1e}" for engine, x in differences.items()), flush=True)
        largest = max(largest, *differences.values())
    if not largest <= LIMIT:
        sys.exit(f"error: the largest difference, {largest:.1e}, is above {LIMIT:.0e}.")


if __name__ == "__main__":
    main()
