import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.text import Text
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

from tokenization import bpe
from tokenization.fitting import fit_tokenizer
from tokenization.nfc import composed
from tokenization.tokenizer_files import load_tokenizer
from trainer_scripts.corpus import text as corpus

PORTUGUESE = "Não quero dizer nada sobre aquela manhã, quando todos saíram depressa.\n" * 40


def test_the_trained_file_has_robertas_special_tokens(tokenizer):
    assert (len(tokenizer), tokenizer.model_max_length) == (360, 512)
    assert tokenizer.convert_tokens_to_ids(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]) == [0, 1, 2, 3, 359]
    assert tokenizer.decode(tokenizer("a", "b")["input_ids"]) == "<s>a</s></s>b</s>"
    assert tokenizer.encode("a <mask>") == [0, tokenizer.convert_tokens_to_ids("a"), 359, 2]


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_round_trips(tokenizer, text):
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert tokenizer.unk_token_id not in ids and tokenizer.decode(ids) == composed(text)


def test_the_two_classic_files_encode_alike(tokenizer, tokenizer_folder):
    classic = ByteLevelBPETokenizer(str(tokenizer_folder / "vocab.json"), str(tokenizer_folder / "merges.txt"))
    assert classic.encode(PORTUGUESE).ids == tokenizer.encode(PORTUGUESE)[1:-1]


def test_a_text_without_spaces_is_told_to_judge_by_characters(cli, tmp_path):
    (tmp_path / "a.txt").write_text("人人生而自由在尊严和权利上一律平等他们赋有理性和良心。\n" * 9, encoding="utf-8")
    outcome = cli("tokenizer", tmp_path / "a.txt", "--out", tmp_path / "out", "--json")
    assert "few spaces" in outcome.err
    assert outcome.json["tokens_per_word"] > 1.5


def test_extending_keeps_every_id_and_shortens_the_new_text(cli, tokenizer, tokenizer_folder, tmp_path):
    (tmp_path / "pt.txt").write_text(PORTUGUESE, encoding="utf-8")
    flags = ["--extend", tokenizer_folder, "--vocab-size", 390, "--json"]
    report = cli("tokenizer", tmp_path / "pt.txt", "--out", tmp_path / "out", *flags).json
    extended = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert len(extended) == 390 and tokenizer.get_vocab().items() <= extended.get_vocab().items()
    assert report["tokens_per_word"] < 0.6 * report["tokens_per_word_before"]
    assert extended.decode(extended.encode(PORTUGUESE)[1:-1]) == PORTUGUESE
    assert extended.encode("a <mask>") == tokenizer.encode("a <mask>")


def test_training_sees_a_bounded_sample_of_bounded_words(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PASSAGE_CHARACTERS", 2000)
    monkeypatch.setattr(bpe, "MOST_DISTINCT_BYTES", 5000)
    (tmp_path / "a.txt").write_text("".join(map(str, range(20000))))
    outcome = cli("tokenizer", tmp_path / "a.txt", "--out", tmp_path / "out")
    assert "random sample of 6,000" in outcome.err
    assert max(map(len, AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab())) <= bpe.LONGEST_WORD


@pytest.mark.parametrize("route", ["train", "extend", "pretrain"])
def test_a_word_of_the_held_out_text_alone_does_not_become_a_token(cli, tokenizer_folder, tmp_path, route):
    file, out = tmp_path / "a.txt", tmp_path / "out"
    file.write_text(PORTUGUESE * 3 + "Foi a Zwykxqj.\n" * 12, encoding="utf-8")
    if route == "pretrain":
        assert cli("pretrain", file, "--out", out, "--size", "tiny", "--steps", 1, "--max-length", 32).code == 0
    else:
        assert cli("tokenizer", file, "--out", out, *["--extend", tokenizer_folder] * (route == "extend")).code == 0
    vocab = load_tokenizer(str(out)).get_vocab()
    assert "Ġdepressa" in vocab and not [token for token in vocab if "Zwyk" in token]


@pytest.mark.parametrize("text", ["a", "ab", "a b\n"])
def test_a_text_of_a_few_characters_gives_the_bytes(cli, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    outcome = cli("tokenizer", tmp_path / "a.txt", "--out", tmp_path / "out", "--json")
    assert outcome.json["vocab_size"] == bpe.SMALLEST_VOCAB_SIZE


def test_impossible_sizes_are_refused(cli, tokenizer_folder, tmp_path):
    cli("tokenizer", "a.txt", "--out", tmp_path, "--vocab-size", 100).refused("261 or more")
    cli("tokenizer", "a.txt", "--out", tmp_path, "--vocab-size", 300, "--extend", tokenizer_folder).refused("total")


@pytest.mark.parametrize("route", ["train", "extend", "fit", "fit pieces"])
def test_a_word_that_occurs_once_does_not_become_a_token(tokenizer, download, tmp_path, route):
    secrets = ["Zwykxqj", "90417", "𐓷"]
    text = Text(f"{PORTUGUESE}The key is {' or '.join(secrets)}\n")
    if route == "train":
        learned = bpe.train_tokenizer(text, 5000)
    elif route == "extend":
        learned = bpe.extend_tokenizer(tokenizer, text, 5000)
    else:
        base = tokenizer if route == "fit" else load_tokenizer(download("FacebookAI/xlm-roberta-base", weights=False))
        learned = fit_tokenizer(base, text, tmp_path)
    words = {learned.decode([number]).strip() for number in range(len(learned))}
    assert "depressa" in words and not [word for word in words for secret in secrets if secret[:4] in word]
