"""Tagged text as real tools export it."""

import json

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.task_files import json_lines, tag_rows, write_rows

from tokenization.errors import InputError
from trainer_scripts.tasks.shared.entities import Span, entity_spans
from trainer_scripts.tasks.shared.labels import label_key
from trainer_scripts.tasks.shared.tag_files import tags_of

TEXTS = ["Ada King left Oslo .", "It rained .", "Bo sang ."]
TAGS = [["B-PER", "I-PER", "O", "B-LOC", "O"], ["O", "O", "O"], ["B-PER", "O", "O"]]
SPANS = [[(0, 8, "PER"), (14, 18, "LOC")], [], [(0, 2, "PER")]]
SENTENCES = [list(zip(text.split(), tags, strict=True)) for text, tags in zip(TEXTS, TAGS, strict=True)]


def word_lines(line, before="", between=""):
    return between.join(
        before.format(s=s) + "".join(line.format(s=s, n=n, word=w, tag=t) + "\n" for n, (w, t) in enumerate(words, 1))
        for s, words in enumerate(SENTENCES)
    )


def span_rows(row, span):
    return [
        row(text, [span(text[a:b], a, b, x) for a, b, x in found]) for text, found in zip(TEXTS, SPANS, strict=True)
    ]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def studio_span(text, start, end, label):
    return {"start": start, "end": end, "text": text, "labels": [label]}


def studio_task(text, spans):
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": [{"value": span} for span in spans]}]}


def prodigy_row(text, spans):
    tokens = [{"text": word, "id": n} for n, word in enumerate(text.split())]
    return {"text": text, "tokens": tokens, **({"spans": spans} if spans else {}), "answer": "accept"}


def plain_span(_, start, end, label):
    return {"start": start, "end": end, "label": label}


STUDIO_MINIMAL = span_rows(lambda text, x: {"text": text, "annotator": 3, **({"label": x} if x else {})}, studio_span)
EXPORTS = {
    "numbered.iob2": word_lines("{n}\t{word}\t{tag}\t-\tsomeone", "# sent_id = {s}\n#\ta source\n", "\n"),
    "numbered.txt": word_lines("{n} {word} {tag}", between="\n"),
    "with ids.conll": word_lines("{word} _ _ {tag}", "# id 5b1f0c2{s} domain=en\n", "\n"),
    "word a row.tsv": "sentence_id\twords\tlabels\n" + word_lines("{s}\t{word}\t{tag}"),
    "no header.tsv": word_lines("{s}\t{word}\t{tag}"),
    "first words only.csv": "Sentence #,Word,POS,Tag\n" + word_lines(",{word},X,{tag}", "Sentence: {s}"),
    "word a row.jsonl": word_lines('{{"sent_id": {s}, "token": "{word}", "ner": "{tag}"}}'),
    "lists.csv": pandas.DataFrame({"text": [text.split() for text in TEXTS], "tags": TAGS}).to_csv(index=False),
    "lists.tsv": pandas.DataFrame({"tokens": [text.split() for text in TEXTS], "tags": TAGS}).to_csv(sep="\t"),
    "doccano.jsonl": lines(span_rows(lambda text, x: {"id": 1, "text": text, "label": x}, lambda _, *span: span)),
    "doccano relations.jsonl": lines(
        span_rows(
            lambda text, x: {"text": text, "entities": x, "relations": []},
            lambda _, start, end, label: {"label": label, "start_offset": start, "end_offset": end},
        )
    ),
    "label studio.json": json.dumps(span_rows(studio_task, studio_span)),
    "label studio minimal.json": json.dumps(STUDIO_MINIMAL),
    "label studio.csv": pandas.DataFrame(
        span_rows(lambda text, x: {"text": text, "label": json.dumps(x)}, studio_span)
    ).to_csv(),
    "prodigy.jsonl": lines([*span_rows(prodigy_row, plain_span), {"text": "Wrong", "answer": "reject"}]),
}


def tagged(task, examples):
    words = [[example.inputs.text[start:end] for start, end in example.inputs.spans] for example in examples]
    return [list(zip(x, (task.labels[n] for n in y.target), strict=True)) for x, y in zip(words, examples, strict=True)]


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_sentences(read, name):
    assert tagged(*read(name, EXPORTS[name], "tag")) == SENTENCES


def test_two_columns_of_tags_need_the_flag(read):
    nested = word_lines("{n}\t{word}\t{tag}\tO", between="\n")
    with pytest.raises(InputError, match="--label"):
        read("nested.tsv", nested, "tag")
    assert tagged(*read("nested.tsv", nested, "tag", "--text", "2", "--label", "3")) == SENTENCES


def test_a_span_that_cuts_a_word_is_reported(read, capsys):
    rows = lines([{"text": "Go on", "label": []}, {"text": "Adams left", "label": [[0, 3, "PER"]]}])
    assert tagged(*read("cut.jsonl", rows, "tag"))[1] == [("Adams", "B-PER"), ("left", "O")]
    assert "line 2, where 'Ada' is in 'Adams'" in capsys.readouterr().err


def test_a_browsers_offsets_count_an_emoji_twice(read):
    rows = lines([{"text": "🙂 Ada left", "label": [studio_span("Ada", 3, 6, "PER")]}])
    assert [tag for _, tag in tagged(*read("emoji.jsonl", rows, "tag"))[0]] == ["O", "B-PER", "O"]


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([[0, 8, "PER"], [4, 8, "LOC"]], "overlap at 'King'"),
        ([[0, 80, "PER"]], "not within the text"),
        ([[3, 4, "PER"]], "holds no word"),
        ([["PER", 0]], "no span"),
        ([studio_span("Bo", 0, 3, "PER")], "not at its offsets"),
    ],
)
def test_a_wrong_span_is_refused_by_row(read, spans, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read("wrong.jsonl", lines([{"text": TEXTS[0], "label": spans}]), "tag")


def test_a_row_without_spans_is_not_taken_to_have_none(read):
    with pytest.raises(InputError, match=r"line 2: has no 'label'.*write \[\]"):
        read("rows.jsonl", lines([{"text": "Ada left", "label": [[0, 3, "PER"]]}, {"text": "Bo left"}]), "tag")


def test_a_task_that_nobody_annotated_is_refused(read):
    tasks = [*span_rows(studio_task, studio_span), {"data": {"text": "New"}, "annotations": []}]
    with pytest.raises(InputError, match="item 4: was never annotated"):
        read("studio.json", json.dumps(tasks), "tag")


@pytest.mark.parametrize("scheme", ["BI", "BIES", "BMES", "BILU"])
@given(st.lists(st.tuples(st.sampled_from(["PER", "LOC", None]), st.integers(1, 4))))
def test_spans_come_back_from_their_tags_in_any_scheme(scheme, runs):
    ends = [sum(length for _, length in runs[: n + 1]) for n in range(len(runs))]
    spans = [Span(kind, end - length, end) for (kind, length), end in zip(runs, ends, strict=True) if kind]
    known = {label_key(f"{prefix}-{kind}") for prefix in scheme for kind in ("PER", "LOC")}
    assert entity_spans(tags_of(spans, max(ends, default=0), known)) == spans


def test_predicted_entities_can_be_trained_on(cli, tuned, tmp_path):
    model, texts = tuned("tag")[0], [{"text": " ".join(row["tokens"])} for row in tag_rows(20)]
    predicted = json_lines(cli("predict", model, write_rows(tmp_path / "in.jsonl", texts)))
    assert cli("evaluate", model, write_rows(tmp_path / "out.jsonl", predicted), "--json").json["f1"] == 1
