"""Time until `masked_loss` is 1.0 below `unigram_loss`: the fast recipe against stock Transformers, at size small."""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm
from transformers import PreTrainedModel, RobertaConfig, RobertaForMaskedLM, set_seed

from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.masking import Masker
from tokenization.errors import InputError
from tokenization.prepared import Prepared
from trainer_scripts.allocator import keep_freed_memory
from trainer_scripts.data_order import TrainingSteps
from trainer_scripts.held_out import HeldOut
from trainer_scripts.masked_blocks import MaskedBlocks, RowPadder
from trainer_scripts.parser import minutes
from trainer_scripts.recipes import FAST_SMALL, PAPER_MASK_SHARE, held_rate

from .arms import Arm
from .folder import StudyFolder, add_corpus_and_out, run_resumably
from .starts import first_weights
from .training import Curve, Scorer, train

GAP = 1.0
OUR_SEEDS, OUR_STEPS, OUR_SCORING_STEPS = 3, 250, 5
STOCK_TRIALS = [(16, 2e-4), (16, 5e-4), (16, 1e-3), (64, 1e-3)]  # Batch size and rate.
# Nobody knows when stock will arrive, so after this many sequences of warm-up its rate stays at the peak.
STOCK_WARMUP_SEQUENCES, STOCK_MOST_STEPS, STOCK_POINTS = 800, 1_000_000, 20


class Race:
    def __init__(self, data: Prepared) -> None:
        self.data, self.held_out = data, HeldOut(data)
        self.goal = self.held_out.unigram_loss - GAP
        self.block_tokens = int(data.token_counts.sum()) / len(data.blocks["train"])

    def ours(self, seed: int) -> Curve:
        """Its clock includes counting the word vectors."""
        started = time.perf_counter()
        model = first_weights("small", self.data, Arm(), seed)
        scorer = self._scorer(model, FAST_SMALL.batch_size, lambda step, _: step % OUR_SCORING_STEPS == 0)
        scorer.seconds = time.perf_counter() - started
        schedule = held_rate(OUR_STEPS, round(OUR_STEPS * FAST_SMALL.warmup_share), FAST_SMALL.decay_share or 1.0)
        return self._train(scorer, FAST_SMALL.batch_size, FAST_SMALL.mask_share, OUR_STEPS, seed, **schedule)

    def stock(self, batch_size: int, rate: float, limit: float, points: int) -> Curve:
        """It gets our masker, allocator and optimizer, and no dropout: each is the faster choice."""
        set_seed(0)
        shape = {**SIZES["small"], "vocab_size": len(self.data.tokenizer), "max_position_embeddings": 514}
        model = RobertaForMaskedLM(RobertaConfig(**shape, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
        scorer: Scorer = self._scorer(
            model, batch_size, lambda _, seconds: seconds >= limit * (len(scorer.curve) + 1) / points, limit
        )
        schedule = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": STOCK_WARMUP_SEQUENCES // batch_size}
        return self._train(scorer, batch_size, PAPER_MASK_SHARE, STOCK_MOST_STEPS, 0, learning_rate=rate, **schedule)

    def _scorer(
        self, model: PreTrainedModel, batch_size: int, is_due: Callable[[int, float], bool], limit: float = float("inf")
    ) -> Scorer:
        tokens = batch_size * self.block_tokens
        return Scorer(model, self.held_out, tokens, is_due, lambda seconds, loss: loss <= self.goal or seconds >= limit)

    def _train(self, scorer: Scorer, batch_size: int, share: float, steps: int, seed: int, **fields: Any) -> Curve:
        items = MaskedBlocks(self.data.blocks["train"], Masker(self.data.tokenizer, share), seed)
        rows = TrainingSteps(items, batch_size, batch_size, steps, 0)
        fields |= {"max_steps": steps, "per_device_train_batch_size": batch_size, "seed": seed}
        return train(scorer.model, rows, RowPadder(self.data.tokenizer), FAST_SMALL, scorer, **fields)


def gain(ours: Curve, stock: Curve, goal: float) -> str:
    """Steps are compared by their tokens, since the batches may differ. Rounding down keeps a bound true."""
    (our_tokens, our_seconds, _), (tokens, seconds, loss) = ours[-1], stock[-1]
    bound, overall, fewer = "" if loss <= goal else "more than ", seconds / our_seconds, tokens / our_tokens
    return f"{bound}{int(overall)}x: {overall / fewer:.2f}x from faster steps, and {bound}{int(fewer)}x from fewer."


def table(curves: dict[str, Curve], unigram_loss: float) -> str:
    rows = [["run", "seconds", "tokens", "below `unigram_loss`"], ["---"] * 4]
    for name, (*_, (tokens, seconds, loss)) in curves.items():
        rows.append([name, f"{seconds:,.0f}", f"{tokens:,}", f"{unigram_loss - loss:.3f}"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study.race", description=__doc__)
    add_corpus_and_out(parser)
    parser.add_argument("--minutes", type=minutes, default=90, metavar="M", help="stock's limit (default: 90)")
    parser.add_argument(
        "--trial-minutes", type=minutes, default=5, metavar="M", help="for each of stock's four trials (default: 5)"
    )
    options = parser.parse_args(arguments)

    folder = StudyFolder(options.out, options.corpus, {"trial_minutes": options.trial_minutes})
    race = Race(folder.blocks(FAST_SMALL.vocab_size, FAST_SMALL.max_length, ["full"])["full"])
    keep_freed_memory()
    curves: dict[str, Curve] = {}
    with tqdm(desc="Race", unit="run", total=OUR_SEEDS + len(STOCK_TRIALS) + 1) as bar:

        def run(name: str, work: Callable[..., Curve], *settings: Any) -> Curve:
            curves[name] = folder.once(name, work, *settings)
            bar.update()
            return curves[name]

        ours = sorted((run(f"ours, seed {seed}", race.ours, seed) for seed in range(OUR_SEEDS)), key=lambda c: c[-1][1])
        if any(curve[-1][2] > race.goal for curve in ours):
            raise InputError(f"The fast recipe was not {GAP} below within {OUR_STEPS} steps. Give a larger corpus.")
        trials = {
            (size, rate): run(
                f"stock, batch {size}, rate {rate:g}", race.stock, size, rate, 60 * options.trial_minutes, 1
            )
            for size, rate in STOCK_TRIALS
        }
        best = min(trials, key=lambda trial: trials[trial][-1][2])
        name = f"stock's best, for up to {options.minutes:g} minutes"
        stock = run(name, race.stock, *best, 60 * options.minutes, STOCK_POINTS)
    headline = gain(ours[OUR_SEEDS // 2], stock, race.goal)
    report = f"{table(curves, race.held_out.unigram_loss)}\nOur median run's gain is {headline}\n"
    (options.out / "race.md").write_text(report)
    print(report)


if __name__ == "__main__":
    run_resumably(main)
