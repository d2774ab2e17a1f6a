"""What gives more learning in a minute? Each lever changes one thing in the fast recipe, and gets the same time."""

import argparse
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.arguments import minutes
from modeling_roberta_repro.masking import Masker
from trainer_scripts.cli.process import keep_freed_memory
from trainer_scripts.corpus.prepared import Prepared
from trainer_scripts.pretraining.data import HeldOut, MaskedBlocks, RowPadder
from trainer_scripts.pretraining.recipes import FAST_SMALL, FROM_SCRATCH
from trainer_scripts.runs.processes import Processes

from .arms import FAST
from .examples import cut
from .folder import StudyFolder, add_corpus_and_out, run_resumably
from .muon import is_layer_matrix, with_muon
from .starts import first_weights

AVERAGED_STEPS = 20


@dataclass(frozen=True)
class Lever:
    size: str = "small"
    batch_size: int = FAST_SMALL.batch_size
    rate: float = 1.0  # Times the recipe's.
    pieces: int = 1  # Until the last fifth of the run, each block is cut into this many rows.
    mask_shares: tuple[float, float] = (FAST_SMALL.mask_share, FAST_SMALL.mask_share)  # At the start and at the end.
    muon_rate: float | None = None  # Of the layers' matrices, times the run's.
    is_averaged: bool = False


LEVERS = {
    "reference": Lever(),
    "muon": Lever(muon_rate=6),
    "rows-of-32": Lever(pieces=4),
    "falling-mask": Lever(mask_shares=(0.45, 0.15)),
    "averaged": Lever(is_averaged=True),
    "batch-32": Lever(batch_size=32, rate=1.4),
    "twice-the-rate": Lever(rate=2),
    "medium": Lever(size="medium"),
}


def train(lever: Lever, data: Prepared, seconds: float) -> dict[str, float]:
    """The clock is the process's own, so that other work on the machine costs a lever nothing."""
    recipe, model = FROM_SCRATCH["fast"][lever.size], first_weights(lever.size, data, FAST, seed=0).train()
    groups = [
        {"params": [weight], "factor": (is_layer_matrix(name, weight) and lever.muon_rate) or 1}
        for name, weight in model.named_parameters()
    ]
    betas = (recipe.adam_beta1, recipe.adam_beta2)
    adam = torch.optim.AdamW(groups, betas=betas, eps=recipe.adam_epsilon, weight_decay=recipe.weight_decay, fused=True)
    optimizer = with_muon(adam, model) if lever.muon_rate else adam
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / AVERAGED_STEPS))
    started, seconds = time.process_time(), seconds * torch.get_num_threads()
    for step in itertools.count():
        if (done := (time.process_time() - started) / seconds) >= 1:
            break
        # Averaging stands in for the falling rate, of which it keeps a part.
        ending = 0.3 if lever.is_averaged else 0
        rate = lever.rate * recipe.learning_rate * np.interp(done, [0, recipe.warmup_share, 0.5, 1], [0, 1, 1, ending])
        for group in optimizer.param_groups:
            group["lr"] = float(rate * group["factor"])
        model(**batch_of(lever, data, step, done), sparse_prediction=True).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        if lever.is_averaged and done > 0.5:
            average.update_parameters(model)
    if lever.is_averaged:
        model.load_state_dict(average.module.state_dict())
    return {"steps": step, "masked_loss": HeldOut(data).masked_loss(model, 32, Processes())}


def batch_of(lever: Lever, data: Prepared, step: int, done: float) -> dict[str, Tensor]:
    masker = Masker(data.tokenizer, float(np.interp(done, [0, 1], lever.mask_shares)))
    blocks, pieces = MaskedBlocks(data.blocks["train"], masker, seed=0), lever.pieces if done < 0.8 else 1
    rows = (blocks[step * lever.batch_size + row] for row in range(lever.batch_size))
    return RowPadder(data.tokenizer)([piece for row in rows for piece in cut(row, pieces)])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study.levers", description=__doc__)
    add_corpus_and_out(parser)
    parser.add_argument("--only", nargs="+", choices=LEVERS, default=LEVERS)
    parser.add_argument("--minutes", type=minutes, default=3, metavar="M", help="for each lever (default: 3)")
    options = parser.parse_args(arguments)
    keep_freed_memory()
    folder = StudyFolder(options.out, options.corpus, {"minutes": options.minutes})
    data = folder.blocks(FAST_SMALL.vocab_size, FAST_SMALL.max_length, ["full"])["full"]
    for name in options.only:
        found = folder.once(name, train, LEVERS[name], data, 60 * options.minutes)
        print(f"{name}: masked_loss {found['masked_loss']:.3f} after {found['steps']:,} steps", flush=True)


if __name__ == "__main__":
    run_resumably(main)
