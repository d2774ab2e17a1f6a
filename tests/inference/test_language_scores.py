import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import task_files
from support.text import prose
from transformers import AutoModelForMaskedLM, AutoTokenizer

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
    assert found.bits_per_character == pytest.approx(nats / math.log(2) / len(text), abs=1e-3)


@given(st.text("ab \u0301人ที่.", max_size=100))
def test_every_character_is_in_one_word(text):
    found = sample_words([text])
    assert sum(word.end - word.start for word in found) == len(" ".join(text.split()))


def test_an_endless_text_gives_a_fixed_sample():
    def endless():
        while True:
            yield " ".join(prose(0, 20))

    assert len(found := sample_words(endless())) == SAMPLE_WORDS and found == sample_words(endless())


def test_pretrain_reports_what_evaluate_finds_on_the_held_out_text(cli, pretrained, tmp_path):
    data = load_prepared(pretrained[0] / "_work/data")
    texts = [data.tokenizer.decode(block[1:]).replace("</s>", " ") for block in data.blocks["validation"]["input_ids"]]
    file = task_files.write_rows(tmp_path / "held-out.jsonl", [{"text": " ".join(texts)}])
    found = cli("evaluate", pretrained[0], file, "--json").json
    assert found["bits_per_character"] == pytest.approx(pretrained[1].json["bits_per_character"], abs=1e-3)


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
