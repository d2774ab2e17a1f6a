"""Files that can be taken for something else, and results that can mislead."""

import io
import json
import shutil
import sys
import zipfile

import openpyxl
import pytest
from support.task_files import classify_rows, json_lines, qa_rows, write_rows

from tokenization.errors import InputError
from trainer_scripts.finetuning.report import Finetuned
from trainer_scripts.tasks.shared.reader import LONGEST_WHOLE_TEXT


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def workbook(*rows):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(stream)
    return stream.getvalue()


@pytest.fixture
def predicted(cli, tuned, tmp_path):
    def run(name, content, *flags, kind="classify"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("predict", tuned(kind)[0], tmp_path / name, *flags)

    return run


def test_fasttext_labels_are_read(read):
    task, examples = read("train.txt", "__label__good A fine film\n__label__bad Dull\n")
    assert [(x.inputs, task.labels[x.target]) for x in examples] == [(["A fine film"], "good"), (["Dull"], "bad")]


def test_the_advice_for_an_absent_list_works_and_multi_label_is_said(read, capsys):
    rows = [{"text": "a"}, {"text": "b", "topics": ["x"]}, {"text": "c", "topics": ["y"]}]
    with pytest.raises(InputError, match=r"line 1: .* write \[\]"):
        read("rows.jsonl", lines(*rows))
    assert read("rows.jsonl", lines({**rows[0], "topics": []}, *rows[1:]))[0].multi_label
    assert "multi-label, since 1 row(s) have no label or several; the first is line 1" in capsys.readouterr().err


def test_a_thousand_is_not_one(read):
    assert read("rows.tsv", "text\tlabel\na\t1,000\nb\t1\nc\t1.0\nd\t1.000\n")[0].labels == ("1", "1,000", "1.000")


@pytest.mark.parametrize("last", ["Total,9", "All of it,10"])
def test_a_total_is_refused_unless_it_is_moved_up(read, last):
    with pytest.raises(InputError, match="line 5 looks like a total"):
        read("rows.csv", f"text,label\na,1\nb,2\nc,7\n{last}\n", "regress")
    assert len(read("rows.csv", f"text,label\na,1\nb,2\n{last}\nc,7\n", "regress")[1]) == 4


@pytest.mark.parametrize(("label", "cause"), [("#N/A", "an error"), ('=IF(1,"x")', "never computed")])
def test_a_cell_without_a_value_is_refused_by_row(read, label, cause):
    with pytest.raises(InputError, match=f"row 3: column 'label' .*{cause}"):
        read("rows.xlsx", workbook(["text", "label"], ["a", "x"], ["b", label], ["c", "y"]))


def test_a_workbooks_line_break_is_one(read):
    assert read("rows.xlsx", workbook(["text", "label"], ["a_x000D_\nb", "x"], ["c", "y"]))[1][0].inputs == ["a\nb"]


def test_a_workbook_that_unpacks_to_too_much_is_refused(read):
    stream = io.BytesIO(workbook(["text", "label"]))
    with zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/large.xml", "a" * 30_000_000)
    with pytest.raises(InputError, match="unpacks to"):
        read("rows.xlsx", stream.getvalue())


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("answer.json", json.dumps({"message": "ok", "reviews": [{"text": "a"}, {"text": "b"}]}), ["a", "b"]),
        ("lines.txt", "Review\tthe draft\nSecond\nThird\n", ["Review\tthe draft", "Second", "Third"]),
        ("spaces.csv", 'id,text\n1,  two spaces\n2,"a\r\nb"\n', ["  two spaces", "a\r\nb"]),
    ],
)
def test_every_text_comes_back_as_it_was(predicted, name, content, texts):
    assert [row["text"] for row in json_lines(predicted(name, content))] == texts


def test_an_answers_offsets_count_in_the_cell_as_it_was_typed(predicted):
    context = "\r\n\r\n" + qa_rows()[1]["context"]
    rows = f'question,context\nWhere?,"{context}"\nWhere?,"{context.replace(chr(13), "")}"\n'
    windows, unix = json_lines(predicted("rows.csv", rows, kind="qa"))
    assert context[windows["start"] : windows["end"]] == windows["answer"] == unix["answer"] != ""


def test_a_column_has_one_meaning(cli, tuned, predicted, monkeypatch):
    rows = lines(*[{"text": "a"}] * 70, {"text": "b", "label": "gold"})
    assert [row.get("label") for row in json_lines(predicted("late.jsonl", rows))] == [None] * 70 + ["gold"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(rows.encode()))))
    last = json_lines(cli("predict", tuned("classify")[0], "-"))[-1]
    assert last["input_label"] == "gold" != last["label"]


def test_a_long_passage_is_cut_and_its_question_is_not(read, encoder):
    row = {"article": "The old miller sang. " * 40, "question": "Who?", "options": ["a", "b"], "answer": "A"}
    task, (example,) = read("race.jsonl", lines(row), "choice")
    first = task.encode(example.inputs).sequences[0]
    assert len(first) == encoder.max_length and encoder.backend.decode(first).endswith(" Who?a")


def test_evaluate_scores_the_answers_that_predict_gives(cli, tuned, tmp_path):
    model, rows = tuned("qa")[0], [{"question": "Why?", "context": "It is so.", "answer": ""}, *qa_rows(9)]
    for folder in (model, lenient := shutil.copytree(model, tmp_path / "lenient")):
        config = (lenient / "config.json").read_text()
        (lenient / "config.json").write_text(config.replace('"always_answers": true', '"always_answers": false'))
        given = json_lines(cli("predict", folder, write_rows(tmp_path / "rows.jsonl", rows)))
        same = [{**row, "answer": answer["predicted_answer"] or []} for row, answer in zip(rows, given, strict=True)]
        assert cli("evaluate", folder, write_rows(tmp_path / "same.jsonl", same), "--json").json["exact_match"] == 1


def test_only_the_start_of_a_huge_text_is_encoded(encoder, monkeypatch):
    text, sizes, encode = "The old miller sang. " * 50_000, [], encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda text: sizes.append(len(text)) or encode(text))
    assert (
        encoder.encode_truncated(text, text) == encoder.encode_truncated(text[:999], text[:999])
        and max(sizes) < 100_000
    )


def test_a_text_that_is_read_whole_has_a_limit(predicted):
    predicted("long.txt", "a" * (LONGEST_WHOLE_TEXT + 1), kind="tag").refused("line 1", "5,000,000")


def test_a_model_that_learned_nothing_is_not_recommended(cli, base, tmp_path):
    rows = [{"text": f"{n} " + "The old miller sang. " * 9, "label": "ab"[n % 4 == 0]} for n in range(20)]
    flags = ["--task", "classify", "--train", write_rows(tmp_path / "rows.csv", rows), "--max_steps", 1]
    outcome = cli("finetune", base, *flags, "--learning_rate", 0, "--out", tmp_path / "out")
    assert outcome.code == 0 and "Use it" not in outcome.err
    assert all(warning in outcome.err for warning in ("no better than", "chance decides", "were truncated"))


def test_a_good_model_raises_no_doubt(tuned):
    assert Finetuned.of_json({**tuned("classify")[2], "examples": 100, "accuracy_interval": [0.9, 1]}).doubts() == []


def test_trainers_strategies_are_honoured_or_refused(cli, base, tmp_path):
    rows = write_rows(tmp_path / "rows.csv", classify_rows(40))
    command = ["finetune", base, "--task", "classify", "--train", rows, "--no-few-shot", "--epochs", 3]
    for strategy, scorings in [("no", 1), ("epoch", 3)]:
        outcome = cli(*command, "--eval_strategy", strategy, "--save_strategy", strategy, "--out", tmp_path / strategy)
        assert outcome.code == 0 and outcome.err.count(": accuracy") == scorings
    choosing = ["--metric_for_best_model", "f1", "--out", tmp_path / "out"]
    cli(*command, "--save_strategy", "no", *choosing).refused("each epoch scored and saved")
