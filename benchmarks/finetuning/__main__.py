"""`finetune` with no flags on public sets, from the labels' names alone to all rows, beside linear baselines.

Each result is a file in --out, so the same command goes on where it stopped.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from trainer_scripts.cli.process import keep_freed_memory

from ..arguments import at_least
from . import methods, sets
from .methods import Outcome

MINILM, BASE = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
METHODS = ("finetune", "TF-IDF", "frozen vectors", "SetFit")


@dataclass(frozen=True)
class Trial:
    read: Callable[[Path], sets.Split]
    model: str
    rows_a_class: int | None = None  # Each seed draws its own. None takes all.
    flags: dict[str, Any] = field(default_factory=dict)
    has_setfit: bool = False


FIVE_SHOT = partial(sets.banking77, train="5shot")
TABLE = {
    "banking-names": Trial(sets.banking77, MINILM, 0),
    "banking-5shot": Trial(FIVE_SHOT, MINILM, has_setfit=True),
    "banking-5shot-base": Trial(FIVE_SHOT, BASE),
    "banking-5shot-base-plain": Trial(FIVE_SHOT, BASE, flags={"few_shot": False}),
    "banking-all": Trial(sets.banking77, MINILM),
    "sst2-16-base": Trial(sets.sst2, BASE, 16),
    "clinc": Trial(sets.clinc150, MINILM),
    "uneven-banking": Trial(sets.uneven_banking77, MINILM),
    "uneven-banking-weighted": Trial(sets.uneven_banking77, MINILM, flags={"class_weights": "balanced"}),
    "uneven-sst2": Trial(sets.rare_positives, MINILM),
    "uneven-sst2-weighted": Trial(sets.rare_positives, MINILM, flags={"class_weights": "balanced"}),
    "speeches-cut": Trial(sets.speeches, MINILM, flags={"epochs": 2, "windows": False}),
    "speeches-windows": Trial(sets.speeches, MINILM, flags={"epochs": 2, "windows": True}),
}
CURVES = {
    "BANKING77, MiniLM-L6": ("curve-banking", sets.banking77, MINILM),
    "SST-2, MiniLM-L6": ("curve-sst2", sets.sst2, MINILM),
    "SST-2, roberta-base": ("curve-sst2-base", sets.sst2, BASE),
}
CURVE_ROWS = (0, 1, 2, 5, 10, 20, 50)
TRIALS = TABLE | {
    f"{name}-{rows}": Trial(read, model, rows) for name, read, model in CURVES.values() for rows in CURVE_ROWS
}


def run(name: str, method: str, seed: int, options: argparse.Namespace) -> None:
    trial, file = TRIALS[name], options.out / f"{name}, {method}, {seed}.json"
    is_repeat = seed > 0 and method != "finetune" and not trial.rows_a_class
    lacks_setfit = method == "SetFit" and not (trial.has_setfit and options.setfit)
    if file.exists() or is_repeat or lacks_setfit:
        return
    split = trial.read(options.data)
    split = split if trial.rows_a_class is None else split.drawn(trial.rows_a_class, seed)
    ways: dict[str, Callable[[], Outcome]] = {
        "finetune": lambda: methods.ours(trial.model, split, seed, **trial.flags),
        "TF-IDF": lambda: methods.tf_idf(split),
        "frozen vectors": lambda: methods.frozen_vectors(trial.model, split),
        "SetFit": lambda: methods.setfit(options.setfit, trial.model, split, seed),
    }
    file.write_text(outcome := json.dumps(ways[method]()))
    print(f"{file.stem}: {outcome}", flush=True)


def outcomes(out: Path, name: str, method: str) -> list[Outcome]:
    return [json.loads(file.read_text()) for file in sorted(out.glob(f"{name}, {method}, *.json"))]


def table(out: Path) -> str:
    def cell(found: list[Outcome], is_timed: bool) -> str:
        if not found:
            return ""
        means = {key: fmean(outcome[key] for outcome in found) for key in found[0]}
        rejected = f", {means['rejected']:.0%} rejected" if "rejected" in means else ""
        return f"{means['score']:.3f}{rejected}" + (f" in {means['seconds']:.0f} s" if is_timed else "")

    rows = [["trial", "seeds", *METHODS], ["---"] * (2 + len(METHODS))]
    for name in TABLE:
        cells = [cell(outcomes(out, name, method), method in ("finetune", "SetFit")) for method in METHODS]
        rows.append([name, str(len(outcomes(out, name, "finetune"))), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw_curves(out: Path) -> None:
    names = {title: name for title, (name, *_) in CURVES.items() if any(out.glob(f"{name}-[0-9]*.json"))}
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for number, (title, name) in enumerate(names.items(), 1):
        axes = figure.add_subplot(1, len(names), number)
        for method in METHODS:
            found = {place: outcomes(out, f"{name}-{rows}", method) for place, rows in enumerate(CURVE_ROWS)}
            if means := {place: fmean(x["score"] for x in runs) for place, runs in found.items() if runs}:
                axes.plot(list(means), list(means.values()), marker=".", label=method)
                axes.legend(frameon=False)
        axes.set_xticks(range(len(CURVE_ROWS)), list(map(str, CURVE_ROWS)))
        axes.set(title=title, xlabel="rows a class", ylabel="accuracy")
    figure.savefig(out / "few_rows.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files that sets.py names")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="TRIAL", help="names or globs, as in 'curve-*'")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=at_least(0), default=3, help="0 only prints what is there")
    parser.add_argument("--setfit", type=Path, metavar="PYTHON", help="an interpreter that has setfit")
    parser.add_argument("--out", type=Path, default=Path("build/bench-finetuning"))
    options = parser.parse_args()
    if not (names := [name for glob in options.only for name in TRIALS if Path(name).match(glob)]):
        parser.error(f"--only names no trial. Choose from: {', '.join(TRIALS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    for seed in range(options.seeds):
        for name in names:
            for method in options.methods:
                run(name, method, seed, options)
    draw_curves(options.out)
    print(table(options.out))


if __name__ == "__main__":
    main()
