"""No label and no row changes in silence on its way from the user's files into the model."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.elsewhere import embedder
from support.task_files import classify_rows, tag_rows, write_rows

from trainer_scripts import InputError, Predictor, finetune
from trainer_scripts.checkpoints.description import describe
from trainer_scripts.files.columns import Columns, listed
from trainer_scripts.files.in_memory import located
from trainer_scripts.tasks.classify import Classify
from trainer_scripts.tasks.shared.encoding import TextEncoder


@pytest.fixture(scope="module")
def untrained(base):
    return Classify(TextEncoder.of(describe(str(base)))).reader()


def read(reader, labels, names=None):
    rows = [{"text": f"Text {n}", "label": label} for n, label in enumerate(labels * 2)]
    reader, examples = (replace(reader, names=names) if names else reader).read([located(rows, "a")], Columns(), None)
    return reader, [reader.task.labels[example.target] for example in examples[: len(labels)]]


@pytest.mark.parametrize(
    ("labels", "names", "meant"),
    [
        ([1, 2, 3, 4], "12345", "1234"),
        ([3, 1], "321", "31"),
        ([0, 2], "abc", "ac"),
        ([1, 3], "abc", "ac"),
        ([0, 1, 2], ["0", "1", "many"], ["0", "1", "many"]),
        ([1, 2], "abc", "1 may stand for 'a' or for 'b'"),
        ([0, 1, 2], ["1", "2", "many"], "the label 1 is one of `labels`, and other numbers"),
        ([0, 3], "abc", "has the label 3"),
    ],
)
def test_a_number_stands_for_a_name_only_where_one_reading_is_possible(untrained, labels, names, meant):
    if len(meant) == len(labels):
        assert read(untrained, labels, list(names))[1] == list(meant)
    else:
        with pytest.raises(InputError, match=meant):
            read(untrained, labels, list(names))


@given(st.lists(st.integers(0, 6), min_size=2, max_size=5, unique=True), st.sets(st.integers(0, 6), min_size=2))
def test_a_label_that_is_one_of_the_names_is_never_read_as_another(untrained, names, labels):
    try:
        found = read(untrained, sorted(labels), list(map(str, names)))[1]
    except InputError:
        assert not labels <= set(names)
    else:
        assert all(str(label) == name for label, name in zip(sorted(labels), found, strict=True) if label in names)


def test_the_rows_of_eval_count_from_where_those_of_train_do(untrained):
    for trained, meant in [([0, 2], ["b", "c"]), ([1, 3], ["a", "b"])]:
        assert read(read(untrained, trained, list("abc"))[0], [1, 2])[1] == meant


@pytest.mark.parametrize("name", ["sports", "sport,", "spotr"])
def test_a_name_that_is_nearly_a_label_of_the_file_is_no_new_class(untrained, name):
    with pytest.raises(InputError, match=f"`labels` has '{name}', and .* has 'sport'"):
        read(untrained, ["sport", "food"], [name, "food"])


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["ስፖርት", "ፖለቲካ"], "no word that the model can read"), (["old_miller", "old miller", "sailor"], "alike")],
)
def test_names_that_the_model_cannot_tell_apart_are_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        finetune(embedder(tmp_path / "model"), task="classify", labels=names, out=tmp_path / "out")


def test_a_file_in_place_of_the_names_is_refused_before_the_model_is_read(cli, tmp_path):
    cli("finetune", tmp_path / "none", "--task", "classify", "--labels", "a.txt", "--out", tmp_path).refused(
        "not a file"
    )


@pytest.mark.parametrize("between", [[], ["--train"]])
def test_every_file_of_train_is_learned_whatever_its_format_and_columns(cli, base, tmp_path, between):
    rows = classify_rows(30, new=True)
    first = write_rows(tmp_path / "a.csv", [row for row in rows if row["label"] == "moves"])
    others = [{"category": row["label"], "sentence": row["text"]} for row in rows if row["label"] != "moves"]
    files = [first, *between, write_rows(tmp_path / "b.jsonl", others)]
    flags = ["--task", "classify", "--max_steps", 1, "--json", "--out", tmp_path / "out"]
    result = cli("finetune", base, "--train", *files, *flags).json
    wanted = {label: sum(row["label"] == label for row in rows) for label in ("makes", "moves", "stays")}
    assert {label: scores["examples"] for label, scores in result["classes"].items()} == wanted


def test_files_of_texts_and_of_pairs_are_not_mixed(base, tmp_path):
    rows = classify_rows(9)
    files = [
        write_rows(tmp_path / "a.csv", rows),
        write_rows(tmp_path / "b.csv", [x | {"text_pair": "b"} for x in rows]),
    ]
    with pytest.raises(InputError, match="do not hold their texts and labels alike"):
        finetune(base, task="classify", train=files, out=tmp_path / "out")


def test_a_type_has_both_its_tags_and_an_unknown_type_is_missed(base, tmp_path, caplog):
    rows = [*tag_rows(20), *[{"tokens": ["Acme", "sang", str(n)], "tags": ["B-firm", "O", "O"]} for n in range(3)]]
    predictor = Predictor(finetune(base, task="tag", train=rows, max_steps=1, out=tmp_path).out)
    assert {"B-firm", "I-firm"} <= set(predictor.task.labels)
    new = [{"tokens": ["Acme", "Works", "in", "May"], "tags": ["B-firm", "I-firm", "O", "B-when"]}]
    assert predictor.evaluate(new).classes["when"] == {"precision": 0, "recall": 0, "f1": 0, "examples": 1}
    assert "the model lacks 'B-when'" in caplog.text


def test_a_name_that_is_cut_in_a_message_says_so():
    assert listed(["a" * 41]) == repr("a" * 37 + "...")
