"""`review` on files, and `finetune` on the sheets that it writes."""

import csv
import json

import openpyxl
import pandas as pd
import pytest
from support.processes import run_python
from support.task_files import classify_rows, write_rows

from trainer_scripts import InputError, Predictor, finetune, review

pytestmark = pytest.mark.usefixtures("one_fold")

ROWS = classify_rows(200, new=True)
TRUTH = {row["text"]: row["label"] for row in ROWS}
NOUNS = ["car", "hat", "bird", "door", "apple"]
OURS = ["row", "review", "suggested_label"]


def read(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def filled_in(file):
    rows = [row | {"label": TRUTH[row["text"]]} if row["review"] else row for row in read(file)]
    return write_rows(file, rows)


@pytest.fixture(scope="module")
def minilm(download):
    return download("sentence-transformers/all-MiniLM-L6-v2")


def test_the_loop_goes_from_no_labels_to_a_classifier(cli, minilm, tmp_path):
    sheet = write_rows(tmp_path / "0.csv", [{"text": text} for text in TRUTH])
    for number in (1, 2, 3):
        result = cli("review", minilm, sheet, "--out", sheet := tmp_path / f"{number}.csv", "--json").json
        assert (result["labelled"], result["to_label"]) == (50 * (number - 1), 50)
        assert ("accuracy" in result) == (number == 3)
        rows = read(sheet)
        assert [row["review"] for row in rows[:50]] == ["label"] * 50 and not any(row["label"] for row in rows[:50])
        assert [row["text"] for row in sorted(rows, key=lambda row: int(row["row"]))] == list(TRUTH)
        filled_in(sheet)
    assert 20 <= result["scored"] < 100 and result["accuracy"] > 0.9
    tuned = finetune(minilm, task="classify", train=sheet, max_steps=1, out=tmp_path / "model")
    assert (tuned.train_examples, tuned.unlabelled, tuned.guessed) == (150, 50, None)
    left = [row["text"] for row in read(sheet) if not row["label"]]
    assert sum(x.label == TRUTH[text] for text, x in zip(left, Predictor(tuned.out).predict(left), strict=True)) > 45


def test_wrong_and_misspelt_labels_come_first_and_stay_as_they_are(minilm, tmp_path):
    slips = {7: "stays" if ROWS[7]["label"] != "stays" else "moves", 30: ROWS[30]["label"] + "s"}
    rows = [row | {"label": slips.get(number, row["label"])} for number, row in enumerate(ROWS)]
    assert review(minilm, rows, out=tmp_path / "a.csv").to_label == 0
    first = {int(row["row"]) - 1: row for row in read(tmp_path / "a.csv")[:2]}
    assert {number: (row["review"], row["label"], row["suggested_label"]) for number, row in first.items()} == {
        number: ("check", label, ROWS[number]["label"]) for number, label in slips.items()
    }


@pytest.mark.parametrize("suffixes", ["csv csv", "xlsx xlsx", "tsv xlsx", "parquet parquet", "jsonl json"])
def test_two_rounds_lose_no_row_column_or_value(base, tmp_path, suffixes):
    notes = ["=1+1", "'=1+1", "- a list", "007", "two\nlines", ' é, "so" ']
    rows = [{"review": row["text"], "row": note, "label": None} for row, note in zip(ROWS, notes, strict=False)]
    rows[0]["label"], rows[1]["label"], rows[2]["review"] = "+1 star", "no", None
    sheet = write_rows(tmp_path / "0.jsonl", rows)
    for number, suffix in enumerate([*suffixes.split(), "jsonl"], start=1):
        sheet = review(base, sheet, text="review", out=tmp_path / f"{number}.{suffix}").out
    written = sorted(map(json.loads, (tmp_path / "3.jsonl").read_text().splitlines()), key=lambda x: x["labelling_row"])
    assert list(written[0]) == [*rows[0], *(f"labelling_{name}" for name in OURS)]
    assert [{name: row[name] or None for name in rows[0]} for row in written] == rows


def test_a_workbook_offers_the_classes(cli, base, tmp_path):
    (tmp_path / "classes.txt").write_bytes("\ufeffmoves = walks or runs\r\n\r\nmakes, bakes\r\n".encode())
    (tmp_path / "texts.txt").write_text("\n".join(list(TRUTH)[:9]))
    flags = ["--labels-from", tmp_path / "classes.txt", "--out", tmp_path / "a.xlsx", "--json"]
    assert cli("review", base, tmp_path / "texts.txt", *flags).json["classes"] == 2
    workbook = openpyxl.load_workbook(tmp_path / "a.xlsx")
    [offer] = workbook.active.data_validations.dataValidation
    assert [cell.value for cell in workbook.active[1]] == ["text", "label", *OURS]
    assert (str(offer.sqref), offer.formula1) == ("B2:B10", "choices!$A$1:$A$2")
    assert {cell.value for cell in workbook["choices"]["A"]} == {"moves", "makes, bakes"}


def test_a_csv_file_comes_back_as_its_spreadsheet_reads_it(base, tmp_path):
    (tmp_path / "0.csv").write_text("text;label\nCafé, £3;\nTea;\n", encoding="cp1252")
    for number in (1, 2):
        review(base, tmp_path / f"{number - 1}.csv", encoding="cp1252", out=tmp_path / f"{number}.csv")
    written = (tmp_path / "2.csv").read_text(encoding="utf-8")
    assert written.startswith("\ufefftext;label;row;") and "\nCafé, £3;;1;label;" in written


def test_copies_are_marked_once_and_never_beside_a_labelled_one(base, tmp_path):
    texts = list(TRUTH)[:6]
    rows = [{"text": text, "label": None} for text in [*texts, *map(str.upper, texts)]]
    rows[0]["label"] = "known"
    review(base, rows, out=tmp_path / "a.csv")
    written = read(tmp_path / "a.csv")
    assert sorted(row["text"] for row in written if row["review"]) == sorted(texts[1:])
    assert [row["suggested_label"] for row in written if row["row"] == "7"] == ["known"]


def test_a_suggestion_is_no_label(minilm, tmp_path):
    sheet = review(minilm, list(TRUTH)[:20], labels=["moves", "makes"], out=tmp_path / "a.xlsx").out
    assert pd.read_excel(sheet).suggested_label.notna().all()
    assert review(minilm, sheet, out=tmp_path / "b.csv").labelled == 0
    with pytest.raises(InputError, match="no row has a label"):
        finetune(minilm, task="classify", train=sheet, out=tmp_path / "model")


def test_guessed_labels_are_trained_on_and_never_scored(minilm, tmp_path):
    things = {"fruit": "apples pears plums cherries", "vehicles": "cars trucks buses vans", "dogs": "poodles terriers"}
    forms = ["{}", "two {}", "some {}", "the {}", "many {}", "our {}"]
    texts = [form.format(word) for words in things.values() for word in words.split() for form in forms]
    rows = [{"text": text, "label": None} for text in texts]
    result = finetune(minilm, task="classify", train=rows, labels=list(things), max_steps=1, out=tmp_path)
    assert (result.unlabelled, result.guessed, result.evaluation) == (60, 30, None)
    assert [x.label for x in Predictor(tmp_path).predict(["peaches", "lorries", "spaniels"])] == list(things)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("text,label\n,x\nb,y\n", [], "line 2: has a label, and no text"),
        ("sentence1,sentence2,label\na,b,x\n", [], "one text and one label a row"),
        ('text,label\na,"[""x"", ""y""]"\n', [], "line 2: has 2 labels"),
        ("text\na\n", ["--label", "kind"], "'kind'"),
        ("text\na\n", ["--count", "0"], "--count"),
        ("text\na\n", ["--out", "a.csv"], "a.csv"),
        ("x\ny\nX\n", ["--labels-from", "a.csv"], "line 3: has the label 'X' again"),
        ("x=\ny\n", ["--labels-from", "a.csv"], "line 1: is not LABEL=WORDS"),
        ("x\ny\n", ["--labels-from", "a.csv", "--labels", "x", "y"], "only one of --labels and --labels-from"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(cli, base, tmp_path, monkeypatch, content, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(content)
    cli("review", base, "a.csv", *flags, *([] if "--out" in flags else ["--out", "b.csv"])).refused(message)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.csv", content)]


def test_it_imports_no_torch(base, tmp_path):
    code = f"import sys, trainer_scripts as t; t.review({str(base)!r}, {ROWS[:30]!r}, out='a.csv'); print(*sys.modules)"
    assert "torch" not in run_python(code, cwd=tmp_path).stdout.split() and len(read(tmp_path / "a.csv")) == 30


def test_a_report_on_many_classes_ends_with_what_matters(minilm, tmp_path):
    names = [f"{colour} {thing}" for colour in ("red", "green", "blue", "black", "pink") for thing in NOUNS]
    finetune(minilm, task="classify", labels=names, out=tmp_path)
    rows = [{"text": f"a {name}", "label": name} for name in names] + [{"text": "the red car", "label": "blue hat"}]
    scores, worst, confused = str(Predictor(tmp_path).evaluate(rows)).split("\n\n")[-3:]
    assert scores.startswith("matthews") and {x[:7] for x in worst.splitlines()[1:3]} == {"blue ha", "red car"}
    assert confused.splitlines()[1].split() == ["blue", "hat", "red", "car", "1"]
