"""The paper's GLUE protocol (table 10): a grid of rates and batches, and the median of five seeds on the dev set.

    python examples/glue.py FacebookAI/roberta-base mrpc --out glue-runs

The same command resumes. Each run's last epoch is scored, where the paper lets the dev set stop a run early.
The paper also starts RTE, STS-B and MRPC from an MNLI model, but only for its test results.
"""

import argparse
import itertools
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path

from trainer_scripts import finetune

RATES, BATCH_SIZES = (1e-5, 2e-5, 3e-5), (16, 32)
METRICS = dict.fromkeys(["mnli", "qnli", "qqp", "rte", "sst2", "mrpc"], "accuracy")
METRICS |= {"cola": "matthews", "stsb": "pearson"}


def score(options: argparse.Namespace, rate: float, batch_size: int, seed: int) -> float:
    run = options.out / f"{options.set}-rate-{rate:g}-batch-{batch_size}-seed-{seed}"
    kept, metric, hub_name = Path(f"{run}.txt"), METRICS[options.set], f"nyu-mll/glue:{options.set}"
    if not kept.exists():
        result = finetune(
            options.model,
            task="regress" if options.set == "stsb" else "classify",
            train=options.train or hub_name,
            eval=options.eval or hub_name + ("@validation_matched" if options.set == "mnli" else ""),
            out=run,
            epochs=options.epochs,
            batch_size=batch_size,
            seed=seed,
            learning_rate=rate,
            max_grad_norm=0.0,
        )
        assert result.evaluation
        kept.write_text(str(result.evaluation.scores[metric]))
        shutil.rmtree(run)  # Thirty base models would take 15 GB.
    return float(kept.read_text())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("set", choices=METRICS)
    parser.add_argument("--out", type=Path, required=True, help="a folder for this model's runs alone")
    parser.add_argument("--train", help="a file, in place of the Hub's copy")
    parser.add_argument("--eval", help="likewise")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args(arguments)
    medians = {}
    for rate, batch_size in itertools.product(RATES, BATCH_SIZES):
        name = f"rate {rate:g}, batch {batch_size}"
        medians[name] = statistics.median(score(options, rate, batch_size, seed) for seed in range(options.seeds))
        print(f"{name}: {medians[name]:.4f}", flush=True)
    best = max(medians, key=medians.__getitem__)
    print(f"{options.set}: median {METRICS[options.set]} {medians[best]:.4f}, with {best}")


if __name__ == "__main__":
    main()
