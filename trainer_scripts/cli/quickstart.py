"""The `quickstart` command: the whole recipe in a few minutes, with nothing to download."""

import ast
import logging
import re
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenization.errors import quote

from ..inference.masked_lm import Filled, MaskedLM
from ..pretraining.report import Pretrained
from ..pretraining.run import PretrainingRun
from ..results import FLAT, Result
from ..settings import PretrainSettings, QuickstartSettings
from .console import Console
from .process import keep_freed_memory

log = logging.getLogger(__name__)

SETTINGS: dict[str, Any] = {
    "document": "blank-line",
    "size": "tiny",
    "vocab_size": 4096,
    "max_length": 64,
    "steps": 2500,
}
EXAMPLES = [
    "Return True if the file <mask> not exist.",
    "Return a list <mask> all the names in the module.",
    "If the key is not found, an exception is <mask>.",
]

NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Quickstarted(Result):
    trained: Pretrained = field(metadata=FLAT)
    examples: list[Filled]

    def __str__(self) -> str:
        return "\n\n".join(map(str, [self.trained, *self.examples]))


def quickstart(console: Console, settings: QuickstartSettings) -> None:
    log.info("Collecting the documentation that comes with Python.")
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "python-documentation.txt")
        corpus.write_text("\n\n".join(python_documents()), encoding="utf-8")
        run = PretrainingRun(PretrainSettings([corpus], out=settings.out, **SETTINGS), keep_freed_memory)
        trained = run.carry_out()
    model = MaskedLM.from_pretrained(settings.out)
    advice = (
        "Next:\n"
        f'  roberta-repro fill-mask {quote(settings.out)} "Return the <mask> of the file."\n'
        "  roberta-repro finetune FacebookAI/roberta-base --task classify --train YOUR_ROWS.csv --out classifier\n"
        "  roberta-repro pretrain YOUR_TEXT --out my-model --minutes 10\n"
        "  roberta-repro verify"
    )
    console.show(Quickstarted(trained, [model.fill(text, top=3) for text in EXAMPLES]), advice)


def python_documents() -> Iterator[str]:
    """English that every Python has: a text for each reference topic, and for each module's docstrings.

    A paragraph is a line. None comes twice, so that held-out text is really unseen.
    """
    seen = set()
    for raw in _raw_documents():
        paragraphs = []
        for block in re.split(r"\n\s*\n", raw):
            paragraph = " ".join(re.sub(r"([-=*~+#])\1{3,}", " ", block).split())
            key = re.sub(r"[\W\d]+", "", paragraph.lower())
            if key and key not in seen and paragraph.isprintable():
                seen.add(key)
                paragraphs.append(paragraph)
        if paragraphs:
            yield "\n".join(paragraphs)


def _raw_documents() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    tops = sorted(path for path in library.iterdir() if path.name not in NOT_LIBRARY)
    for file in (file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])):
        if file.suffix != ".py" or NOT_LIBRARY & set(file.relative_to(library).parts):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes())  # Parsed, not imported: some modules act on import.
        except (SyntaxError, ValueError):
            continue
        yield "\n\n".join(ast.get_docstring(node) or "" for node in ast.walk(tree) if isinstance(node, DOCUMENTED))
