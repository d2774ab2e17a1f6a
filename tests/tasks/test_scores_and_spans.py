"""Rules that hold for all inputs, and our two metrics against libraries'."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score
from sklearn.metrics import matthews_corrcoef
from torchmetrics.functional.text import squad
from transformers import AutoConfig, AutoTokenizer

from trainer_scripts.finetuning.holding_out import hold_out
from trainer_scripts.tasks.classify import Classify
from trainer_scripts.tasks.qa import QuestionAnswering
from trainer_scripts.tasks.shared.encoding import TextEncoder, windows
from trainer_scripts.tasks.shared.entities import split_words
from trainer_scripts.tasks.shared.examples import Example
from trainer_scripts.tasks.shared.metrics import answer_scores, class_scores
from trainer_scripts.tasks.shared.qa_files import Answer
from trainer_scripts.tasks.shared.task import Answered
from trainer_scripts.tasks.tag import Tag, Words

TAGS = ["O", "B-a", "I-a", "E-a", "S-a", "B-b", "I-b"]
WORDS = st.sampled_from(["the", "miller", "Évora", "天", "🦜", "<s>", "don't", "A", "x,y", "."])
PHRASE = st.lists(WORDS, min_size=1, max_size=5).map(" ".join)


def certain_logits(task, example, encoded):
    """What a perfect tagger gives."""
    rows = task.training_rows(example, encoded)
    return [20.0 * np.eye(len(task.labels))[np.clip(row["labels"], 0, None)] for row in rows]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(WORDS, st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=60))
def test_entity_f1_is_seqevals_however_many_windows_it_takes(encoder, rows):
    words, true, predicted = map(list, zip(*rows, strict=True))
    task, inputs = Tag(encoder, TAGS), Words.joined(words)
    encoded = task.encode(inputs)
    logits = certain_logits(task, Example("", inputs, predicted), encoded)
    assert max(map(len, encoded.sequences)) <= 32
    expected = f1_score([[TAGS[tag] for tag in true]], [[TAGS[tag] for tag in predicted]])
    assert task.score([Answered(Example("", inputs, true), encoded, logits)])["f1"] == pytest.approx(expected)


@given(st.lists(PHRASE.map("ship {}".format), min_size=1, max_size=3), PHRASE)
def test_answer_scores_are_torchmetrics(answers, predicted):
    target = {"id": "1", "answers": {"text": answers, "answer_start": [0] * len(answers)}}
    for guess in (predicted, f"The {answers[0].upper()}!"):
        expected = squad({"id": "1", "prediction_text": guess}, target)
        assert answer_scores(answers, guess) == pytest.approx([float(x) / 100 for x in expected.values()])


def test_only_silence_answers_an_unanswerable_question():
    assert [answer_scores([], ""), answer_scores([], "x"), answer_scores(["x"], "")] == [(1, 1), (0, 0), (0, 0)]


def test_a_script_without_spaces_is_scored_by_characters():
    assert answer_scores(["北方的山谷"], "北方的山") == pytest.approx((0, 8 / 9))
    assert answer_scores(["北方的山谷"], "北方的山谷。") == answer_scores(["भारत"], "भारत।") == (1, 1)


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_matthews_correlation_is_scikit_learns(rows):
    true, predicted = zip(*rows, strict=True)
    assert class_scores(true, predicted, "abcde")["matthews"] == pytest.approx(matthews_corrcoef(true, predicted))


def test_thousands_of_classes_get_no_confusion_matrix():
    assert "confusion" not in class_scores([0, 1], [0, 2], list(map(str, range(3000))))


def test_class_scores_by_hand():
    scores = class_scores([0, 0, 0, 1], [0, 0, 1, 1], ["no", "yes"])
    assert (scores["accuracy"], scores["majority_baseline"], scores["confusion"]) == (0.75, 0.75, [[2, 1], [0, 1]])
    assert (scores["f1"], scores["matthews"]) == pytest.approx((2 / 3, 3**-0.5))


@given(st.lists(WORDS, max_size=40), st.sampled_from(["ships", "É天", "x, y"]), st.lists(WORDS, max_size=40))
def test_an_answer_anywhere_in_a_long_context_comes_back_from_its_tokens(encoder, before, answer, after):
    lead = "".join(f"{word}  " for word in before)
    inputs, task = ["?", " ".join([lead + answer, *after])], QuestionAnswering(encoder)
    encoded, outputs = task.encode(inputs), []
    for row in task.training_rows(Example("", inputs, [Answer(answer, len(lead))]), encoded):
        outputs.append(np.zeros((len(row["input_ids"]), 2)))
        outputs[-1][[row["start_positions"], row["end_positions"]], [0, 1]] = 20.0
    found = task.decode(inputs, encoded, outputs)
    assert (found.answer, found.start, found.end) == (answer, len(lead), len(lead) + len(answer))


def test_the_gold_answers_do_not_decide_whether_the_model_may_abstain(encoder):
    task, inputs = QuestionAnswering(encoder), ["?", "a"]
    encoded = task.encode(inputs)
    logits = np.zeros((len(encoded.sequences[0]), 2))
    logits[0] = 9.0
    answerable, impossible = Example("", ["?", "b"], [Answer("b", 0)]), Example("", inputs, [])
    answered = [Answered(example, encoded, [logits]) for example in (answerable, impossible)]
    assert task.score(answered[:1])["exact_match"] == 0
    assert task.score(answered)["exact_match"] == 0.5


@given(st.integers(0, 300), st.integers(1, 40))
def test_windows_answer_for_every_token_once(length, room):
    parts = list(windows(length, room))
    assert [token for _, owned in parts for token in owned] == list(range(length))
    assert all(len(seen) <= room and set(owned) <= set(seen) for seen, owned in parts)


@given(st.lists(WORDS, min_size=1, max_size=30).map(" ".join), st.none() | st.lists(WORDS, min_size=1).map(" ".join))
def test_texts_are_cut_to_fit_and_control_tokens_stay_text(encoder, text, pair):
    ids, truncated = encoder.encode_truncated(text, pair)
    whole = encoder.joined(encoder.encode(text).ids, pair and encoder.encode(pair).ids)
    assert len(ids) == min(len(whole), 32) and truncated == (len(whole) > 32)
    assert (ids.count(0), ids.count(2)) == (1, 3 if pair else 1)


@given(st.text(max_size=40))
def test_words_cover_all_but_the_spaces(text):
    assert "".join("".join(text[start:end] for start, end in split_words(text)).split()) == "".join(text.split())


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), min_size=1, max_size=80))
def test_holding_out_loses_no_row_and_no_class_and_leaks_no_text(encoder, rows):
    examples = [Example(str(n), [str(text)], label) for n, (text, label) in enumerate(rows)]
    kept, held = hold_out(Classify(encoder), examples)
    assert sorted(int(example.place) for example in kept + held) == list(range(len(rows)))
    assert {example.target for example in kept} == {label for _, label in rows}
    assert not {example.inputs[0] for example in kept} & {example.inputs[0] for example in held}


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_pairs_and_words_get_the_official_tokenizers_ids(download, name):
    words, config = ["Zoë", "doesn't", "visit", "東京", "."], AutoConfig.from_pretrained(download(name, weights=False))
    tokenizer, spaced = AutoTokenizer.from_pretrained(name), AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    encoder = TextEncoder(tokenizer, config)
    assert (
        encoder.encode_truncated(" ".join(words), "Why not?")[0] == tokenizer(" ".join(words), "Why not?")["input_ids"]
    )
    expected, encoded = spaced(words, is_split_into_words=True), Tag(encoder).encode(Words.joined(words))
    assert encoded.sequences == [expected["input_ids"]]
    assert encoded.layout == [[expected.word_ids().index(number) for number in range(len(words))]]


def test_each_class_gives_up_a_tenth_of_its_rows(read):
    labels = ["common"] * 150 + ["usual"] * 40 + ["rare"] * 10
    task, examples = read("rows.csv", "text,label\n" + "".join(f"Text {n},{x}\n" for n, x in enumerate(labels)))
    held = [task.labels[example.target] for example in hold_out(task, examples)[1]]
    assert [held.count(label) for label in ("common", "usual", "rare")] == [15, 4, 1]
