"""Turn COPA's XML into a table for `--task choice`.

    python benchmarks/copa_table.py copa_test.xml copa_test.csv

The question becomes a connective, so that a premise and a choice read as one sentence.
"""

import argparse
import csv
from pathlib import Path
from xml.etree import ElementTree

CONNECTIVES = {"cause": "because", "effect": "so"}


def write_table(source: Path, out: Path) -> None:
    items = ElementTree.parse(source).findall("item")
    with out.open("x", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["id", "premise", "choice1", "choice2", "label"])
        for item in items:
            premise, *choices = (item.findtext(tag, "").strip() for tag in ("p", "a1", "a2"))
            opening = f"{premise.rstrip('.')} {CONNECTIVES[item.attrib['asks-for']]}"
            writer.writerow([item.get("id"), opening, *choices, item.get("most-plausible-alternative")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path, help="a new .csv file")
    options = parser.parse_args()
    try:
        write_table(options.source, options.out)
    except (OSError, ElementTree.ParseError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
