"""A tokenizer that is read without Transformers is the one that `AutoTokenizer` reads."""

import json
import shutil

import pytest
import transformers
from support.text import prose
from tokenizers import normalizers
from transformers import AddedToken, AutoTokenizer

from modeling_roberta_repro.families import FAMILIES
from tokenization.literal import literal_encoder
from tokenization.saved_tokenizer import read_tokenizer
from trainer_scripts.checkpoints.config import read_config
from trainer_scripts.checkpoints.tokenizer import tokenizer_of

TEXTS = [*prose(1, 3), "", " ", "  Éva’s <mask> ,\tﬁne\n<s> [MASK] 東京 <e1>x</e1> [NEW] 😀 ", "a<mask>b </s>NOTUSED"]
MASK = {"content": "<mask>", "lstrip": True, "rstrip": False, "normalized": True, "single_word": False}


def assert_same(name):
    config, theirs = read_config(str(name)), AutoTokenizer.from_pretrained(name)
    assert read_tokenizer(str(name), FAMILIES.get(config.model_type, FAMILIES["roberta"]).tokenizer_class), (
        "Transformers was needed."
    )
    ours = tokenizer_of(str(name), config)
    for field in ("model_max_length", "truncation_side", "special_tokens_map"):
        assert getattr(ours, field) == getattr(theirs, field), field
    assert ("token_type_ids" in ours.model_input_names) == ("token_type_ids" in theirs.model_input_names)
    assert ours.backend_tokenizer.get_vocab() == theirs.get_vocab()
    for texts in [*zip(TEXTS), *zip(TEXTS, TEXTS[:1] * len(TEXTS), strict=True)]:
        found, wanted = ours.backend_tokenizer.encode(*texts), theirs(*texts).encodings[0]
        assert (found.ids, found.type_ids, found.offsets) == (wanted.ids, wanted.type_ids, wanted.offsets)
        assert ours.backend_tokenizer.decode(found.ids, False) == theirs.backend_tokenizer.decode(found.ids, False)
    for keeps_markers in (True, False):
        found, wanted = (literal_encoder(x, keeps_markers).encode_batch(TEXTS) for x in (ours, theirs))
        assert [(x.ids, x.offsets) for x in found] == [(x.ids, x.offsets) for x in wanted]


def edit(file, **fields):
    content = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps({key: x for key, x in (content | fields).items() if x is not ...}))


def with_added_tokens(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<e1>"]})
    tokenizer.add_tokens([AddedToken("[NEW]", lstrip=True), "</e1>"])
    tokenizer.save_pretrained(folder)


def as_transformers_4_saved_it(folder):
    with_added_tokens(folder)
    added = {x.pop("id"): x for x in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]}
    older = {"extra_special_tokens": ..., "additional_special_tokens": ["<e1>"], "added_tokens_decoder": added}
    edit(folder / "tokenizer_config.json", tokenizer_class="RobertaTokenizerFast", **older)


def with_the_vocabulary_alone(folder):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        (folder / file).unlink()


def as_transformers_3_saved_it(folder):
    with_the_vocabulary_alone(folder)
    edit(folder / "tokenizer_config.json", max_len=77, mask_token=MASK | {"__type": "AddedToken"})
    edit(folder / "special_tokens_map.json", mask_token=MASK, additional_special_tokens=["<e1>"])
    edit(folder / "added_tokens.json", **{"[NEW]": 361, "<e1>": 360})


def with_steps_in_its_file(folder, **settings):
    backend = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.normalizer = normalizers.Lowercase()
    backend.enable_truncation(9, direction="left")
    backend.enable_padding(length=50, pad_token="<pad>", pad_id=1)
    backend.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", **settings)


CHANGES = [
    lambda folder: None,
    lambda folder: edit(folder / "tokenizer_config.json", add_prefix_space=True, trim_offsets=False),
    lambda folder: with_steps_in_its_file(folder, tokenizer_class="PreTrainedTokenizerFast"),
    with_steps_in_its_file,
    with_added_tokens,
    as_transformers_4_saved_it,
    as_transformers_3_saved_it,
    with_the_vocabulary_alone,
]


@pytest.mark.parametrize("change", CHANGES)
def test_byte_level_bpe_however_it_was_saved(tokenizer_folder, tmp_path, change):
    transformers.RobertaConfig().save_pretrained(folder := shutil.copytree(tokenizer_folder, tmp_path / "model"))
    if change is not CHANGES[0]:  # The others start from RoBERTa's own class.
        transformers.RobertaTokenizer.from_pretrained(folder).save_pretrained(folder)
    change(folder)
    assert_same(folder)


@pytest.mark.parametrize("settings", [{}, {"add_prefix_space": False, "do_lower_case": False}])
@pytest.mark.parametrize("family", ["XLMRoberta", "Camembert", "Bert"])
def test_the_other_families(tmp_path, family, settings):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁the", *sorted(set("".join(TEXTS[:3])) - {" "}), "<mask>"]
    vocabulary = [(piece, -3.0) for piece in pieces]
    if family == "Bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces[6:], *(f"##{x}" for x in pieces[6:])]
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
    getattr(transformers, f"{family}Tokenizer")(vocab=vocabulary, **settings).save_pretrained(tmp_path)
    transformers.RobertaConfig().save_pretrained(tmp_path)
    with_added_tokens(tmp_path)
    assert_same(tmp_path)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_the_official_ones(download, name):
    assert_same(download(name, weights=False))
