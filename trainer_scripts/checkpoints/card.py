"""The README of a trained model. It is public once uploaded, so it quotes no text from the corpus."""

import re
from pathlib import Path
from typing import Any, cast

from tokenization.errors import printable

from ..files.sources import path_and_part

CARD_FILE, CURVE_FILE = "README.md", "loss_curve.png"
PLUGIN = "import modeling_roberta_repro  # Or, without the package, pass trust_remote_code=True.\n"
OLDER_RELEASES = "\n`trust_remote_code` needs Transformers 5.4 or later. For an older one, export a plain copy.\n"


def write_card(folder: Path, name: Path, origin: str | None, sections: dict[str, str], **metadata: Any) -> None:
    """Write the README. The section whose title is empty comes first, without a heading."""
    from huggingface_hub import ModelCardData  # Tasks import this file, and must start quickly.

    base_model = str(origin) if origin and not Path(origin).is_dir() else None
    tags = ["roberta", "roberta-repro"]
    header = ModelCardData(library_name="transformers", tags=tags, base_model=base_model, **metadata).to_yaml()
    titled = (f"## {title}\n\n{text.strip()}" if title else text for title, text in sections.items())
    card = "\n\n".join([f"---\n{header}\n---", f"# {markdown_text(name.resolve().name)}", *titled])
    (folder / CARD_FILE).write_text(card + "\n", encoding="utf-8", errors="replace")


def draw_curve(folder: Path, history: list[dict[str, Any]], scores: list[str], are_losses: bool) -> str:
    """The training loss and the held-out `scores`, by step. Returns the picture's Markdown."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    losses = figure.subplots()
    losses.set(xlabel="step", ylabel="loss")
    held_out = losses if are_losses else losses.twinx()
    lines = [(losses, "loss", "training loss", {"color": "0.7"})]
    lines += [(held_out, f"eval_{name}", f"{name}, held out", {"marker": "."}) for name in scores]
    for axes, key, label, style in lines:
        points = {entry["step"]: entry[key] for entry in history if key in entry}
        cast(Any, axes).plot(list(points), list(points.values()), label=label, **style)
    figure.legend(loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(folder / CURVE_FILE, dpi=120)
    return f"![Loss by step]({CURVE_FILE})"


def usage_example(name: str, model_type: str, imports: str, code: str, library: str = "transformers") -> str:
    plugin = PLUGIN if model_type == "roberta-repro" else ""
    return f"{plugin}from {library} import {imports}\n\n{model_line(name)}\n{code}"


def fill_mask_example(name: str, model_type: str) -> str:
    code = 'fill = pipeline("fill-mask", model=name)\nprint(fill(f"This is a {fill.tokenizer.mask_token}."))'
    return usage_example(name, model_type, "pipeline", code)


def model_line(name: str) -> str:
    return f"name = {name!r}"


def use_section(example: str) -> str:
    return fenced(example, "python") + (OLDER_RELEASES if example.startswith(PLUGIN) else "")


def public_name(place: str) -> str:
    """A Hub name, or the name of a file or a folder without its path."""
    path, part = path_and_part(place)
    return "@".join(filter(None, [path.resolve().name, part])) if path.exists() else place


def markdown_text(value: object) -> str:
    """A value, escaped so that Markdown shows it as it is."""
    return re.sub(r"[\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(str(value)))


def fenced(text: str, language: str) -> str:
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))
    return f"{fence}{language}\n{text}\n{fence}\n"


def markdown_table(fields: dict[str, Any]) -> str:
    rows = [f"| {name} | {markdown_text(value)} |" for name, value in fields.items() if value is not None]
    return "\n".join(["| | |", "| --- | --- |", *rows])
