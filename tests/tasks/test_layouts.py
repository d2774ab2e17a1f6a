"""Files whose layout only their content shows: read as records, or refused with a remedy that works."""

import json
import re
import shlex
import subprocess

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from datasets import Dataset, load_from_disk
from hypothesis import given
from hypothesis import strategies as st
from support.task_files import classify_rows, json_lines, write_rows
from support.text import prose

from tokenization.errors import InputError
from trainer_scripts import Embedder, Predictor, finetune, prepare

pytestmark = pytest.mark.usefixtures("one_fold")

ROWS = [
    (f"Sales at mill {n} , the oldest , {verb} .", label)
    for n in range(4)
    for verb, label in [("rose", "UP:a"), ("fell", "DOWN:b")]
]
PLAIN_ROWS = [(text, label[-1]) for text, label in ROWS]


def contents(task, examples):
    return [(example.inputs[0], task.labels[example.target]) for example in examples]


@pytest.fixture(scope="module")
def classifier(tuned):
    return Predictor.from_pretrained(tuned("classify")[0])


@pytest.fixture(scope="module")
def embedder(base):
    return Embedder.from_pretrained(base)


@pytest.mark.parametrize(
    ("name", "line", "rows"),
    [("a b.txt", "{0}@{1}", PLAIN_ROWS), ("a.label", "{1} {0}", ROWS), ("train_text.txt", "{0}", PLAIN_ROWS)],
)
def test_the_remedy_for_a_layout_that_is_not_read_works(read, tmp_path, name, line, rows):
    (tmp_path / "train_labels.txt").write_text("".join(f"{label}\n" for _, label in rows))
    with pytest.raises(InputError) as refusal:
        read(name, "".join(line.format(*row) + "\n" for row in rows))
    command, flags = re.search(r"(?i)run: (.*)\nThen give rows.tsv, with (.*)\.", str(refusal.value)).groups()
    subprocess.run(command, shell=True, check=True, cwd=tmp_path)
    assert contents(*read("rows.tsv", None, "classify", *shlex.split(flags))) == rows


@pytest.mark.parametrize("spelt", [list, lambda row: row[::-1], lambda row: {"text": row[0], "label": row[1]}])
def test_a_json_file_of_named_splits_is_read_by_name(read, spelt):
    splits = json.dumps({"train": list(map(spelt, PLAIN_ROWS)), "oos_val": list(map(spelt, PLAIN_ROWS[:2]))})
    with pytest.raises(InputError, match="has the splits train, oos_val. Name one, as in .*a.json@train"):
        read("a.json", splits)
    assert contents(*read("a.json@train", None)) == PLAIN_ROWS
    with pytest.raises(InputError, match="has no split 'dev'. Name one of: train, oos_val"):
        read("a.json@dev", None)


def test_a_model_from_a_split_of_lists_reads_the_other_splits(cli, base, tmp_path):
    splits = {
        name: [[x["text"], x["label"]] for x in classify_rows(count)] for name, count in [("train", 40), ("test", 2)]
    }
    (file := tmp_path / "a.json").write_text(json.dumps(splits))
    finetune(base, task="classify", train=f"{file}@train", out=tmp_path / "out", epochs=1)
    assert cli("evaluate", tmp_path / "out", f"{file}@test", "--json").json["examples"] == 2
    assert [row["1"] for row in json_lines(cli("predict", tmp_path / "out", f"{file}@test"))] == [
        x for x, _ in splits["test"]
    ]


@pytest.mark.parametrize("name", ["wiki_00", "rows.txt", "rows.csv"])
@pytest.mark.parametrize("form", ["JSON Lines", "doc"])
def test_records_are_records_under_any_name(cli, tuned, tokenizer_folder, tmp_path, name, form):
    texts = [f"Mühle {n}\n{text}" for n, text in enumerate(prose(0, 30))]
    docs = "".join(
        f'<doc id="{n}" url="https://example.org" title="A &quot;B&quot;">\n{x}\n\n</doc>\n'
        for n, x in enumerate(texts)
    )
    clean = write_rows(tmp_path / "clean.jsonl", [{"id": "7", "text": text} for text in texts])
    (file := tmp_path / name).write_text(docs if form == "doc" else clean.read_text(), encoding="utf-8")
    found, wanted = (prepare(x, tokenizer=tokenizer_folder, out=tmp_path / f"{x.name}.out") for x in (file, clean))
    assert (found.documents, found.digest) == (30, wanted.digest) and len(load_from_disk(found.out)["train"])
    assert [row["text"] for row in json_lines(cli("predict", tuned("classify")[0], file))] == texts


@given(
    filled=st.lists(st.booleans(), max_size=6).map(lambda filled: [*filled, True]),
    name=st.sampled_from(["a.csv", "a.tsv", "a.xlsx", "a.jsonl", "a.parquet", "typed.csv", "windows.csv"]),
    has_ids=st.booleans(),
)
def test_output_row_n_belongs_to_input_row_n(embedder, tmp_path_factory, filled, name, has_ids):
    texts, file = [f"Text {n}" if x else None for n, x in enumerate(filled)], tmp_path_factory.mktemp("rows") / name
    frame = pd.DataFrame({"id": [text and text[5:] for text in texts], "text": texts}).iloc[:, int(not has_ids) :]
    if name in ("typed.csv", "windows.csv"):
        lines = [
            ",".join(frame),
            *(",".join(row) if is_filled else "" for row, is_filled in zip(frame.values, filled, strict=True)),
        ]
        file.write_bytes("".join(line + ("\n" if name == "typed.csv" else "\r\r\n") for line in [*lines, ""]).encode())
    elif name.endswith("sv"):
        frame.to_csv(file, index=False, sep="," if name == "a.csv" else "\t")
    elif name == "a.jsonl":
        frame.to_json(file, orient="records", lines=True)
    else:
        (frame.to_excel if name == "a.xlsx" else frame.to_parquet)(file, index=False)
    vectors = embedder.embed(file)
    assert np.array_equal(vectors, embedder.embed(texts)) and vectors.any(axis=1).tolist() == filled


def test_a_blank_last_row_and_a_repeated_header_keep_their_place(cli, tuned, tmp_path):
    (file := tmp_path / "a.csv").write_text("id,text\n1,The miller\nid,text\n2,A sailor\n,\n")
    found = json_lines(cli("predict", tuned("classify")[0], file))
    assert [(row["id"], bool(row["label"])) for row in found] == [("1", True), ("", False), ("2", True), ("", False)]


@pytest.mark.parametrize("column", ["label", "sentiment", "predicted_label", "verdict"])
def test_a_label_column_is_never_the_text(classifier, column):
    with pytest.raises(InputError, match="no obvious text column"):
        classifier.predict([{"id": 1, column: "moves"}, {"id": 2, column: "Stays"}])


def test_every_holder_of_rows_gives_the_same_predictions_and_says_what_it_took(classifier, tmp_path):
    frame = pd.DataFrame(classify_rows(5))
    wanted = classifier.predict(frame)
    reversed_texts = Dataset.from_dict({"text": [text[::-1] for text in frame["text"]]})
    for rows in [
        frame.set_index("text"),
        frame[["text"]].values,
        polars.from_pandas(frame),
        polars.from_pandas(frame).lazy(),
        polars.Series(frame["text"]),
        pyarrow.Table.from_pandas(frame),
        pd.read_csv(write_rows(tmp_path / "a.csv", classify_rows(5)), chunksize=2),
        reversed_texts.with_transform(lambda batch: {"text": [text[::-1] for text in batch["text"]]}),
    ]:
        assert classifier.predict(rows) == wanted
    assert wanted.assumed == ["text from column 'text'"]
    assert classifier.evaluate(frame).assumed == ["text from column 'text'; label from column 'label'"]


def test_sets_are_several_labels_and_a_hierarchy_is_as_the_flag_says(base, tmp_path):
    def labels(name, cells, **options):
        rows = [{"text": f"Text {n}", "label": cells[n % 2]} for n in range(20)]
        finetune(
            base,
            task="classify",
            train=polars.DataFrame(rows) if options else rows,
            out=tmp_path / name,
            max_steps=1,
            **options,
        )
        task = Predictor(tmp_path / name).task
        return task.labels, task.multi_label

    assert labels("sets", [{"a", "b"}, frozenset("c")]) == (("a", "b", "c"), True)
    assert labels("several", ["a|b", "a|c"], multi_label=True) == (("a", "b", "c"), True)
    assert labels("one", ["a|b", "a|c"], multi_label=False) == (("a|b", "a|c"), False)


def test_only_training_needs_an_answer_to_be_in_its_context(read):
    row = {
        "question": "磨坊建在哪里？",
        "context": "磨坊建在北方的山谷，河水推动木轮。",
        "answers": ["北方的山谷。", "北方的山谷"],
    }
    assert read("a.jsonl", json.dumps(row), "qa")[1][0].target[0] == ("北方的山谷", 4)
