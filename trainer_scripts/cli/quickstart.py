"""The `quickstart` command: the whole recipe in a few minutes, with nothing to download."""

import logging
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..inference.masked_lm import Filled, MaskedLM
from ..pretraining.api import pretrain
from ..pretraining.results import Pretrained
from ..results import FLAT, Result
from .console import Console
from .python_docs import python_documents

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


@dataclass(frozen=True)
class Quickstarted(Result):
    trained: Pretrained = field(metadata=FLAT)
    examples: list[Filled]

    def __str__(self) -> str:
        return "\n\n".join(map(str, [self.trained, *self.examples]))


def quickstart(console: Console, out: Path) -> None:
    log.info("Collecting the documentation that comes with Python.")
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "python-documentation.txt")
        corpus.write_text("\n\n".join(python_documents()), encoding="utf-8")
        trained = pretrain(corpus, out=out, **SETTINGS)
    model = MaskedLM.from_pretrained(out)
    advice = (
        "Next:\n"
        f'  roberta-repro fill-mask {shlex.quote(str(out))} "Return the <mask> of the file."\n'
        "  roberta-repro pretrain YOUR_TEXT --out my-model --minutes 10\n"
        "  roberta-repro verify"
    )
    console.show(Quickstarted(trained, [model.fill(text, top=3) for text in EXAMPLES]), advice)
