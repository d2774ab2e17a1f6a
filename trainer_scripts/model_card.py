"""The README of a trained model. It is public once uploaded, so it quotes no text from the corpus."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from .loss_curve import CURVE_FILE
from .plan import Plan
from .reports import score_tables
from .usage_examples import loading_example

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
    on_hub = origin is not None and not Path(origin).is_dir()
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="fill-mask",
        tags=["roberta", "roberta-repro"],
        base_model=origin if on_hub else None,
        datasets=data["hub_datasets"] or None,
    )
    start = (
        f"further pretrained from `{origin if on_hub else Path(origin).resolve().name}`"
        if origin
        else "trained from scratch"
    )
    corpus = {key: data[key] for key in ("documents", "tokens", "train_blocks", "validation_blocks", "packing")}
    recipe = {
        **plan.arguments,
        **run,
        "from": None,
        "masking": plan.masking,
        "dropout": plan.dropout,
        "seed": plan.seed,
    }
    card = f"""---
{metadata.to_yaml()}
---

# {Path(name).resolve().name}

A RoBERTa masked language model with {run["parameters"]:,} parameters, {start} with roberta-repro.
It can repeat what is in its training text, biases included.

## Use

```python
{loading_example(name, plan.save_as)}
```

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
    (folder / CARD_FILE).write_text(card, encoding="utf-8", errors="replace")


def write_task_card(
    folder: Path,
    name: str,
    origin: str,
    example: str,
    run: dict[str, Any],
    data: dict[str, Any],
    scores: dict[str, Any],
) -> None:
    on_hub = not Path(origin).is_dir()
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=PIPELINE_TAGS[run["task"]],
        tags=["roberta", "roberta-repro"],
        base_model=origin if on_hub else None,
    )
    plain_scores = {name: value for name, value in scores.items() if not isinstance(value, dict | list)}
    by_class = "".join(f"\n```text\n{table}\n```\n" for table in score_tables(scores))
    card = f"""---
{metadata.to_yaml()}
---

# {Path(name).resolve().name}

`{origin if on_hub else Path(origin).resolve().name}`, fine-tuned with roberta-repro for the task `{run["task"]}`.

## Use

```python
{example}
```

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
    (folder / CARD_FILE).write_text(card, encoding="utf-8", errors="replace")


def _table(fields: dict[str, Any]) -> str:
    rows = [f"| {name} | {value} |" for name, value in fields.items() if value is not None]
    return "\n".join(["| | |", "| --- | --- |", *rows])
