"""What we pretrain gives a text the same answer in any Unicode form. Other models get the text as it is."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.text import QUICK, prose
from transformers import AutoTokenizer

from tokenization.literal import literal_encoder
from tokenization.nfc import composed, reading_nfc, reads_nfc, whole_offsets
from tokenization.packing import Packer, ParagraphEncoder
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer
from trainer_scripts import MaskedLM, Predictor
from trainer_scripts.corpus.prepared import load_prepared, write_prepared
from trainer_scripts.corpus.sources import find_corpus
from trainer_scripts.corpus.text import CorpusOptions, read_corpus

EARLIER = Path(__file__).parents[1] / "stored/version-1"
LINE = "Người Việt uống cà phê ở Köln, 한국 và Ẹ̀kọ́"
# Letters with one mark or two, marks out of their canonical order, Korean, and the Ångström sign.
PARTS = ["a", "e", " ", " ", "the", ".", "é", "ệ", "ẹ̀", "\u0301", "\u0323", "한", "\u1112", "\u1161", "\u212b", "ো"]
TEXTS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=30).map("".join)


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def write_text(file, form):
    file.write_text(form("".join(f"{LINE} {n}. {line}\n" for n, line in enumerate(prose(3, 60)))), encoding="utf-8")
    return file


@pytest.fixture(scope="module", params=["scratch", "from", "tokenizer", "extended", "fitted", "prepared", "old blocks"])
def model(request, cli, shared):
    """A model by each route. All start from a decomposed text, or from what an earlier release stored."""

    def train(folder):
        text, source = write_text(folder / "text.txt", decomposed), EARLIER / "source"
        if request.param == "extended":
            cli("tokenizer", text, "--extend", source, "--out", folder / "made")
        if request.param == "prepared":
            cli("prepare", text, "--tokenizer", source, "--max-length", 32, "--out", folder / "made")
        arguments = {
            "scratch": [text, *QUICK],
            "from": [text, "--from", source],
            "tokenizer": [text, "--tokenizer", source, "--size", "tiny", "--max-length", 32],
            "extended": [text, "--from", source, "--tokenizer", folder / "made"],
            "fitted": [text, "--from", source, "--fit-vocabulary"],
            "prepared": [folder / "made", "--from", source],
            "old blocks": [EARLIER / "blocks", "--from", source],
        }
        return cli("pretrain", *arguments[request.param], "--steps", 1, "--out", folder / "model")

    return shared(f"nfc-{request.param}", train)[0] / "model"


@pytest.fixture(scope="module")
def readers(model):
    return AutoTokenizer.from_pretrained(model), MaskedLM(model).encoder


@given(TEXTS)
def test_every_form_of_a_text_gets_the_same_ids_here_and_in_transformers(readers, text):
    stock, ours = readers
    ids = stock.encode(composed(text), add_special_tokens=False)
    assert stock.decode(ids) == composed(text)
    for form in (text, decomposed(text)):
        assert stock.encode(form, add_special_tokens=False) == ours.encode(form).ids == ids


def test_the_blocks_are_in_nfc(model):
    for folder in (model / "_work/data", model.parent / "made", EARLIER / "blocks"):
        if (folder / "prepared.json").exists():
            data = load_prepared(folder)
            text = "".join(data.tokenizer.batch_decode(list(data.blocks["train"]["input_ids"])))
            assert not text.isascii() and text == composed(text)


@given(TEXTS)
def test_offsets_cover_the_users_own_text(tokenizer, text):
    backend = literal_encoder(tokenizer)
    offsets = whole_offsets(backend, text, backend.encode(text))
    assert {place for start, end in offsets for place in range(start, end)} == set(range(len(text)))


def test_a_words_offsets_hold_its_last_accent(tokenizer):
    backend, words = literal_encoder(tokenizer), ["café", " phê", " 한국", " Việt"]
    encoding = backend.encode(text := decomposed("".join(words)))
    spans = list(zip(encoding.word_ids, whole_offsets(backend, text, encoding), strict=True))
    for number, word in enumerate(words):
        own = [span for owner, span in spans if owner == number]
        assert text[own[0][0] : own[-1][1]] == decomposed(word)


@given(TEXTS.map(str.strip).filter(bool))
def test_packing_word_by_word_keeps_every_token_of_any_form(tokenizer, text):
    assert ParagraphEncoder(literal_encoder(tokenizer)).by_words
    assert [x for block in Packer(tokenizer, 8, "full")(text) for x in block[1:-1]] == tokenizer.encode(text)[1:-1]


def test_both_forms_of_a_corpus_give_the_same_tokenizer_blocks_and_score(cli, base, tmp_path):
    found = []
    for form in (composed, decomposed):
        (folder := tmp_path / form.__name__).mkdir()
        text = write_text(folder / "text.txt", form)
        assert cli("tokenizer", text, "--out", folder / "tokenizer").code == 0
        flags = ["--tokenizer", folder / "tokenizer", "--max-length", 32, "--out", folder / "blocks", "--json"]
        digest = cli("prepare", text, *flags).json["digest"]
        score = MaskedLM(base).evaluate([form(f"{LINE}. ") * 6])
        found.append([(folder / "tokenizer/tokenizer.json").read_bytes(), digest, score])
    assert found[0] == found[1]


def test_an_answer_and_an_entity_are_whole_spans_of_a_decomposed_text(tuned):
    text = "A young sailor wrote about our café in Évora"
    for kind, rows in [("tag", [text, decomposed(text)]), ("qa", [("Where?", text), ("Where?", decomposed(text))])]:
        found = [x.as_json() for x in Predictor.from_pretrained(tuned(kind)[0]).predict(rows)]
        for one, other in zip(*(x.get("entities", [x]) for x in found), strict=True):
            assert decomposed(text)[other["start"] : other["end"]] == decomposed(text[one["start"] : one["end"]])
        assert "café" in json.dumps(found[0], ensure_ascii=False)


def test_a_space_that_is_added_for_tagging_moves_no_offset(tokenizer_folder, tmp_path):
    save_tokenizer(load_tokenizer(str(tokenizer_folder), add_prefix_space=True), tmp_path)
    spaced = AutoTokenizer.from_pretrained(tmp_path)
    stock = transformers.RobertaTokenizer.from_pretrained(tokenizer_folder, add_prefix_space=True)
    options = {"is_split_into_words": True, "return_offsets_mapping": True}
    assert spaced(["old", "café"], **options) == stock(["old", "café"], **options)


def test_an_earlier_model_gets_the_text_as_it_is():
    encoder = MaskedLM(EARLIER / "source").encoder
    assert encoder.backend.decode(encoder.encode(decomposed(LINE)).ids) == decomposed(LINE)


def test_earlier_blocks_in_another_form_give_a_model_that_reads_that_form(cli, tmp_path):
    corpus = find_corpus([str(write_text(tmp_path / "text.txt", decomposed))])
    text = read_corpus(corpus, CorpusOptions(), tmp_path / "scratch")
    write_prepared(text, load_tokenizer(str(EARLIER / "source")), 32, "full", tmp_path / "blocks", tmp_path / "scratch")
    assert cli("pretrain", tmp_path / "blocks", "--size", "tiny", "--steps", 1, "--out", tmp_path / "out").code == 0
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert saved.decode(saved.encode(decomposed(LINE))[1:-1]) == decomposed(LINE)


def test_an_earlier_run_that_has_lost_its_blocks_makes_them_again(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EARLIER, tmp_path / "copy"))
    shutil.copytree(EARLIER.with_name("fitted-run"), "fitted", ignore=shutil.ignore_patterns("data"))
    expected = json.loads(Path("fitted/expected.json").read_text())
    outcome = cli(*expected["command"], "--precision", "fp32", "--device", "cpu", "--json")
    assert "Resuming from" in outcome.err
    assert outcome.json["masked_loss"] == pytest.approx(expected["masked_loss"], abs=2e-4)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "dslim/bert-base-NER"])
def test_anothers_tokenizer_changes_in_nothing_but_the_form_that_it_reads(download, tmp_path, name):
    own = load_tokenizer(download(name, weights=False))
    own.add_special_tokens({"extra_special_tokens": ["<e1>"]})
    save_tokenizer(reading_nfc(own), tmp_path)
    saved, texts = AutoTokenizer.from_pretrained(tmp_path), [f"{LINE}  {own.mask_token} <e1>", " Köln"]
    assert saved(*map(decomposed, texts)) == own(*texts)
    assert (saved.all_special_ids, saved.model_max_length) == (own.all_special_ids, own.model_max_length)
    assert not reads_nfc(own.backend_tokenizer)
