import bz2
import csv
import gzip
import io
import json
import lzma
import textwrap
import uuid

import pyarrow
import pyarrow.parquet
import pytest
from support.text import prose

from tokenization.errors import InputError
from trainer_scripts.corpus import text as corpus
from trainer_scripts.corpus.sources import find_corpus
from trainer_scripts.corpus.text import CorpusOptions, read_corpus
from trainer_scripts.files import json_rows as json_files
from trainer_scripts.files import lines as files
from trainer_scripts.files import parquet as parquet_files

TEXTS = ["Olá, said one; then left.", 'A "quoted" word,\tand a tab.', "Two lines.\nThe second.", "NA", "007"]
LAID_OUT = "".join(f"{text}\n\n" for text in TEXTS)
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def delimited(delimiter, **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [ROWS[0], *map(dict.values, ROWS)]
    )
    return stream.getvalue()


def parquet(rows=ROWS):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


FILES = {
    "a.txt": LAID_OUT,
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS, ensure_ascii=False, indent=1),
    "a.csv": delimited(","),
    "a.tsv": delimited("\t"),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content=None, **flags):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        text = read_corpus(find_corpus([str(tmp_path / name)]), CorpusOptions(**flags), tmp_path / f".{uuid.uuid4()}")
        write_and_read.report = text.report
        return text[0 : len(text)]

    return write_and_read


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16", "\r")]
)
def test_encoding_line_ends_and_file_name_change_nothing(read, name, encoding, newline):
    content = FILES[name].replace("\n", newline).encode(encoding)
    assert read(f"[draft] *é::{name.upper()}", content, document="blank-line") == LAID_OUT


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.parquet"])
def test_compressed_files_are_read_whole_or_refused(read, name, suffix):
    data, compress = FILES[name].encode() if name in FILES else parquet(), COMPRESSORS[suffix]
    joined = compress(data[:30]) + compress(data[30:])
    assert read(f"{name}.{suffix}", joined, document="blank-line") == LAID_OUT
    with pytest.raises(InputError, match=f"{name}.{suffix} is truncated"):
        read(f"{name}.{suffix}", joined[:-9])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", parquet()),
        ("a.json", FILES["a.jsonl"]),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({"id": {}, "text": dict(enumerate(TEXTS))})),
        ("a.jsonl", "\n\n".join(json.dumps({"n": 1, "story": text}) for text in TEXTS)),
        ("a.jsonl", '{"id": "a row that lacks its text"}\n' + FILES["a.jsonl"]),
        ("a.jsonl", FILES["a.json"]),
        (
            "a.csv",
            "Stories, 2024\n"
            + "".join(f'{n},x,"{text.replace(chr(34), 2 * chr(34))}"\n' for n, text in enumerate(["text", *TEXTS])),
        ),
        ("a.csv", delimited(";")),
        ("a.csv", "sep=;\n" + delimited(";")),
        ("a.csv", delimited(",", quoting=csv.QUOTE_ALL)),
        ("a.csv", "My export,\n\n" + delimited(",").replace("id,text", " ID , Text ") + ",\n"),
    ],
)
def test_layouts_that_people_have(read, name, content):
    assert read(name, content) == LAID_OUT


def test_literal_quotes_in_a_tsv_swallow_no_row(read):
    texts = ['"It begins here', "goes on", 'and ends here"', '"Well," she said.']
    assert read("a.tsv", "n\ttext\n" + "".join(f"1\t{text}\n" for text in texts)).split("\n\n")[:-1] == texts


def test_the_text_column_is_named_or_numbered(read):
    with pytest.raises(InputError, match="no obvious text column.*'title', 'story'.*`text`"):
        read("a.csv", "title,story\nOne,Two\n")
    assert read("a.csv", text="Story") == "Two\n\n"
    assert read("a.csv", text="2") == "story\n\nTwo\n\n"


def test_a_legacy_encoding_is_refused_until_named(read, tmp_path):
    with pytest.raises(InputError, match=r"b.txt, line 3001: cannot be decoded \(byte 0xE7.*`encoding`"):
        read("b.txt", ("One.\n" * 3000 + "Ação boa.").encode("cp1252"))
    (tmp_path / "c.txt").write_text("Coração.", encoding="utf-8-sig")  # Its mark wins over the named encoding.
    assert read("?.txt", encoding="cp1252").endswith("One.\nAção boa.\n\nCoração.\n\n")
    assert read("e.txt", "“Olá” – sim.".encode("cp1252"), encoding="latin-1") == "“Olá” – sim.\n\n"
    for encoding, text in {
        "gbk": "人人生而自由，在尊严和权利上一律平等。",
        "cp1251": "Все люди рождаются свободными.",
    }.items():
        assert read("f.txt", text.encode(encoding), encoding=encoding) == f"{text}\n\n"
    assert read("g.txt", "女".encode("gbk"), encoding="gbk") == "女\n\n"  # Those bytes are valid UTF-8 too.
    assert read("d.txt", "Ação.".encode("utf-16-le"), encoding="utf-16-le") == "Ação.\n\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt: empty"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.txt is a binary file"),
        ("a.pdf", b"%PDF-1.4\n%\xe2\xe3\nstream\nx\x9c\0", "a.pdf is a binary file"),
        ("a.txt", "Words.".encode("utf-32"), "a.txt is a binary file.*save it as UTF-8"),
        ("a.txt", "Olá".encode()[:-1], "a.txt, line 1.*truncated"),
        ("a.txt", "Words.\n" * 20000 + "\0", "line 20001: holds NUL"),
        ("a.jsonl", '{"text": "One."}\n{"text": "Tw', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"text": {"en": "One."}}', "line 1: holds dict"),
        ("a.json", FILES["a.json"][:-20], "a.json, line .*truncated"),
        ("a.csv", 'id,text\n1,One\n2,"Two\n3,Three\n', "line 3: a quote is never closed"),
        ("a.csv", "id,text\n1,One\n2,Two, three\n3,Four\n", "line 3: has 3 fields"),
        ("a.csv", "id,text\n1,One\n2\n", "line 3: ends before its text"),
        ("a.parquet", parquet()[:-20], "a.parquet is truncated"),
        ("missing.txt", None, "no such file"),
    ],
)
def test_bad_files_are_named(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt.gz", gzip.compress(b"x" * 5000)),
        ("a.json", json.dumps(["x"] * 500, indent=1)),
        ("a.parquet", parquet([{"text": "x" * 5000}])),
    ],
)
def test_a_record_over_the_limit_is_refused(read, monkeypatch, name, content):
    for module in (files, json_files, parquet_files):
        monkeypatch.setattr(module, "LONGEST_RECORD", 1000)
    with pytest.raises(InputError, match="longer than 1,000 characters"):
        read(name, content)


def test_all_that_is_skipped_in_a_folder_is_named(read, tmp_path):
    folder = tmp_path / "corpus"
    (folder / "deep").mkdir(parents=True)
    contents = {"deep/a.txt": b"One.", "blank.txt": b" \n", "photo.jpg": b"\xff\xd8\0", ".DS_Store": b"x"}
    for name, data in {**contents, "rows.jsonl": b'{"text": "Two \\ud83d"}\n{"text": null}\n{"other": 1}'}.items():
        (folder / name).write_bytes(data)
    assert read("corpus") == "One.\n\nTwo \ufffd\n\n"
    skipped = "\n".join(read.report["skipped"])
    for phrase in ["blank.txt: empty", "photo.jpg: binary", ".DS_Store: hidden", "2 row(s) without text"]:
        assert phrase in skipped
    assert "half a surrogate pair stands for U+FFFD (1 of 4: rows.jsonl)" in read.report["assumed"]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("file", "A.\nB.\nC.\n\n"), ("line", "A.\n\nB.\n\nC.\n\n"), ("blank-line", "A.\nB.\n\nC.\n\n")],
)
def test_what_makes_a_document(read, rule, expected):
    assert read("a.txt", "\n  A.\nB.\n \n\nC.", document=rule) == expected
    assert read.report["documents"] == expected.count("\n\n")


@pytest.mark.parametrize("width", [40, 72, 100])
def test_hard_wrapped_prose_is_rejoined(read, width):
    paragraphs = prose(0, 300)
    wrapped = [textwrap.fill(paragraph, width) for paragraph in paragraphs]
    assert read("a.txt", "\n\n".join(wrapped)) == "\n".join(paragraphs) + "\n\n"
    # With no blank lines, a paragraph that ends at the margin runs on. None may end in mid-sentence.
    found = read("a.txt", "\n".join(wrapped)).strip().split("\n")
    assert " ".join(found) == " ".join(paragraphs) and len(found) > 150
    assert all(paragraph[-1] in ".!?" for paragraph in found)


def test_a_wrapped_or_double_spaced_passage_in_unwrapped_prose_is_rejoined(read):
    paragraphs, letter = (
        prose(0, 50),
        "My dear friend, I write to you from\nthe harbour, where all of the ships\n\nare frozen in.",
    )
    assert read("a.txt", "\n".join([*paragraphs, letter])).split("\n")[:-2] == [*paragraphs, " ".join(letter.split())]


def test_wrapped_chinese_is_rejoined_without_spaces(read):
    text = "天地玄黄宇宙洪荒日月盈昃辰宿列张寒。" * 40
    assert read("a.txt", textwrap.fill(text, 35)) == f"{text}\n\n"


@pytest.mark.parametrize("lines", [prose(0, 200), [f"item number {n} of a long and even list" for n in range(200)]])
def test_lines_that_are_not_wrapped_stay_apart(read, lines):
    assert read("a.txt", "\n".join(lines)) == "\n".join(lines) + "\n\n"


def test_one_huge_line_is_held_in_bounded_passages():
    line = " ".join(prose(0, 3000))
    passages = list(corpus._passages([line, "\n\n"]))
    assert "".join(passages) == f"{line}\n\n" and len(passages) > 5
    assert all(len(p) <= 2 * corpus.PASSAGE_CHARACTERS and p.rstrip()[-1] in ".!?" for p in passages)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.conll", "{word}\t{tag}"),
        ("train.txt", "{word} NN {tag}"),
        ("dev.tsv", "{word}\t{tag}"),
        ("a.conllu", "{number}\t{word}\t_\tNOUN\t_\t_\t0\troot\t_\t_"),
    ],
)
def test_tagged_sentences_are_read_without_their_tags(read, name, line):
    def lines(sentence):
        return "".join(
            line.format(number=number, word=word, tag="B-LOC" if word == "Évora" else "O") + "\n"
            for number, word in enumerate(sentence.split(), start=1)
        )

    assert read(name, f"{lines('We left Évora')}\n{lines('It rained')}") == "We left Évora\nIt rained\n\n"
    assert "CoNLL" in read.report["assumed"][0]


def test_a_list_whose_lines_end_like_tags_is_still_text(read):
    assert read("a.txt", "Take E-mail\nSend B-side\n") == "Take E-mail\nSend B-side\n\n"
