import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import task_files
from support.text import prose
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, BertForMaskedLM, BertTokenizer

from trainer_scripts import MaskedLM
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.inference.language_scores import SAMPLE_WORDS, sample_words

GOOD, BAD = "The old miller wrote about a ruined chapel.", "The miller old about wrote a chapel ruined."


def test_bits_are_those_of_whole_words_read_from_left_to_right(base):
    text = "A young zebra wrote"
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForMaskedLM.from_pretrained(base)
    encoded, nats = tokenizer(text), 0.0
    ids, words = encoded["input_ids"], encoded.word_ids()
    for place in range(1, len(ids) - 1):
        hidden = [tokenizer.mask_token_id if n >= place and words[n] == words[place] else x for n, x in enumerate(ids)]
        nats -= model(torch.tensor([hidden])).logits[0, place].log_softmax(0)[ids[place]].item()
    found = MaskedLM(base).evaluate([text])
    assert found.words == 4 < len(ids) - 2
    lengths = [words.count(word) for word in range(4)]
    length_bits = -sum(math.log2(lengths.count(length) / 4) for length in lengths) / len(text)
    assert found.length_bits == pytest.approx(length_bits, abs=1e-4) and length_bits > 0
    assert found.bits_per_character == pytest.approx(nats / math.log(2) / len(text) + length_bits, abs=1e-3)


@given(st.text("ab \u0301人ที่.", max_size=100))
def test_every_character_is_in_one_word(text):
    found = sample_words([text])
    assert sum(word.end - word.start for word in found) == len(" ".join(text.split()))


def test_an_endless_text_gives_a_fixed_sample():
    def endless():
        while True:
            yield " ".join(prose(0, 20))

    assert len(found := sample_words(endless())) == SAMPLE_WORDS and found == sample_words(endless())


def test_pretrain_reports_what_evaluate_finds_on_the_held_out_files(pretrained, corpus):
    """The text comes from the user's own files, which are told by their words being absent from the training blocks."""
    data = load_prepared(pretrained[0] / "_work/data")
    trained = "".join(data.tokenizer.batch_decode(list(data.blocks["train"]["input_ids"]), skip_special_tokens=True))
    files = [file.read_text(encoding="utf-8") for file in sorted(corpus.iterdir())]
    held_out = [text for text in files if text.replace("\n", "") not in trained]
    found = MaskedLM(pretrained[0]).evaluate([" ".join(held_out)])
    assert 0 < len(held_out) < 3
    assert found.bits_per_character == pytest.approx(pretrained[1].json["bits_per_character"], abs=1e-3)


@pytest.fixture
def uncased(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abeiklmnow", *(f"##{x}" for x in "abeiklmnow")]
    BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertForMaskedLM(BertConfig(vocab_size=len(pieces), **sizes)).save_pretrained(tmp_path)
    return MaskedLM(tmp_path)


@pytest.mark.parametrize("text", ["ẹ̀kọ́ ni ọmọ wá", "e\u0301ko\u0300 ni omo wa", "e\xadko n\u200bi omo \u200b wa"])
def test_characters_that_the_tokenizer_drops_do_not_count_as_predicted(uncased, text):
    assert uncased.evaluate([text]).bits_per_character == uncased.evaluate(["eko ni omo wa"]).bits_per_character


def test_nor_do_those_of_an_unknown_word(uncased):
    short, long = (uncased.evaluate([f"eko {word} omo"]) for word in ("z", "zzzzzzzzzzzz"))
    assert short.bits_per_character == long.bits_per_character and short.unknown_share > 0


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_the_minimal_pairs_of_a_folder_or_a_glob_give_one_accuracy(cli, base, tmp_path, pattern):
    task_files.write_rows(tmp_path / "a.jsonl", [{"sentence_good": GOOD, "sentence_bad": BAD}] * 3)
    task_files.write_rows(tmp_path / "b.jsonl", [{"sentence_good": BAD, "sentence_bad": GOOD}])
    (tmp_path / "README.md").write_text("Two paradigms.")
    found = cli("evaluate", base, tmp_path / pattern, "--json").json
    assert (found["examples"], found["accuracy"]) == (4, 0.75)


def test_a_folder_of_other_tables_is_running_text(cli, base, tmp_path):
    task_files.write_rows(tmp_path / "a.csv", [{"text": GOOD, "label": "a"}])
    (tmp_path / "empty.jsonl").touch()
    assert cli("evaluate", base, tmp_path, "--json").json["words"] == len(GOOD.split())


def test_minimal_pairs_give_an_accuracy(cli, base, tmp_path):
    pairs = [(GOOD, BAD), (GOOD, BAD), (BAD, GOOD), (GOOD, GOOD)]
    rows = [{"Sentence good": good, "sentence_bad": bad} for good, bad in pairs]
    found = cli("evaluate", base, task_files.write_rows(tmp_path / "pairs.jsonl", rows), "--json").json
    assert (found["examples"], found["accuracy"]) == (4, 0.5)


@pytest.mark.parametrize(
    ("content", "flags", "phrase"),
    [
        (f"good,bad\n{GOOD},{BAD}\n", [], "sentence_good and sentence_bad"),
        (f"sentence_good,other\n{GOOD},{BAD}\n", [], "sentence_bad"),
        (f"sentence_good,sentence_bad\n{GOOD},{BAD}\n{GOOD},\n", [], "3"),
        (f"text,label\n{GOOD},a\n", ["--label", "label"], "not fine-tuned"),
        ("", [], "rows.csv"),
    ],
)
def test_what_cannot_be_scored_is_refused(cli, base, tmp_path, content, flags, phrase):
    (tmp_path / "rows.csv").write_text(content)
    cli("evaluate", base, tmp_path / "rows.csv", *flags).refused(phrase)
