import json
import shutil

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.text import prose
from transformers import AutoTokenizer

from tokenization.literal import literal_encoder
from tokenization.packing import Packer, ParagraphEncoder
from trainer_scripts.corpus import split as holdout
from trainer_scripts.corpus import text as corpus_module
from trainer_scripts.corpus.prepared import write_prepared
from trainer_scripts.corpus.sources import find_corpus
from trainer_scripts.corpus.text import CorpusOptions, read_corpus

PARAGRAPH = st.text(st.sampled_from('ab A.!?"é天。🦜<s>'), min_size=1, max_size=60).map(str.strip).filter(bool)


def content(blocks):
    return [i for block in blocks for i in block if i not in (0, 2)]


def blocks_in(folder):
    return {split: list(rows["input_ids"]) for split, rows in datasets.load_from_disk(folder).items()}


@pytest.mark.parametrize(
    ("packing", "expected"),
    [("full", ["<s>aa</s>bb</s></s>c</s>"]), ("doc", ["<s>aa</s>bb</s>", "<s>c</s>"])],
)
def test_the_papers_two_formats(tokenizer, packing, expected):
    assert tokenizer.batch_decode(Packer(tokenizer, 10, packing)("aa\nbb\n\nc\n\n")) == expected


@given(st.lists(st.lists(PARAGRAPH, min_size=1, max_size=3), max_size=4), st.integers(6, 40), st.booleans())
def test_every_token_appears_once_and_in_order(tokenizer, documents, length, full):
    blocks = Packer(tokenizer, length, "full" if full else "doc")("".join("\n".join(d) + "\n\n" for d in documents))
    paragraphs = sum(documents, [])
    assert content(blocks) == [i for p in paragraphs for i in tokenizer.encode(p, split_special_tokens=True)[1:-1]]
    for block in blocks:
        assert 3 <= len(block) <= length and block[0] == 0 and block[-1] == 2
        assert 0 not in block[1:] and 2 not in (block[1], block[-2])
        assert "\ufffd" not in tokenizer.decode(block)
        assert full or "</s></s>" not in tokenizer.decode(block)


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        (" ".join(prose(0, 30)), ".!?"),
        ('"' + " ".join(prose(0, 30)) + '"', '.!?"'),
        ("Mr. Smith met Dr. Jones near the river today. " * 30, ("today.",)),
        ("天地玄黄。宇宙洪荒！" * 30, "。！"),
        ("यह एक घर है। " * 30, "।"),
        ("the frozen river " * 90, ("the", "frozen", "river")),
    ],
)
def test_long_paragraphs_are_cut_at_sentence_ends_or_else_between_words(tokenizer, text, ends):
    blocks = tokenizer.batch_decode(Packer(tokenizer, 64, "full")(text.strip()), skip_special_tokens=True)
    assert len(blocks) > 3 and "".join(blocks) == text.strip()
    assert all(block.endswith(tuple(ends)) for block in blocks)


@pytest.mark.parametrize("name", [None, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_literal_special_tokens_stay_text(tokenizer, download, name):
    tokenizer = AutoTokenizer.from_pretrained(download(name, weights=False)) if name else tokenizer
    text = "Use <s>old</s> or <mask> and <pad><unk> here"
    [block] = Packer(tokenizer, 128, "full")(text)
    assert not set(block[1:-1]) & set(tokenizer.all_special_ids)
    assert tokenizer.decode(block[1:-1]) == text
    assert literal_encoder(tokenizer).encode("Plain text.").ids == tokenizer.encode("Plain text.")[1:-1]


def test_prepare_holds_out_whole_documents_and_loses_none(prepared, corpus, tokenizer):
    blocks = blocks_in(prepared)
    text = {split: tokenizer.decode(content(rows)) for split, rows in blocks.items()}
    documents = [file.read_text(encoding="utf-8").replace("\n", "") for file in sorted(corpus.iterdir())]
    held = [document for document in documents if document in text["validation"]]
    assert held and text["validation"] == "".join(held)
    assert text["train"] == "".join(document for document in documents if document not in held)
    report = json.loads((prepared / "prepared.json").read_text())
    assert (report["format_version"], report["documents"]) == (1, 30)
    assert report["tokens"] == sum(len(content(rows)) for rows in blocks.values())


def test_the_held_out_split_follows_content_not_names(cli, prepared, corpus, tokenizer_folder, tmp_path):
    (tmp_path / "in").mkdir()
    for number, file in enumerate(sorted(corpus.iterdir(), reverse=True)):
        shutil.copy(file, tmp_path / "in" / f"validation-{number:02}.txt")
    assert (
        cli(
            "prepare", tmp_path / "in", "--tokenizer", tokenizer_folder, "--out", tmp_path / "out", "--max-length", 32
        ).code
        == 0
    )
    assert sorted(content(blocks_in(tmp_path / "out")["validation"])) == sorted(
        content(blocks_in(prepared)["validation"])
    )


def test_a_single_line_gives_up_its_last_blocks_up_to_the_cap(cli, tokenizer, tokenizer_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_HELD_OUT_CHARACTERS", 5000)
    speech = " ".join(prose(1, 1500))
    (tmp_path / "speech.txt").write_text(speech, encoding="utf-8")
    cli(
        "prepare",
        tmp_path / "speech.txt",
        "--tokenizer",
        tokenizer_folder,
        "--out",
        tmp_path / "out",
        "--max-length",
        64,
    )
    blocks = blocks_in(tmp_path / "out")
    assert content(blocks["train"] + blocks["validation"]) == tokenizer.encode(speech)[1:-1]
    assert 4000 < len(tokenizer.decode(content(blocks["validation"]))) < 6000


def test_copies_of_a_document_fall_on_one_side(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_CANDIDATES", 100)
    (tmp_path / "a.txt").write_text("".join(f"Line {n % 500}.\n" for n in range(1500)))
    text = read_corpus(find_corpus([str(tmp_path / "a.txt")]), CorpusOptions(document="line"), tmp_path / "scratch")
    sides = {0.0: [], 1.0: []}
    for stretch in holdout.plan_shards(text):
        sides[stretch.held_out] += "".join(text[start:end] for start, end in stretch.spans).split("\n\n")[:-1]
    assert len(sides[0.0]) + len(sides[1.0]) == 1500 and 60 < len(sides[1.0]) < 90
    assert not set(sides[0.0]) & set(sides[1.0])


def test_any_number_of_workers_makes_the_same_blocks(corpus, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "SHARD_CHARACTERS", 3000)
    monkeypatch.setattr(corpus_module, "PASSAGE_CHARACTERS", 500)
    (tmp_path / "tags.txt").write_text("A <mask> and a <s>.\n" * 20)
    made = []
    for workers in (1, 3):
        scratch, out = tmp_path / f"scratch{workers}", tmp_path / f"out{workers}"
        text = read_corpus(find_corpus([str(corpus), str(tmp_path / "tags.txt")]), CorpusOptions(), scratch, workers)
        made.append((write_prepared(text, tokenizer, 32, "full", out, scratch, workers), blocks_in(out)))
    assert made[0] == made[1]
    assert tokenizer.mask_token_id not in content(made[1][1]["train"])


def test_prepare_overwrites_nothing_and_leaves_nothing_half_made(cli, prepared, corpus, tokenizer_folder, tmp_path):
    cli("prepare", corpus, "--tokenizer", tokenizer_folder, "--out", prepared).refused("already holds files")
    (tmp_path / "short.txt").write_text("Too little.")
    cli("prepare", tmp_path / "short.txt", "--tokenizer", tokenizer_folder, "--out", tmp_path / "out").refused(
        "too few"
    )
    assert not (tmp_path / "out").exists()


@given(
    st.lists(st.sampled_from(["the", " ", "  ", "'s", "'", "\t", "\xa0", "É", "天", "🦜", "1", ".", "<s>"]), min_size=1)
)
def test_encoding_word_by_word_gives_the_tokenizers_ids_and_offsets(tokenizer, parts):
    line, encoder = "".join(parts), ParagraphEncoder(literal_encoder(tokenizer))
    expected = encoder.encoder.encode(line)
    assert encoder.by_words and encoder.encode(line) == expected.ids
    assert encoder.starts(line, expected.ids) == [start for start, _ in expected.offsets]
