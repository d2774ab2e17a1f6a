"""Writes api.md from the docstrings: python docs/make_reference.py. A test fails while that file is out of date."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import modeling_roberta_repro
import trainer_scripts

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API reference

`docs/make_reference.py` writes this page from the docstrings. [python.md](python.md) has examples.

A command takes its function's keywords as flags: `batch_size` is `--batch-size`, and `start_from` is `--from`.
`roberta-repro COMMAND --help` lists them."""
METHODS = {
    "Predictor": ["from_pretrained", "predict", "evaluate"],
    "Embedder": ["from_pretrained", "embed"],
    "MaskedLM": ["from_pretrained", "fill", "score", "evaluate"],
    "RobertaReproModel": ["encode_sequences", "freeze_for_inference"],
}


def reference() -> str:
    parts = [OPENING]
    for package in (trainer_scripts, modeling_roberta_repro):
        parts.append(f"## {package.__name__}")
        for name in package.__all__:
            parts += _entry(name, member := getattr(package, name))
            for method in METHODS.get(name, []):
                parts += _entry(f"{name}.{method}", getattr(member, method))
    return "\n\n".join(parts) + "\n"


def _entry(name: str, member: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(member):
        parameters = [x.replace(annotation=x.empty) for x in inspect.signature(member).parameters.values()]
        yield f"`{name}{inspect.Signature([x for x in parameters if x.name != 'self'])}`"
    summary, _, arguments = inspect.cleandoc(member.__doc__).partition("\n\nArgs:\n")
    yield _escaped(summary)
    if arguments:
        entries = re.findall(r"(?ms)^    (\w+): (.*?)(?=^    \w|\Z)", arguments)
        yield "\n".join(f"- `{argument}`: {_escaped(' '.join(text.split()))}" for argument, text in entries)


def _escaped(text: str) -> str:
    return re.sub(r"(?<!`)<mask>", r"\\<mask>", text)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
