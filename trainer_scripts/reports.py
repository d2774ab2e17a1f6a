"""A task's scores, laid out for reading."""

from collections.abc import Sequence
from typing import Any

from tokenization.errors import printable

from .results import list_fields

# A larger matrix is wider than a terminal. --json has it.
MOST_CLASSES_SHOWN = 20
FEWEST_SCORED = 30


def doubts(results: dict[str, Any], max_length: int) -> list[str]:
    """Why a fine-tuned model, or its scores, should not be relied on."""
    found = []
    if not _beats_baseline(results):
        found.append(
            "the model does no better than always giving the same answer. Add rows, check the labels, or try more "
            "--epochs or a larger MODEL."
        )
    if results["examples"] < FEWEST_SCORED:
        found.append(f"the scores rest on {results['examples']} row(s), so chance decides them. Give --eval more rows.")
    if 2 * results["train_truncated"] > results["train_examples"]:
        found.append(
            f"{results['train_truncated']:,} of {results['train_examples']:,} training texts were truncated to "
            f"{max_length} tokens. Raise --max-length if the model allows it, or split the texts."
        )
    return found


def _beats_baseline(scores: dict[str, Any]) -> bool:
    if "rmse" in scores:
        return bool(scores["rmse"] < scores["baseline_rmse"])
    return bool(scores["accuracy" if "accuracy" in scores else "f1"] > scores["majority_baseline"])


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: rounded(item) for name, item in value.items()}
    return float(f"{value:.4g}" if abs(value) < 0.01 else f"{value:.4f}") if isinstance(value, float) else value


def show_scores(fields: dict[str, Any]) -> str:
    plain = {name: rounded(value) for name, value in fields.items() if name not in ("classes", "confusion")}
    return "\n\n".join([list_fields(plain), *score_tables(fields)])


def score_tables(fields: dict[str, Any]) -> list[str]:
    classes, tables = fields.get("classes"), []
    if classes:
        rows = [[name, *figures.values()] for name, figures in classes.items()]
        tables.append(_aligned([["class", *next(iter(classes.values()))], *rows]))
    if classes and "confusion" in fields and len(classes) <= MOST_CLASSES_SHOWN:
        rows = [[name, *counts] for name, counts in zip(classes, fields["confusion"], strict=True)]
        tables.append(_aligned([["true \\ predicted", *(name[:12] for name in classes)], *rows]))
    return tables


def _aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{value:.4f}" if isinstance(value, float) else printable(str(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.rjust(widths[n]) if n else cell.ljust(widths[n]) for n, cell in enumerate(row)) for row in cells
    )
