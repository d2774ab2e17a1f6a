"""The card of a student. It quotes none of the texts."""

from pathlib import Path
from typing import Any

from ..checkpoints.card import draw_curve, markdown_table, markdown_text, public_name, use_section, write_card
from ..runs.trainer import History
from .plan import ShrinkingPlan
from .results import Shrunk
from .subjects import Subject


def write_shrinking_card(
    staging: Path, teacher: Subject, plan: ShrinkingPlan, recipe: dict[str, Any], result: Shrunk, history: History
) -> None:
    origin, (header, *rows) = teacher.loaded.name, result.rows()
    changes = [f"distilled into {result.student.layers} layer(s)"] if history else []
    changes += ["trimmed to the pieces that its texts use"] * plan.trim_vocabulary
    table = "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
    method = f"Agreement and speed are measured on {result.held_out_texts:,} held-out {teacher.item_name}, in fp32."
    results = [table, method, *(f"Warning: {doubt}" for doubt in result.doubts())]
    results += [draw_curve(staging, history, ["loss"], are_losses=True)] if history else []
    sections = {
        "": f"{markdown_text(public_name(origin))}, {' and '.join(changes)} with roberta-repro. The teacher's licence, "
        "limits and biases carry over.",
        "Use": use_section(teacher.example_code(result.out, plan.save_as)),
        "Results": "\n\n".join(results),
        "Recipe": markdown_table(recipe | (plan.arguments | {"steps": result.steps} if history else {})),
    }
    write_card(staging, Path(result.out), origin, sections, pipeline_tag=teacher.pipeline_tag)
