import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import our_model
from support.text import prose
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments, set_seed

from modeling_roberta_repro import DataCollatorForDynamicMasking
from modeling_roberta_repro.masking import LONGEST_WORD, Masker

KINDS = ["token", "word", "span"]


@pytest.fixture(scope="module")
def examples(tokenizer):
    return [{"input_ids": ids} for ids in tokenizer(prose(0, 400))["input_ids"]]


@pytest.mark.parametrize("masking", KINDS)
def test_shares_are_15_then_80_10_10(tokenizer, examples, masking):
    batch = DataCollatorForDynamicMasking(tokenizer, masking=masking)(examples * 12)
    target = batch["labels"] != -100
    shown, truth = batch["input_ids"][target], batch["labels"][target]
    assert len(truth) / (batch["attention_mask"].sum() - 2 * len(target)) == pytest.approx(0.15, abs=0.004)
    assert (shown == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == truth).float().mean() == pytest.approx(0.1, abs=0.02)


def test_without_mlm_the_batch_is_stocks(tokenizer, examples):
    ours = DataCollatorForDynamicMasking(tokenizer, mlm=False)(examples[:9])
    torch.testing.assert_close(ours, dict(DataCollatorForLanguageModeling(tokenizer, mlm=False)(examples[:9])))
    with pytest.raises(ValueError, match="Pass both by name"):
        DataCollatorForDynamicMasking(tokenizer, True)


@given(st.lists(st.integers(0, 359), max_size=80), st.sampled_from(KINDS), st.floats(0, 1), st.integers(0, 99))
def test_only_ordinary_tokens_change_and_labels_undo_it(tokenizer, ids, masking, probability, seed):
    masked, labels = Masker(tokenizer, probability, masking)(ids, np.random.default_rng(seed))
    target = labels != -100
    assert np.where(target, labels, masked).tolist() == ids
    assert not set(labels[target]) & set(tokenizer.all_special_ids)
    assert not set(masked[target]) & {0, 1, 2, 3}
    if masking == "token":
        assert abs(target.sum() - probability * sum(i not in tokenizer.all_special_ids for i in ids)) <= 1


def test_masks_are_fresh_repeatable_and_leave_the_input_alone(tokenizer, examples):
    collator = DataCollatorForDynamicMasking(tokenizer)
    tensors = [torch.tensor(example["input_ids"]) for example in examples[:8]]
    before = copy.deepcopy(tensors)
    set_seed(1)
    first, second = collator(tensors), collator(tensors)
    set_seed(1)
    assert torch.equal(collator(examples[:8])["labels"], first["labels"])
    assert not torch.equal(first["labels"], second["labels"])
    assert all(map(torch.equal, tensors, before))


def test_masks_never_repeat_across_workers_or_epochs(tokenizer):
    ids = tokenizer(" ".join(prose(0, 3)))["input_ids"]
    loader = DataLoader([ids] * 4, collate_fn=DataCollatorForDynamicMasking(tokenizer), num_workers=2)
    assert len({tuple(batch["labels"][0].tolist()) for _ in range(2) for batch in loader}) == 8


def test_padding_follows_the_tokenizer(tokenizer):
    left = copy.deepcopy(tokenizer)
    left.padding_side = "left"
    batch = DataCollatorForDynamicMasking(left, 0.0, pad_to_multiple_of=4)([[0, 9, 2]])
    assert (batch["input_ids"].tolist(), batch["attention_mask"].tolist()) == ([[1, 0, 9, 2]], [[0, 1, 1, 1]])


def assert_masks_whole_words(tokenizer, masking):
    words = ["unbelievably", "café", "naïve", "Übermensch", "the", "antidisestab", "Привет", "of"]
    if len(tokenizer) < 100_000:  # XLM-R has a token for each of these letters, and so masks them apart.
        words.append("鸚鵡")
    words *= 4
    pieces = [tokenizer.encode(f" {word}", add_special_tokens=False) for word in words]
    ids = [tokenizer.cls_token_id, *sum(pieces, []), tokenizer.sep_token_id]
    labels = DataCollatorForDynamicMasking(tokenizer, masking=masking)([ids] * 30)["labels"][:, 1:-1]
    for piece, word in zip(pieces, (labels != -100).split([len(piece) for piece in pieces], dim=1), strict=True):
        assert len(piece) > LONGEST_WORD or torch.equal(word.any(1), word.all(1))
    assert (labels != -100).any()


@pytest.mark.parametrize("masking", ["word", "span"])
def test_words_are_masked_whole(tokenizer, masking):
    assert_masks_whole_words(tokenizer, masking)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_words_are_masked_whole_with_official_tokenizers(download, name):
    assert_masks_whole_words(AutoTokenizer.from_pretrained(download(name, weights=False)), "word")


def test_text_without_spaces_is_masked_in_short_runs_of_whole_characters(tokenizer):
    text = "".join(random.Random(0).choices("天地玄黄宇宙洪荒กขค🦜", k=300))
    for labels in DataCollatorForDynamicMasking(tokenizer, masking="word")([tokenizer(text)] * 20)["labels"]:
        hidden = tokenizer.decode(labels[labels != -100])
        assert "\ufffd" not in hidden and 30 < len(hidden) < 60


def test_spans_are_longer_than_words(tokenizer, examples):
    def runs(masking):
        target = (DataCollatorForDynamicMasking(tokenizer, masking=masking)(examples)["labels"] != -100).int()
        return (target.diff() == 1).sum()

    assert runs("span") < 0.6 * runs("word")


def test_works_in_a_plain_trainer(tokenizer, examples, tmp_path):
    trainer = Trainer(
        our_model("ForMaskedLM", max_position_embeddings=514),
        TrainingArguments(tmp_path, max_steps=30, learning_rate=1e-2, save_strategy="no", use_cpu=True),
        DataCollatorForDynamicMasking(tokenizer, masking="word"),
        train_dataset=examples,
        eval_dataset=examples[:16],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 1


@pytest.mark.parametrize(("options", "message"), [({"mlm_probability": 15}, "0 and 1"), ({"masking": "x"}, "span")])
def test_bad_options_are_refused(tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        DataCollatorForDynamicMasking(tokenizer, **options)
