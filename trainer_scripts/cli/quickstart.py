"""The `quickstart` command: the whole recipe in a few minutes, with nothing to download."""

import tempfile
from argparse import Namespace
from pathlib import Path

from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_model
from ..inference.masked_lm import fill_masks, show
from ..pretraining import run as pretrain
from ..pretraining.prepare import quoted
from ..results import Result, list_fields, say
from .parser import build_parser
from .python_docs import python_documents

SETTINGS = ["--document=blank-line", "--size=tiny", "--vocab-size=4096", "--max-length=64", "--steps=2500"]
EXAMPLES = [
    "Return True if the file <mask> not exist.",
    "Return a list <mask> all the names in the module.",
    "If the key is not found, an exception is <mask>.",
]


def run(options: Namespace) -> Result | None:
    say("Collecting the documentation that comes with Python.")
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "python-documentation.txt")
        corpus.write_text("\n\n".join(python_documents()), encoding="utf-8")
        command = build_parser().parse_args(["pretrain", str(corpus), f"--out={options.out}", *SETTINGS])
        trained = pretrain.run(Namespace(**vars(command), trainer_flags=[]))
    if trained is None:
        return None
    model, tokenizer = load_model(str(options.out)), load_tokenizer(str(options.out))
    examples = [fill_masks(model, tokenizer, text, top=3) for text in EXAMPLES]
    return Result(
        {**trained.fields, "examples": examples},
        text="\n\n".join([list_fields(trained.fields), *map(show, examples)]),
        advice=(
            "Next:\n"
            f'  roberta-repro fill-mask {quoted(options.out)} "Return the <mask> of the file."\n'
            "  roberta-repro pretrain YOUR_TEXT --out my-model --minutes 10\n"
            "  roberta-repro verify"
        ),
    )
