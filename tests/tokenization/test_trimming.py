import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import our_model
from support.task_files import classify_rows, parts
from support.text import prose
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from tokenization.tokenizer_files import load_tokenizer, save_tokenizer
from tokenization.trimming import needed_ids, trimmed
from trainer_scripts import Predictor, finetune, shrink

pytestmark = pytest.mark.usefixtures("one_fold")

TEXTS = [*prose(0, 40), "Não é   o 東京 de 1839 <mask>!\n\n\n", "  Antidisestablishmentarianism 🙂", "\ttab"]
SENTENCES = [" ".join(row) for row in parts(200) if "baker" not in row[0] and "chapel" not in row[2]]


@pytest.fixture(scope="module", params=["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def tokenizers(request, download, tmp_path_factory):
    whole, folder = load_tokenizer(download(request.param, weights=False)), tmp_path_factory.mktemp("trimmed")
    kept = needed_ids(whole, {number for text in TEXTS for number in whole.encode(text)})
    save_tokenizer(trimmed(whole, kept, folder), folder / "saved")
    return whole, AutoTokenizer.from_pretrained(folder / "saved"), kept


def test_the_given_texts_split_as_before(tokenizers):
    whole, small, kept = tokenizers
    assert len(small) == len(kept) < len(whole) / 10 and type(small) is type(whole)
    assert small.pad_token_id == whole.pad_token_id and kept[small.mask_token_id] == whole.mask_token_id
    for text in TEXTS:
        assert [kept[number] for number in small.encode(text, text)] == whole.encode(text, text)


@given(st.text(max_size=40))
def test_any_other_text_loses_nothing_more(tokenizers, text):
    whole, small, _ = tokenizers
    assert small.decode(small.encode(text)) == whole.decode(whole.encode(text))


@pytest.mark.parametrize("is_tied", [True, False])
def test_trimming_alone_trains_nothing_and_keeps_the_logits(download, tmp_path, is_tied):
    whole = AutoTokenizer.from_pretrained(download("FacebookAI/roberta-base", weights=False))
    model = our_model("ForMaskedLM", vocab_size=len(whole), tie_word_embeddings=is_tied)
    model.save_pretrained(tmp_path / "teacher")
    whole.save_pretrained(tmp_path / "teacher")
    result = shrink(tmp_path / "teacher", TEXTS, out=tmp_path / "out", trim_vocabulary=True)
    assert result.steps == 0 and result.student.parameters < result.teacher.parameters / 10
    small, student = AutoTokenizer.from_pretrained(result.out), AutoModelForMaskedLM.from_pretrained(result.out)
    kept = whole.convert_tokens_to_ids(small.convert_ids_to_tokens(range(len(small))))
    assert all(small.tokenize(x) == whole.tokenize(x) for x in [*TEXTS, "\n".join(TEXTS), " ".join(TEXTS)])
    for text in TEXTS[-3:]:
        got, wanted = student(**small(text, return_tensors="pt")), model(**whole(text, return_tensors="pt"))
        torch.testing.assert_close(got.logits, wanted.logits[:, :, kept])


def test_a_few_shot_model_keeps_its_template_and_its_windows(base, tmp_path):
    tuned = finetune(base, task="classify", train=classify_rows(12), out=tmp_path / "a", few_shot=True, windows=True)
    texts = [*SENTENCES, " ".join(SENTENCES[:9])]
    result = shrink(tuned.out, texts, out=tmp_path / "b", layers=2, trim_vocabulary=True)
    wanted, got = (Predictor.from_pretrained(x.out).predict(texts) for x in (tuned, result))
    assert result.agreement == 1 and got == wanted and result.student.vocab_size < result.teacher.vocab_size
    shortest = texts.index(min(texts, key=len))  # A pipeline reads no windows, so the text has to fit into one.
    assert pipeline("text-classification", model=result.out)(texts[shortest])[0]["score"] == pytest.approx(
        wanted[shortest].probability, abs=1e-4
    )


def test_few_texts_get_a_warning_that_agreement_cannot_give(cli, download, tmp_path):
    whole = AutoTokenizer.from_pretrained(download("FacebookAI/roberta-base", weights=False))
    our_model("ForSequenceClassification", vocab_size=len(whole)).save_pretrained(tmp_path / "teacher")
    whole.save_pretrained(tmp_path / "teacher")
    (lines := tmp_path / "lines.txt").write_text("\n".join(json.__doc__.split()))
    outcome = cli("shrink", tmp_path / "teacher", lines, "--layers", 2, "--trim-vocabulary", "--out", tmp_path / "out")
    assert outcome.code == 0 and "trimmed away" in outcome.err
