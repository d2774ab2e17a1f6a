"""Cut the training and evaluation files of the quality table that are not used as they come.

python benchmarks/task_samples.py --sst2 SST-2/train.tsv --squad squadshifts_new_wiki.json --out FOLDER
"""

import argparse
import json
import random
from pathlib import Path

SST2_ROWS = 10_000
# Whole articles go to one side, and one question is taken from each paragraph.
QA_TRAINING, QA_SCORED, QA_SCORED_ARTICLES = 600, 150, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--sst2", "--squad", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    options, chance = parser.parse_args(), random.Random(0)
    options.out.mkdir()

    header, *rows = options.sst2.read_text(encoding="utf-8").splitlines(keepends=True)
    (options.out / "sst2_10k.tsv").write_text("".join([header, *chance.sample(rows, SST2_ROWS)]), encoding="utf-8")

    articles = json.loads(options.squad.read_text(encoding="utf-8"))["data"]
    sides = [("train", articles[QA_SCORED_ARTICLES:], QA_TRAINING), ("dev", articles[:QA_SCORED_ARTICLES], QA_SCORED)]
    for name, chosen, count in sides:
        paragraphs = chance.sample([paragraph for article in chosen for paragraph in article["paragraphs"]], count)
        document = {"data": [{"paragraphs": [{**p, "qas": [chance.choice(p["qas"])]} for p in paragraphs]}]}
        (options.out / f"wiki_{name}.json").write_text(json.dumps(document), encoding="utf-8")


if __name__ == "__main__":
    main()
