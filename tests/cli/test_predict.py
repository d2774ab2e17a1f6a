import csv
import io
import json
import subprocess
import sys
import tracemalloc

import openpyxl
import pandas
import pytest
import torch
import transformers
from support.models import SMALL
from support.task_files import classify_rows, json_lines, write_rows

from trainer_scripts.files.table import Row
from trainer_scripts.files.writers import RowWriter

READERS = {
    "jsonl": lambda path: [json.loads(line) for line in path.read_text().splitlines()],
    "json": lambda path: json.loads(path.read_text()),
    "csv": lambda path: list(csv.DictReader(path.open(newline=""))),
    "tsv": lambda path: list(csv.DictReader(path.open(newline=""), delimiter="\t")),
    "parquet": lambda path: pandas.read_parquet(path).to_dict("records"),
    "xlsx": lambda path: pandas.read_excel(path, dtype=str).to_dict("records"),
}


@pytest.mark.parametrize("suffix", READERS)
def test_every_format_keeps_the_order_and_the_columns(cli, tuned, tmp_path, suffix):
    rows = [{"id": f"{number:04}", **row} for number, row in enumerate(classify_rows(600, seed=3))]
    command = [
        "predict",
        tuned("classify")[0],
        write_rows(tmp_path / "in.csv", rows),
        "--out",
        tmp_path / f"a.{suffix}",
    ]
    assert cli(*command, "--json").json["examples"] == 600
    written = READERS[suffix](tmp_path / f"a.{suffix}")
    assert list(written[0]) == ["id", "text", "label", "predicted_label", "probability", "truncated"]
    assert [{name: row[name] for name in rows[0]} for row in written] == rows
    assert sum(row["label"] == row["predicted_label"] for row in written) > 550
    cli(*command).refused("already exists")


def test_text_never_becomes_a_formula(cli, tuned, tmp_path):
    texts = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "-5"]
    file = write_rows(tmp_path / "in.jsonl", [{"text": text, "=head": 1} for text in texts])
    for name in ("a.csv", "a.xlsx"):
        assert cli("predict", tuned("classify")[0], file, "--out", tmp_path / name).code == 0
    written = READERS["csv"](tmp_path / "a.csv")
    assert [row["text"] for row in written] == [*(f"'{text}" for text in texts[:4]), "-5"] and "'=head" in written[0]
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert [(cell.value, cell.data_type) for cell in [*sheet["A"][1:], sheet["B1"]]] == [
        (x, "s") for x in [*texts, "=head"]
    ]


def test_a_fault_in_the_last_row_leaves_no_output(cli, tuned, tmp_path):
    model, file = tuned("classify")[0], write_rows(tmp_path / "in.jsonl", [*classify_rows(600), {"text": "a" * 40_000}])
    cli("predict", model, file, "--out", tmp_path / "a.xlsx").refused("line 601", ".csv")
    cli("predict", model, file, "--out", tmp_path / "a.doc").refused(".parquet")
    file.write_text(file.read_text() + "{")
    cli("predict", model, file).refused("line 602")
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_late_columns_and_mixed_types_reach_a_table(tmp_path):
    chunks = [[{"a": 1, "b": None, "c": []}], [{"a": "x", "b": 2.5, "c": [{"k": 1}], "d": True}]]
    for name in ("a.parquet", "a.csv"):
        RowWriter(tmp_path / name).write(iter(chunks), tmp_path / name)
    assert (tmp_path / "a.csv").read_text() == 'a,b,c,d\n1,,[],\nx,2.5,"[{""k"": 1}]",True\n'
    last = READERS["parquet"](tmp_path / "a.parquet")[1]
    assert (last["a"], last["b"], list(last["c"]), last["d"]) == ("x", 2.5, [{"k": 1}], True)


@pytest.mark.parametrize("suffix", READERS)
def test_writing_holds_no_rows(tmp_path, suffix):
    def peak(count):
        writer = RowWriter(tmp_path / f"a.{suffix}")
        writer.check(Row("", {}))
        tracemalloc.start()
        writer.write(([{"text": f"{n} {m} " * 300} for m in range(20)] for n in range(count)), writer.out)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(5) + 500_000 > peak(60)  # The rows of the second are 2 MB.


def test_blank_lines_keep_their_place_and_standard_input_is_read(cli, tuned, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffNA\r\n\r\nA young sailor wrote about".encode()))
    )
    outcome = cli("predict", tuned("classify")[0], "-")
    rows = json_lines(outcome)
    assert [row["text"] for row in rows] == ["NA", "", "A young sailor wrote about"] and "line 2" in outcome.err
    assert (
        rows[1] == {"text": "", "label": None, "probability": None, "truncated": None} and rows[2]["label"] == "makes"
    )


def test_a_pipe_is_answered_before_it_closes(tuned):
    command = [sys.executable, "-m", "trainer_scripts", "predict", tuned("qa")[0], "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        row = {"question": "Who?", "context": "The old miller wrote about a ruined chapel."}
        print(json.dumps(row), file=process.stdin, flush=True)
        answer = json.loads(process.stdout.readline())
    assert (answer["answer"], answer["start"], answer["end"], process.returncode) == ("The old miller", 0, 14, 0)


def test_entities_have_character_offsets_to_the_end_of_a_long_text(cli, tuned, tmp_path):
    text = "  A young sailor   wrote about our café in Évora. " * 30
    (row,) = json_lines(cli("predict", tuned("tag")[0], write_rows(tmp_path / "in.csv", [{"text": text.strip()}])))
    assert all(row["text"][entity["start"] : entity["end"]] == entity["text"] for entity in row["entities"])
    assert (row["entities"][0]["label"], row["entities"][0]["text"]) == ("who", "A young sailor")
    assert row["entities"][-1]["start"] > len(text) - 55


def test_choices_and_label_sets_are_named_as_in_the_training_file(cli, tuned):
    row = json_lines(cli("predict", *tuned("choice")[:2]))[0]
    assert (row["predicted_label"], row["choice"]) == ("B", row["choice2"])
    rows = json_lines(cli("predict", *tuned("multi_label")[:2]))
    assert sum(row["label"] == sorted(row["labels"]) for row in rows) > 140


def test_a_stock_checkpoint_gives_stocks_answers_and_needs_names_for_class_numbers(cli, tokenizer, tmp_path):
    config = transformers.RobertaConfig(**SMALL, id2label={0: "NO", 1: "YES"})
    stock = transformers.RobertaForSequenceClassification(config).eval()
    stock.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    rows = [
        {"sentence1": row["text"], "sentence2": "wrote about", "label": n % 2} for n, row in enumerate(classify_rows(9))
    ]
    file = write_rows(tmp_path / "in.tsv", rows)
    with torch.no_grad():
        inputs = tokenizer([row["sentence1"] for row in rows], ["wrote about"] * 9, padding=True, return_tensors="pt")
        expected = stock(**inputs).logits.softmax(1).max(1)
    predicted = json_lines(cli("predict", tmp_path / "model", file))
    assert [row["probability"] for row in predicted] == pytest.approx(expected.values.tolist(), abs=1e-5)
    accuracy = (expected.indices == torch.arange(9) % 2).float().mean().item()
    cli("evaluate", tmp_path / "model", file).refused("line 2: the labels are numbers", "--labels NO YES")
    for names, right in [(["NO", "YES"], accuracy), (["yes", "no"], 1 - accuracy)]:
        assert cli("evaluate", tmp_path / "model", file, "--json", "--labels", *names).json[
            "accuracy"
        ] == pytest.approx(right)


def test_a_txt_file_that_holds_a_table_or_tagged_words_is_read_as_in_training(cli, tuned, tmp_path):
    (tmp_path / "a.txt").write_text("text\tlabel\nA young sailor\tmoves\n", encoding="utf-16")
    assert [row["text"] for row in json_lines(cli("predict", tuned("classify")[0], tmp_path / "a.txt"))] == [
        "A young sailor"
    ]
    (tmp_path / "a.txt").write_text("A B-who\nsailor I-who\n\nsang O\n")
    assert [row["tokens"] for row in json_lines(cli("predict", tuned("tag")[0], tmp_path / "a.txt"))] == [
        ["A", "sailor"],
        ["sang"],
    ]


def test_a_table_on_standard_input_is_not_taken_for_lines(cli, tuned, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"text,label\nA young sailor,moves\n")))
    cli("predict", tuned("classify")[0], "-").refused("opens as a table does")
