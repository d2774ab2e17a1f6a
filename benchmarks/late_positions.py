"""Does a model read the end of 512 tokens as well as their start? The same masked text is scored at both places."""

import argparse
from pathlib import Path

import numpy as np
import torch

from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.masking import Masker
from trainer_scripts.checkpoints.loading import load_model
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining.data import MaskedBlocks
from trainer_scripts.pretraining.recipes import FULL_LENGTH

ROWS, SCORED = 100, 126
INNER = FULL_LENGTH - 2
# Where each input starts in a text whose middle is scored, and how long it is.
PLACES = {"first of 512": (INNER - SCORED, INNER), "last of 512": (0, INNER), "alone": (INNER - SCORED, SCORED)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.late_positions", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("blocks", type=Path, help="the data that it was trained on, such as MODEL/_work/data")
    options = parser.parse_args()
    model, data = load_model(options.model, "ForMaskedLM").eval(), load_prepared(options.blocks)
    blocks = MaskedBlocks(data.blocks["validation"], Masker(data.tokenizer), seed=0)
    rows = [blocks.continued(item, 2 * INNER - SCORED + 2) for item in range(ROWS)]
    ids, labels = (torch.from_numpy(np.stack([row[name] for row in rows])) for name in ("input_ids", "labels"))
    places = torch.arange(ids.shape[1])
    is_scored = (ids == data.tokenizer.mask_token_id) & (places > INNER - SCORED) & (places <= INNER)
    labels = labels.masked_fill(~is_scored, IGNORED)
    for title, (start, length) in PLACES.items():
        columns = [0, *range(1 + start, 1 + start + length), -1]
        loss = model(input_ids=ids[:, columns], labels=labels[:, columns], sparse_prediction=True).loss
        print(f"{title}: masked_loss {loss:.3f}")


if __name__ == "__main__":
    main()
