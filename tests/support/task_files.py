"""Small labelled sets, on the sentences of `text.py`, that a tiny model can learn."""

import csv
import json
import random

from support.text import DEEDS, PEOPLE, PLACES


def parts(count, seed=0):
    chance = random.Random(seed)
    return [[chance.choice(options) for options in (PEOPLE, DEEDS, PLACES)] for _ in range(count)]


def classify_rows(count=160, seed=0):
    moods = dict(zip(DEEDS, ["moves", "moves", "makes", "stays", "makes"], strict=True))
    return [{"text": " ".join(row), "label": moods[row[1]]} for row in parts(count, seed)]


def multi_label_rows(count=160):
    texts = [" ".join(row) for row in parts(count)]
    return [{"text": text, "labels": [word for word in ("sailor", "river", "sang") if word in text]} for text in texts]


def regress_rows(count=160):
    return [{"text": " ".join(row), "price": 1000.0 * (1 + PEOPLE.index(row[0]))} for row in parts(count)]


def tag_rows(count=160):
    rows = []
    for person, deed, place in parts(count):
        who, does, where = person.split(), deed.split(), place.split()
        tags = ["B-who", *["I-who"] * (len(who) - 1), *["O"] * len(does), "B-where", *["I-where"] * (len(where) - 1)]
        rows.append({"tokens": [*who, *does, *where, "."], "tags": [*tags, "O"]})
    return rows


def qa_rows(count=160):
    return [
        {"question": "Where?", "context": f"{' '.join(row)}.", "answer": row[2]}
        if number % 2
        else {"question": "Who?", "context": f"{' '.join(row)}.", "answer": row[0]}
        for number, row in enumerate(parts(count))
    ]


def choice_rows(count=160):
    rows = []
    for number, (person, deed, place) in enumerate(parts(count)):
        first, second = (deed, place) if number % 2 else (place, deed)
        rows.append({"premise": person, "choice1": first, "choice2": second, "label": "A" if number % 2 else "B"})
    return rows


def write_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as stream:
        if path.suffix == ".jsonl":
            stream.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(stream, list(rows[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def json_lines(outcome):
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]
