import re
import shutil

import pytest
import torch
from support.text import HINDI, Text, prose
from transformers import AutoModelForMaskedLM, AutoTokenizer

from tokenization.fitting import fit_tokenizer
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer
from trainer_scripts.pretraining import new_rows
from trainer_scripts.pretraining.new_rows import change_vocabulary

YORUBA = "Gbogbo ènìyàn ni a bí ní òmìnira, iyì àti ẹ̀tọ́ kọ̀ọ̀kan sì dọ́gba. 𐓷𐓘"


@pytest.fixture
def flags(base, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join([*HINDI, "The old miller"] * 100), encoding="utf-8")
    return ["pretrain", tmp_path / "text.txt", "--from", base, "--fit-vocabulary", "--precision", "fp32", "--json"]


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_a_real_vocabulary_shrinks_and_spells_the_text_in_fewer_tokens(download, tmp_path, name):
    old = load_tokenizer(download(name, weights=False))
    save_tokenizer(fit_tokenizer(old, Text(f"{YORUBA}\n" * 30 + "He met Obama once."), tmp_path), tmp_path / "saved")
    new = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert len(new) < len(old) / 10 and len(new.encode(YORUBA)) < len(old.encode(YORUBA)) / 2
    assert new.tokenize("He met Obama once.") == old.tokenize("He met Obama once.")
    for text in (YORUBA, "Unseen words, 人人 and Привет."):
        assert new.decode(new.encode(text), skip_special_tokens=True) == text
    assert new.encode("a <mask>")[-2] == new.mask_token_id and new.pad_token_id == old.pad_token_id


def test_the_model_says_the_same_of_the_tokens_that_it_keeps(base, tmp_path):
    old, model = load_tokenizer(str(base)), AutoModelForMaskedLM.from_pretrained(base)
    text = prose(0, 1)[0][:40]
    new = fit_tokenizer(old, Text("\n".join([text, *HINDI * 30])), tmp_path)
    kept = sorted(old.get_vocab().keys() & new.get_vocab().keys())
    before = model(**old(text, return_tensors="pt")).logits[..., old.convert_tokens_to_ids(kept)]
    change_vocabulary(model, old, new)
    after = model(**new(text, return_tensors="pt")).logits
    assert len(kept) < len(old) and after.shape[-1] == len(new)
    torch.testing.assert_close(after[..., new.convert_tokens_to_ids(kept)], before)


def test_at_first_only_the_new_rows_learn(cli, flags, base, tmp_path, monkeypatch):
    monkeypatch.setattr(new_rows, "FIRST_SHARE", 1.0)
    result = cli(*flags, "--steps", 20, "--out", tmp_path / "out").json
    assert result["bits_per_character"] < result["bits_per_character_before"]
    old, new = load_tokenizer(str(base)), load_tokenizer(str(tmp_path / "out"))
    start, end = (AutoModelForMaskedLM.from_pretrained(folder) for folder in (base, tmp_path / "out"))
    change_vocabulary(start, old, new)
    is_new = torch.tensor([token not in old.get_vocab() for token in new.convert_ids_to_tokens(range(len(new)))])
    for (name, before), after in zip(start.named_parameters(), end.parameters(), strict=True):
        if len(before) == len(new):
            assert torch.equal((before != after).reshape(len(new), -1).any(1), is_new), name
        else:
            assert torch.equal(before, after), name


def test_the_log_counts_the_characters_that_the_vocabulary_is_fitted_to(cli, flags, tmp_path):
    log = cli(*flags, "--dry-run", "--out", tmp_path / "out").err
    counts = re.search(r"Fitting the vocabulary to (\S+) characters. The other (\S+) are held out", log).groups()
    seen, held_out = (int(count.replace(",", "")) for count in counts)
    assert 0 < held_out <= 0.05 * (seen + held_out)


def test_a_resumed_run_ends_with_the_same_weights(cli, flags, tmp_path):
    flags += ["--steps", 10, "--save-every", 5]
    assert cli(*flags, "--out", tmp_path / "out").code == 0
    whole = (tmp_path / "out/model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "out/checkpoint-10")
    for file in (tmp_path / "out").iterdir():
        if file.is_file():
            file.unlink()
    assert "Resuming from" in cli(*flags, "--out", tmp_path / "out").err
    assert (tmp_path / "out/model.safetensors").read_bytes() == whole


def test_what_cannot_be_fitted_is_refused(cli, base, corpus, prepared, tmp_path):
    flags = ["--fit-vocabulary", "--out", tmp_path / "out"]
    cli("pretrain", corpus, *flags).refused("--from")
    cli("pretrain", prepared, "--from", base, *flags).refused("needs the text")
    cli("pretrain", corpus, "--from", base, "--tokenizer", base, *flags).refused("only one")
