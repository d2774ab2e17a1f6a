import unicodedata

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.text import HINDI, QUICK, Text
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM, AutoTokenizer, RobertaTokenizer

from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.masking import Masker
from tokenization.bpe import train_tokenizer
from tokenization.tokenizer_files import load_tokenizer
from tokenization.words import word_splitter
from trainer_scripts import MaskedLM
from trainer_scripts.corpus.prepared import load_prepared


def words(text, keeping_marks):
    return [text[start:end] for _, (start, end) in word_splitter(keeping_marks).pre_tokenize_str(text)]


@pytest.fixture(scope="module")
def hindi(cli, shared):
    def train(folder):
        (folder / "text.txt").write_text("\n".join(HINDI * 40), encoding="utf-8")
        return cli("pretrain", folder / "text.txt", "--out", folder / "model", *QUICK, "--steps", 5)

    return shared("hindi", train)[0] / "model"


@pytest.mark.parametrize("word", ["मनुष्यों", "தமிழ்", "ที่นี่", "ẹ̀tọ́", "می\u200cخواهم", "ශ්\u200dරී"])
def test_marks_and_joiners_stay_with_their_letters(word):
    assert words(f"{word} {word}.", True) == [word, f" {word}", "."] != words(f"{word} {word}.", False)


@given(st.text(st.characters(exclude_categories=["M", "Cs", "Cn"], exclude_characters="\u200c\u200d\u0f0b")))
def test_a_text_without_marks_is_split_as_gpt2_splits_it(text):
    assert words(text, True) == words(text, False)


@given(st.text() | st.text("कि्ष a\u0301\u200d\n"))
def test_any_text_comes_back_whole(hindi, text):
    backend = Tokenizer.from_file(str(hindi / "tokenizer.json"))
    assert backend.decode(backend.encode(text).ids) == unicodedata.normalize("NFC", text)


def test_english_is_split_as_robertas_own_class_splits_it(tokenizer, tokenizer_folder):
    text = "The old miller's café, at 10 <mask>."
    stock = RobertaTokenizer.from_pretrained(tokenizer_folder)
    assert tokenizer(text, text, return_offsets_mapping=True) == stock(text, text, return_offsets_mapping=True)


def test_every_way_to_load_a_model_gives_the_same_ids(cli, hindi, tmp_path):
    for kind in ("roberta", "onnx", "int8"):
        assert cli("export", hindi, "--to", kind, "--out", tmp_path / kind).code == 0
    text = HINDI[0]
    expected = load_prepared(hindi / "_work/data").tokenizer.encode(text)
    assert len(expected) < len(train_tokenizer(Text("\n".join(HINDI)), 360, keeping_marks=False).encode(text))
    for folder in (hindi, tmp_path / "roberta", tmp_path / "onnx"):
        assert AutoTokenizer.from_pretrained(folder).encode(text) == expected
    for folder in (hindi, tmp_path / "int8"):
        assert MaskedLM(folder).encoder.encode(text).ids == expected[1:-1]
    inputs = dict(AutoTokenizer.from_pretrained(tmp_path / "onnx")(text, return_tensors="np"))
    found = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(None, inputs)[0]
    logits = AutoModelForMaskedLM.from_pretrained(hindi)(torch.tensor([expected])).logits
    assert found == pytest.approx(logits.detach().numpy(), abs=1e-3)


def test_a_tagger_reads_each_word_after_a_space_in_transformers_too(cli, hindi, tmp_path):
    sentence = "".join(f"{word} {'AB'[len(word) % 2]}\n" for word in HINDI[0].split())
    (tmp_path / "tags.conll").write_text("\n".join(f"{n} A\n{sentence}" for n in range(20)), encoding="utf-8")
    flags = ["--task", "tag", "--train", tmp_path / "tags.conll", "--epochs", 1]
    assert cli("finetune", hindi, *flags, "--out", tmp_path / "out").code == 0
    split = AutoTokenizer.from_pretrained(tmp_path / "out")(HINDI[0].split(), is_split_into_words=True)
    assert split["input_ids"] == load_tokenizer(str(hindi)).encode(f" {HINDI[0]}")


def test_whole_word_masking_hides_a_word_with_its_marks(hindi):
    tokenizer = load_tokenizer(str(hindi))
    encoded = tokenizer(HINDI[0])
    for seed in range(20):
        _, labels = Masker(tokenizer, 0.3, "word")(encoded["input_ids"], np.random.default_rng(seed))
        hidden = {word for word, label in zip(encoded.word_ids(), labels, strict=True) if label != IGNORED}
        assert [word in hidden for word in encoded.word_ids()] == list(labels != IGNORED)


def test_without_spaces_a_masked_word_is_a_token_and_not_the_sentence():
    text = "人人生而自由在尊严和权利上一律平等他们赋有理性和良心"
    tokenizer = train_tokenizer(Text("\n".join(text * 2)), 400)
    ids = tokenizer.encode(text)
    _, labels = Masker(tokenizer, 0.15, "word")(ids, np.random.default_rng(0))
    assert 3 <= (labels != IGNORED).sum() <= 4
