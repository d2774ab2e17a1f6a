"""What we write opens, reads back equal, and keeps users' text as text."""

import datetime
import decimal
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.task_files import write_rows

from trainer_scripts.cli import main
from trainer_scripts.files.opening import TableOptions, open_table
from trainer_scripts.files.writers import FORMULA, RowWriter

LETTERS = st.characters(exclude_categories=["Cs", "Cc", "Cn"], exclude_characters="\ufeff")
PIECES = st.one_of(st.text(LETTERS, max_size=4), st.sampled_from([*',;|\t"\n ', "_x000D_", "#N/A", "007"]))
CELLS = st.lists(PIECES, max_size=6).map("".join).filter(lambda text: text.strip() and not FORMULA.match(text))


def written(path, *chunks):
    RowWriter(path).write(chunks, path)
    table = open_table(str(path), TableOptions(None, lambda cells: "text" in cells, lambda _: False))
    return [row.values for row in table.rows()]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet", "xlsx"])
@given(rows=st.lists(st.fixed_dictionaries({"text": CELLS, "label": CELLS}), min_size=1, max_size=4))
def test_what_is_written_reads_back_equal(tmp_path_factory, suffix, rows):
    assert written(tmp_path_factory.mktemp("rows") / f"rows.{suffix}", rows) == rows


def test_parquet_takes_what_no_one_type_holds(tmp_path):
    deep = json.loads("[" * 90 + "]" * 90)
    chunks = [[{"text": "a\ud83db", "k\ud83d": 1, "id": 2**53 + 1, "deep": deep}], [{"text": "b", "id": 0.5}]]
    first, second = written(tmp_path / "rows.parquet", *chunks)
    assert first == {"text": "a\ufffdb", "k\ufffd": 1, "id": "9007199254740993", "deep": json.dumps(deep)}
    assert second["id"] == "0.5"


def test_parquet_keeps_its_types(cli, tuned, tmp_path):
    columns = {
        "text": pyarrow.array(["a"], pyarrow.large_string()),
        "small": pyarrow.array([1], pyarrow.int8()),
        "empty": pyarrow.array([None], pyarrow.float32()),
        "price": pyarrow.array([decimal.Decimal("1.50")], pyarrow.decimal128(9, 2)),
        "when": pyarrow.array([datetime.datetime(2020, 1, 2)], pyarrow.timestamp("ms", "UTC")),
        "kind": pyarrow.array(["x"]).dictionary_encode(),
    }
    pyarrow.parquet.write_table(table := pyarrow.table(columns), tmp_path / "in.parquet")
    assert cli("predict", tuned("classify")[0], tmp_path / "in.parquet", "--out", tmp_path / "out.parquet").code == 0
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").select(list(columns)).equals(table)


@pytest.mark.parametrize(
    ("line", "suffix", "cause"),
    [
        ('{"text": "a\\uffffb"}', "xlsx", "does not fit a workbook"),
        ('{"text": "a", "\\u0001": 1}', "xlsx", "does not fit a workbook"),
        ('{"text": "a", "deep": ' + "[" * 600 + "]" * 600 + "}", "csv", "nested over 100"),
    ],
    ids=["noncharacter", "header", "deep"],
)
def test_what_cannot_be_written_is_refused_first(cli, tuned, tmp_path, line, suffix, cause):
    (tmp_path / "in.jsonl").write_text(line)
    cli("predict", tuned("classify")[0], tmp_path / "in.jsonl", "--out", tmp_path / f"a.{suffix}").refused(cause)


def test_labels_command_neither_the_card_nor_the_terminal(cli, base, tmp_path):
    labels = ["a\n```\n# Heading\n<img src=x>", "\x1b[31mred\x9b0m"]
    name, escaped = ("[b]`.jsonl", r"\[b\]\`.jsonl") if sys.platform == "win32" else ("<b>|.jsonl", r"\<b\>\|.jsonl")
    rows = write_rows(tmp_path / name, [{"text": f"Text {n}", "label": labels[n % 2]} for n in range(20)])
    outcome = cli("finetune", base, "--task", "classify", "--train", rows, "--max_steps", 1, "--out", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text(encoding="utf-8")
    assert outcome.code == 0 and not {"\x1b", "\x9b"} & set(outcome.out + outcome.err + card)
    assert "\n# Heading" not in card and "\n````text\n" in card and escaped in card


def test_standard_output_is_utf8_on_any_console(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(tuned("classify")[0]), str(write_rows(tmp_path / "in.jsonl", [{"text": "é 女 🙂"}]))])
    assert json.loads(console.buffer.getvalue().decode())["text"] == "é 女 🙂"
