"""`pretrain`'s vocabulary and dropout on little text, beside others that are chosen by hand.

Each run has size small. The same command goes on where it stopped.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from tokenization import bpe
from trainer_scripts import MaskedLM, finetune, pretrain
from trainer_scripts.cli.process import keep_freed_memory
from trainer_scripts.pretraining import plan, recipes

from .arguments import at_least
from .study.folder import run_resumably


@dataclass(frozen=True)
class Language:
    lines: list[str]  # A run learns from the first of them.
    scored: list[str]
    tagged: tuple[Path, Path]  # To train a tagger on, and to score it.


def sentences(conllu: Path) -> list[str]:
    return [block.split("# text = ")[1].split("\n")[0] for block in blocks(conllu)]


def blocks(conllu: Path) -> list[str]:
    return conllu.read_text(encoding="utf-8").strip().split("\n\n")


def yoruba(data: Path, scratch: Path) -> Language:
    lines = (data / "corpora/yoruba_news.txt").read_text(encoding="utf-8").splitlines()
    entities = data / "tagging/masakhaner_yor"
    return Language(lines[:3000] + lines[3400:], lines[3000:3400], (entities / "train.conll", entities / "test.conll"))


def hindi(data: Path, scratch: Path) -> Language:
    file, train, test = data / "tagging/ud_hindi_pud.conllu", scratch / "train.conllu", scratch / "test.conllu"
    train.write_text("\n\n".join(blocks(file)[:800]) + "\n\n", encoding="utf-8")
    test.write_text("\n\n".join(blocks(file)[800:]) + "\n\n", encoding="utf-8")
    return Language(sentences(train), sentences(test), (train, test))


def portuguese(data: Path, scratch: Path) -> Language:
    train, test = (data / f"tagging/ud_portuguese_gsd_{part}.conllu" for part in ("dev", "test"))
    return Language(sentences(train), sentences(test), (train, test))


# The language, and the number of its lines.
TEXTS: dict[str, tuple[Callable[[Path, Path], Language], int]] = {
    "yoruba-300": (yoruba, 300),
    "yoruba-1500": (yoruba, 1500),
    "yoruba-7000": (yoruba, 7000),
    "hindi-200": (hindi, 200),
    "hindi-800": (hindi, 800),
    "portuguese-250": (portuguese, 250),
    "portuguese-800": (portuguese, 800),
}
# What a way changes: the `uses` that a token needs, or a field of `Regularisation`.
WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "more-tokens": {"uses": bpe.ENOUGH_USES // 2},
    "most-tokens": {"uses": bpe.FEWEST_USES},
    "fewer-tokens": {"uses": bpe.ENOUGH_USES * 2},
    "less-dropout": {"dropout": 0.1},
    "more-dropout": {"dropout": 0.3},
    "no-bpe-dropout": {"bpe_dropout": 0.0},
    "as-for-few-passes": recipes.regularisation(1, 0)._asdict(),
    "as-for-some-passes": recipes.regularisation(recipes.FEW_PASSES, 0)._asdict(),
    "as-for-many-passes": recipes.regularisation(recipes.MANY_PASSES, 0)._asdict(),
    "as-for-much-text": {"uses": bpe.FEWEST_USES, **recipes.regularisation(1, 10**9)._asdict()},
}


def pretrained(lines: list[str], scored: list[str], out: Path, way: dict[str, Any], epochs: int) -> dict[str, Any]:
    def chosen(passes: float, tokens: int) -> recipes.Regularisation:
        return recipes.regularisation(passes, tokens)._replace(**{x: way[x] for x in way.keys() - {"uses"}})

    with (
        mock.patch.object(bpe, "ENOUGH_USES", way.get("uses", bpe.ENOUGH_USES)),
        mock.patch.object(plan, "regularisation", chosen),
    ):
        result = pretrain(out.parent / f"{len(lines)}.txt", out=out, num_train_epochs=epochs)
    found = MaskedLM(out, precision="int16").evaluate(scored)
    return {
        "vocabulary": json.loads((out / "config.json").read_bytes())["vocab_size"],
        "bits": found.bits_per_character,
        "of them for lengths": found.length_bits,
        "below the unigram loss": round(result.unigram_loss - result.masked_loss, 2),
        "kept step": f"{result.kept_step or result.steps} of {result.steps}",
    }


def tagging_score(model: Path, language: Language, out: Path) -> float:
    evaluation = finetune(model, task="tag", train=language.tagged[0], eval=language.tagged[1], out=out).evaluation
    assert evaluation
    return float(evaluation.scores.get("f1") or evaluation.scores["accuracy"])


def run(name: str, way: str, options: argparse.Namespace) -> dict[str, Any]:
    (read, count), folder = TEXTS[name], options.out / f"{name}, {options.passes} passes"
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{way}.json"
    outcome = json.loads(file.read_text()) if file.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        language = read(options.data, Path(scratch))
        (folder / f"{count}.txt").write_text("\n".join(language.lines[:count]), encoding="utf-8")
        outcome = outcome or pretrained(
            language.lines[:count], language.scored, folder / way, WAYS[way], options.passes
        )
        if options.tagger and "tagger" not in outcome:
            outcome["tagger"] = tagging_score(folder / way, language, Path(scratch, "tagger"))
    file.write_text(json.dumps(outcome))
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.small_corpora", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files that this script names")
    parser.add_argument("--only", nargs="+", choices=TEXTS, default=TEXTS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--passes", type=at_least(1), default=30)
    parser.add_argument("--tagger", action="store_true", help="also fine-tune each model to tag words")
    parser.add_argument("--out", type=Path, default=Path("build/bench-small-corpora"))
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.only:
        for way in options.ways:
            print(f"{name}, {way}: {run(name, way, options)}", flush=True)


if __name__ == "__main__":
    run_resumably(main)
