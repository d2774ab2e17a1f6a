"""The card of a pretrained model. It quotes no text from the corpus."""

from pathlib import Path
from typing import Any

from ..checkpoints.card import (
    draw_curve,
    fill_mask_example,
    markdown_table,
    markdown_text,
    public_name,
    use_section,
    write_card,
)
from ..runs.trainer import History
from .plan import Plan

MEASURES = """`masked_loss` is the cross-entropy at `<mask>` positions of held-out text, in nats. `unigram_loss` is what
token frequencies alone score there, so the gap between them is what the model gains from context."""


def write_pretraining_card(
    staging: Path,
    out: Path,
    plan: Plan,
    run: dict[str, Any],
    data: dict[str, Any],
    results: dict[str, Any],
    history: History,
) -> None:
    origin = plan.start_from
    start = f"further pretrained from {markdown_text(public_name(origin))}" if origin else "trained from scratch"
    corpus = {"corpus": ", ".join(data["corpus"][:5]) + (" and more" if data["corpus"][5:] else "")}
    corpus |= {key: data[key] for key in ("documents", "tokens", "train_blocks", "validation_blocks", "packing")}
    choices = {key: getattr(plan, key) for key in ("masking", "mask_share", "decay_share", "dropout", "seed")}
    curve = draw_curve(staging, history, ["masked_loss", "unigram_loss"], are_losses=True)
    sections = {
        "": f"A RoBERTa masked language model with {run['parameters']:,} parameters, {start} with roberta-repro.\n"
        "It can repeat what is in its training text, biases included.",
        "Use": use_section(fill_mask_example(str(out), plan.save_as)),
        "Results": "\n\n".join([markdown_table(results), MEASURES, curve]),
        "Data": markdown_table(corpus),
        "Recipe": markdown_table({**plan.arguments, **run, "start_from": None, **choices}),
    }
    write_card(staging, out, origin, sections, pipeline_tag="fill-mask", datasets=data["hub_datasets"] or None)
