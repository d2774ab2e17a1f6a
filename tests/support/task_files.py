"""Small labelled sets, on the sentences of `text.py`, that a tiny model can learn.

The usual rows are drawn from 125 sentences, so those of any two seeds overlap. To score a model, ask for `new=True`:
up to 375 rows that differ from each other, from all the usual rows and from the corpus.
"""

import csv
import itertools
import json
import random

from support.text import DEEDS, PEOPLE, PLACES

# Each place with another one's first word, which bears on no label.
NEW_PLACES = [f"{word} {place.split(maxsplit=1)[1]}" for word in ("the", "a", "our", "his") for place in PLACES]
NEW_PLACES = [place for place in NEW_PLACES if place not in PLACES]


def parts(count, seed=0, new=False):
    chance = random.Random(seed)
    if new:
        return [list(row) for row in chance.sample(list(itertools.product(PEOPLE, DEEDS, NEW_PLACES)), count)]
    return [[chance.choice(options) for options in (PEOPLE, DEEDS, PLACES)] for _ in range(count)]


def classify_rows(count=160, seed=0, new=False):
    moods = dict(zip(DEEDS, ["moves", "moves", "makes", "stays", "makes"], strict=True))
    return [{"text": " ".join(row), "label": moods[row[1]]} for row in parts(count, seed, new)]


def multi_label_rows(count=160, seed=0, new=False):
    texts = [" ".join(row) for row in parts(count, seed, new)]
    return [{"text": text, "labels": [word for word in ("sailor", "river", "sang") if word in text]} for text in texts]


def regress_rows(count=160, seed=0, new=False):
    return [{"text": " ".join(row), "price": 1000.0 * (1 + PEOPLE.index(row[0]))} for row in parts(count, seed, new)]


def tag_rows(count=160, seed=0, new=False):
    rows = []
    for person, deed, place in parts(count, seed, new):
        who, does, where = person.split(), deed.split(), place.split()
        tags = ["B-who", *["I-who"] * (len(who) - 1), *["O"] * len(does), "B-where", *["I-where"] * (len(where) - 1)]
        rows.append({"tokens": [*who, *does, *where, "."], "tags": [*tags, "O"]})
    return rows


def qa_rows(count=160, seed=0, new=False):
    return [
        {"question": "Where?", "context": f"{' '.join(row)}.", "answer": row[2]}
        if number % 2
        else {"question": "Who?", "context": f"{' '.join(row)}.", "answer": row[0]}
        for number, row in enumerate(parts(count, seed, new))
    ]


def choice_rows(count=160, seed=0, new=False):
    rows = []
    for number, (person, deed, place) in enumerate(parts(count, seed, new)):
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
