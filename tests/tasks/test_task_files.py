import gzip
import json

import datasets
import openpyxl
import pandas
import pytest

from tokenization.errors import InputError
from trainer_scripts.tasks.shared.labels import LabelIds

TEXTS, LABELS = ["NA", 'She said "no, thanks"', "null", "Évora; at last"], ["007", "Good", "Good", "7"]
FRAME = pandas.DataFrame({"text": TEXTS, "label": LABELS})
CSV = FRAME.to_csv(index=False)
TSV = "".join(f"{text}\t{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))


def contents(task, examples):
    return [example.inputs[0] for example in examples], [task.labels[example.target] for example in examples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv.gz", gzip.compress(CSV.encode())),
        ("a.csv", FRAME.to_csv(sep=";")),
        ("a.csv", "Survey of 2020,\n\n" + CSV.replace("\n", "\n,\n")),
        ("a.csv", CSV.replace("text,label", " Text , LABEL ").replace("007", " 007 ")),
        ("a.csv", CSV.replace("text,label", "text,verdict")),
        ("a.csv", CSV.replace("null", "text,label\nnull")),
        ("a.tsv", "sentence\tlabel\n" + TSV),
        ("a.txt", "sentence\tlabel\n" + TSV),
        ("a.jsonl", FRAME.to_json(orient="records", lines=True)),
        *(("a.json", FRAME.to_json(orient=orient)) for orient in ("records", "columns", "split", "index")),
        ("a.json", json.dumps(FRAME.to_dict("list"))),
        ("a.parquet", FRAME.to_parquet()),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_form_gives_the_rows_as_typed(read, name, content):
    assert contents(*read(name, content)) == (TEXTS, LABELS)


def test_a_workbook_with_a_cover_sheet_a_title_and_a_padded_number(read, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Survey"], [], ["Text", "Label"], *zip(TEXTS, [7, "Good", "Good", 7], strict=True)]:
        workbook.active.append(row)
    workbook.active["B4"].number_format = "000"
    workbook.create_sheet("Read me", 0).append(["Collected in May"])
    workbook.save(tmp_path / "a.xlsx")
    assert contents(*read("a.xlsx", None)) == contents(*read("a.xlsx@sheet", None)) == (TEXTS, LABELS)
    with pytest.raises(InputError, match="Name one of: Read me, Sheet"):
        read("a.xlsx@Data", None)


def test_class_numbers_from_the_datasets_library_get_their_names(read, tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features).to_parquet(tmp_path / "a.parquet")
    assert contents(*read("a.parquet", None))[1] == ["yes", "no"]


@pytest.mark.parametrize("header", ["", "text\tlabel\n"])
def test_column_numbers_lose_no_row_and_read_no_header_as_one(read, header):
    assert contents(*read("a.tsv", header + TSV, "classify", "--text", "1", "--label", "2")) == (TEXTS, LABELS)


def test_unbalanced_quotes_in_a_tsv_swallow_no_row(read):
    _, examples = read("a.tsv", '\ufeffQuality\t#1 ID\t#1 String\t#2 String\n1\t5\t"a\tb\n0\t6\tc\td"\n1\t7\te\tf\n')
    assert [example.inputs for example in examples] == [['"a', "b"], ["c", 'd"'], ["e", "f"]]


def test_spellings_of_a_label_are_one_class(read):
    task, examples = read("a.csv", "text,label\na,Good\nb,good \nc,Good\nc,Ｇood.\nd,1\ne,1.0\nf,1\n")
    assert task.labels == ("1", "Good") and [example.target for example in examples] == [1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("text,label\na,x|y\nb,y\nc,[]\n", []),
        ('text,label\na,"x, y"\nb,y\nc,[]\nd,x\n', []),
        ("text,label\na,\"['x', 'y']\"\nb,['y']\nc,[]\n", []),
        ("text,label\na,['x' 'y']\nb,['y']\nc,[]\n", []),
        ("text,label\na,\"{'y', 'x'}\"\nb,{'y'}\nc,set()\n", []),
        ("text,x,y\na,1,1\nb,0,yes\nc,0,0\n", ["--label", "x", "--label", "y"]),
    ],
)
def test_ways_to_write_several_labels(read, content, flags):
    task, examples = read("a.csv", content, "classify", *flags)
    assert task.labels == ("x", "y") and [example.target.marked for example in examples[:3]] == [(0, 1), (1,), ()]


@pytest.mark.parametrize("form", ["[{}, {}, {}]", "[{}.0, {}.0, {}.0]", "[{}. {}. {}.]", "[{} {} {}]"])
def test_lists_of_ones_and_zeros_mark_labels_by_position(read, form):
    def labelled(*marks):
        return read("a.csv", "text,label\n" + "".join(f't,"{form.format(*row)}"\n' for row in marks))

    task, examples = labelled("010", "100", "001")
    assert task.labels == ("0", "1", "2") and [example.target for example in examples] == [1, 0, 2]
    assert [example.target.marked for example in labelled("011", "100", "000")[1]] == [(1, 2), (0,), ()]


def test_a_comma_inside_a_class_name_separates_nothing(read):
    assert read("a.csv", 'text,label\na,"Arts, culture"\nb,Sport\nc,"Food, culture"\n')[0].labels == (
        "Arts, culture",
        "Food, culture",
        "Sport",
    )


@pytest.mark.parametrize(
    "content",
    [
        "text,score\na,1234.5\nb,-0.25\n",
        "text;score\na;1234,5\nb;-0,25\n",
        "text;score\na;1.234,5\nb;\u22120,250\n",
        'text,score\na,"1,234.5"\nb,-0.25\n',
        "text\tscore\na\t1 234,5\nb\t-0,25\n",
    ],
)
def test_ways_to_write_a_number(read, content):
    assert [example.target for example in read("a.csv", content, "regress")[1]] == [1234.5, -0.25]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "#\tO\nAda\tB-who\n\t\n#tag\tO\n"),
        ("a.txt", "-DOCSTART- -X- O\n\n# X O\nAda NNP B-who\n\n\n#tag X O"),
        ("a.tsv", "word\ttag\n# id = 1\n#\tO\nAda\tB-who\n\n#tag\tO\n"),
        ("a.jsonl", '{"tokens": ["#", "Ada"], "ner_tags": ["O", "B-who"]}\n{"tokens": ["#tag"], "ner_tags": ["O"]}'),
        (
            "a.conllu",
            "".join(
                f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + end
                for n, word, tag, end in [
                    ("# text = #Ada\n1-2", "#Ada", "_", "\n"),
                    ("1", "#", "O", "\n"),
                    ("1.1", "is", "AUX", "\n"),
                    ("2", "Ada", "B-who", "\n\n"),
                    ("1", "#tag", "O", "\n"),
                ]
            ),
        ),
    ],
)
def test_ways_to_write_tagged_words(read, name, content):
    task, examples = read(name, content, "tag")
    assert task.labels == ("B-who", "O")
    assert [(example.inputs.text, example.target) for example in examples] == [("# Ada", [1, 0]), ("#tag", [1])]


CONTEXT = "In 1990, 19 ships left."


@pytest.mark.parametrize(
    "answer",
    [
        {"answers": [{"text": "19", "answer_start": 9}]},
        {"answers": [{"text": " 19", "answer_start": 10}]},
        {"answers": {"text": ["19"], "answer_start": [9]}},
        {"answer": 19},
    ],
)
def test_ways_to_write_an_answer(read, answer):
    question = {"question": "How many?", **answer}
    squad = {"version": "v2", "data": [{"title": "T", "paragraphs": [{"context": CONTEXT, "qas": [question]}]}]}
    for document in (squad, [{"context": CONTEXT, **question}]):
        assert read("a.json", json.dumps(document), "qa")[1][0].target == [("19", 9)]


@pytest.mark.parametrize("labels", ["0 1", "1 2", "a B", "choice1 choice2", "x z"])
def test_ways_to_name_a_choice(read, labels):
    content = "premise,choice2,choice1,label\np,y,x,{}\nq,z,y,{}\n".format(*labels.split())
    assert [example.target for example in read("a.csv", content, "choice")[1]] == [0, 1]


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("regress", "a.csv", "text,label\na,1\nb,\n", "line 3: has no label"),
        ("classify", "a.csv", "text,label\na,\nb,\n", "no row has a label"),
        ("classify", "a.csv", 'text,label\na,"[""x"", ""y""]"\nb,\nc,[]\n', "line 3: has no label"),
        ("regress", "a.csv", "text,label\na,1\nb\n", "line 3: has no label"),
        ("classify", "a.csv", "text,label\na,x\n,y\n", "line 3: lacks its text"),
        ("classify", "a.csv", "text,label\na,x\nb,X\n", "line 2 to the end, there is only one class"),
        ("classify", "a.csv", "text,label\n", "has no rows"),
        (
            "classify",
            "a.csv",
            "good film,x\nbad film,y\n",
            "'good film', 'x'. Give --text one of these names, or its number",
        ),
        ("classify", "a.csv", "text,a,b\nt,x,y\n", "'text', 'a', 'b'. Give --label"),
        ("classify", "a.csv", "text,label\na,b,c\n", "line 2: has 3 fields"),
        ("regress", "a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "label": NaN}', "line 2: has no label"),
        ("classify", "a.jsonl", '{"text": "a", "label": "x"}\n[1]', "line 2: is not an object"),
        ("classify", "a.csv", 'text,label\na,"[0, 1, 0]"\nb,"[1, 0]"\n', "line 3: has another number of marks"),
        ("classify", "a.csv", 'text,label\na,"[0.2, 0.8]"\n', "line 2: has a list of fractions"),
        ("classify", "a.csv", "text,label\na,x\nb,y\nTotal,2\n", "line 4 looks like a total"),
        ("classify", "a.csv", "text,label\na,Sport|Golf\nb,Sport|Polo\nc,Sport\n", "--multi-label .* --no-multi-label"),
        ("classify", "a.xlsx", "text,label\n", "not an .xlsx workbook"),
        ("classify", "a.xls", "x", "Save it as .xlsx"),
        ("classify", "a.csv", "text,label\né,x\ne,y\n".encode("cp1252"), "--encoding"),
        ("regress", "a.csv", "text,label\na,1\nb,high\n", "line 3: the label 'high' is not a number"),
        ("regress", "a.csv", "text,label\na,1\nb,inf\n", "line 3: the label 'inf' is not a number"),
        ("regress", "a.csv", 'text,label\na,1\nb,"1,234"\n', "line 3: the comma in '1,234' may mark"),
        ("regress", "a.csv", "text;label\na;950\nb;1,200\n", "line 3: the comma in '1,200' may mark"),
        ("regress", "a.csv", "text;label\na;950\nb;1.200\n", "line 3: the point in '1.200' may mark"),
        ("classify", "a.csv", "Review\ngood, really\nbad, sadly\n", "line 2: has 2 fields"),
        ("classify", "a.csv", "Exported,2024,\nNr,Antwort,Note\n1,a,b\n", "columns are 'Nr', 'Antwort', 'Note'"),
        ("regress", "a.csv", "text,label\na,1\nb,1\n", "every row has the label 1"),
        ("tag", "a.conll", "a\tO\nb\tO\nc\nd\tB-x\n", "line 3: has 1 field"),
        ("tag", "a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1: has 2 words but 1 tags"),
        ("qa", "a.csv", "question,context,answer\nq,abc,b\nq,abc,d\n", "line 3: the answer 'd' is not in its context"),
        ("qa", "a.csv", "question,context,answer\nq,abc,\n", "line 2: has no answer"),
        (
            "qa",
            "a.json",
            '{"data": [{"paragraphs": [{"context": "c", "qas": [{"question": "q", "answers": []}, 1]}]}]}',
            "question 2",
        ),
        ("choice", "a.csv", "text,option1,option2,label\nt,a,b,1\nu,a,b,2\nv,a,b,3\n", "line 4: the label '3'"),
        ("choice", "a.csv", "text,option1,option2,label\nt,a,b,1\n", "from 0 or from 1"),
    ],
)
def test_a_fault_is_named_with_its_place(read, task, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content, task)


@pytest.mark.parametrize("labels", [["1", "1,5", "2", "2,5", "5"], ["No", "No, very", "Yes", "Yes, very"]])
def test_commas_in_ratings_and_answers_separate_nothing(read, labels):
    task, _ = read("a.csv", "text;label\n" + "".join(f"t;{label}\n" for label in labels))
    assert list(task.labels) == labels and not task.multi_label


@pytest.mark.parametrize(("sign", "mark"), [(";", "."), (";", ","), ("\t", "."), ("\t", ",")])
def test_a_mark_before_three_digits_is_ambiguous_and_both_remedies_work(read, sign, mark):
    def numbers(*cells):
        content = f"text{sign}score\n" + "".join(f"t{sign}{cell.replace('.', mark)}\n" for cell in cells)
        return [example.target for example in read("a.csv", content, "regress")[1]]

    with pytest.raises(InputError, match=f"line 2: .* as 1{mark}2000"):
        numbers("1.200", "12.000")
    assert (numbers("1.2000", "12.000"), numbers("1200", "12000")) == ([1.2, 12], [1200, 12000])


def test_three_decimals_are_decimals_where_the_format_says_so(read):
    rows = '{"text": "a", "score": 1.234}\n{"text": "b", "score": 12.345}'
    for name, content in [("a.csv", "text,score\na,1.234\nb,12.345\n"), ("a.jsonl", rows)]:
        assert [example.target for example in read(name, content, "regress")[1]] == [1.234, 12.345]


def test_a_file_without_a_header_has_no_title_either(read):
    with pytest.raises(InputError, match="line 1: has no label"):
        read("a.csv", "first,\nsecond,1\nthird,2\n", "regress", "--text", "1", "--label", "2")


def test_rows_that_are_passed_over_are_counted(read, capsys):
    read("a.csv", "text,label\na,x\n,\ntext,label\nb,y\n\n")
    assert "2 blank row(s) or repeated header(s)" in capsys.readouterr().err


def test_the_numbers_that_pandas_writes_above_unnamed_columns_are_their_names(read):
    assert contents(*read("a.tsv", "0\t1\n" + TSV, "classify", "--text", "0", "--label", "1")) == (TEXTS, LABELS)


def test_a_class_number_stands_only_for_a_label_that_has_no_name():
    assert LabelIds(["LABEL_0", "LABEL_1"])("1", "") == 1
    with pytest.raises(InputError, match="`labels` no yes"):
        LabelIds(["no", "yes"])("1", "")
    with pytest.raises(InputError, match="the label '0' is not among"):
        LabelIds(["1", "2"])("0", "")
