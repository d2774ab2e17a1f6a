"""The README of a trained model. It is public once uploaded, so it quotes no text from the corpus."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from tokenization.errors import printable

from ..pretraining.plan import Plan
from ..reports import score_tables
from .loss_curve import CURVE_FILE
from .usage_examples import OLDER_RELEASES, PLUGIN, loading_example

CARD_FILE = "README.md"
PIPELINE_TAGS = {
    "classify": "text-classification",
    "regress": "text-classification",
    "tag": "token-classification",
    "qa": "question-answering",
    "choice": "multiple-choice",
}


def write_model_card(
    folder: Path, name: str, plan: Plan, run: dict[str, Any], data: dict[str, Any], results: dict[str, Any]
) -> None:
    origin = plan.start_from
    start = f"further pretrained from {_as_text(_public_name(origin))}" if origin else "trained from scratch"
    corpus = {key: data[key] for key in ("documents", "tokens", "train_blocks", "validation_blocks", "packing")}
    recipe = {
        **plan.arguments,
        **run,
        "from": None,
        "masking": plan.masking,
        "mask_share": plan.mask_share,
        **({"decay_share": plan.decay_share} if plan.decay_share else {}),
        "dropout": plan.dropout,
        "seed": plan.seed,
    }
    body = f"""A RoBERTa masked language model with {run["parameters"]:,} parameters, {start} with roberta-repro.
It can repeat what is in its training text, biases included.

{_use(loading_example(name, plan.save_as))}
## Results

{_table(results)}

`masked_loss` is the cross-entropy at `<mask>` positions of held-out text, in nats. `unigram_loss` is what
token frequencies alone score there, so the gap between them is what the model gains from context.

![Loss by step]({CURVE_FILE})

## Data

{_table({"corpus": ", ".join(data["corpus"][:5]) + (" and more" if data["corpus"][5:] else ""), **corpus})}

## Recipe

{_table(recipe)}
"""
    _write(folder, name, origin, body, pipeline_tag="fill-mask", datasets=data["hub_datasets"] or None)


def write_task_card(
    folder: Path,
    name: str,
    origin: str,
    example: str,
    run: dict[str, Any],
    data: dict[str, Any],
    scores: dict[str, Any],
) -> None:
    plain_scores = {name: value for name, value in scores.items() if not isinstance(value, dict | list)}
    by_class = "".join(f"\n{_fenced(table, 'text')}" for table in score_tables(scores))
    body = f"""{_as_text(_public_name(origin))}, fine-tuned with roberta-repro for the task `{run["task"]}`.

{_use(example)}
## Results

These rows also picked the best epoch, so new rows may score a little lower.

{_table(plain_scores)}
{by_class}
![Loss by step]({CURVE_FILE})

## Data

{_table(data)}

## Recipe

{_table(run)}
"""
    _write(folder, name, origin, body, pipeline_tag=PIPELINE_TAGS[run["task"]])


def _use(example: str) -> str:
    return f"## Use\n\n{_fenced(example, 'python')}{OLDER_RELEASES if example.startswith(PLUGIN) else ''}"


def _write(folder: Path, name: str, origin: str | None, body: str, **fields: Any) -> None:
    base_model = origin if origin and not Path(origin).is_dir() else None
    tags = ["roberta", "roberta-repro"]
    metadata = ModelCardData(library_name="transformers", tags=tags, base_model=base_model, **fields)
    card = f"---\n{metadata.to_yaml()}\n---\n\n# {_as_text(Path(name).resolve().name)}\n\n{body}"
    (folder / CARD_FILE).write_text(card, encoding="utf-8", errors="replace")


def _public_name(model: str) -> str:
    """A Hub name, or a folder's name without its path."""
    return Path(model).resolve().name if Path(model).is_dir() else model


def _as_text(value: object) -> str:
    """Markdown shows it as it is. An underscore inside a word means nothing there."""
    return re.sub(r"[\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(str(value)))


def _fenced(text: str, language: str) -> str:
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))
    return f"{fence}{language}\n{text}\n{fence}\n"


def _table(fields: dict[str, Any]) -> str:
    rows = [f"| {name} | {_as_text(value)} |" for name, value in fields.items() if value is not None]
    return "\n".join(["| | |", "| --- | --- |", *rows])
