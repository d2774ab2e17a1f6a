"""What another library applies to its own model is applied here too, or is refused by its name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from support.elsewhere import bert, cross_encoder, edit, embedder
from support.models import SMALL
from transformers import AutoModel, AutoTokenizer, pipeline

from trainer_scripts import Embedder, InputError, MaskedLM, Predictor, export, finetune, shrink, verify

TEXTS = ["the old miller sang beside the river", "a sailor [SEP] a baker [MASK]", "a" * 150]
QUERIES = [{"query": query, "text": "the old miller sang"} for query in ("who sang", "a frozen [SEP] river")]


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=2e-5)


@torch.no_grad()
def mean_states(model, texts=TEXTS):
    tokenizer, encoder = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    inputs = (tokenizer(text, truncation=True, return_tensors="pt") for text in texts)
    return [encoder(**one).last_hidden_state[0].mean(0).numpy() for one in inputs]


def test_a_separator_in_a_text_or_a_prompt_is_a_separator(tmp_path):
    model = embedder(tmp_path, prompts={"search": "find [SEP] "}, default_prompt_name="search")
    theirs = SentenceTransformer(str(model))
    assert_close(Embedder(model).embed(TEXTS), theirs.encode(TEXTS))
    assert_close(Embedder(model).embed(TEXTS, prompt_name="query"), theirs.encode(TEXTS, prompt_name="query"))


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Sigmoid()])
def test_a_cross_encoder_with_several_labels_gets_the_query_and_its_own_activation(tmp_path, activation):
    model, is_plain = cross_encoder(tmp_path, "abc", activation_fn=activation), type(activation) is torch.nn.Identity
    wanted = CrossEncoder(str(model)).predict([list(row.values()) for row in QUERIES], apply_softmax=is_plain)
    assert_close(
        [list(x.probabilities.values()) for x in Predictor(model).predict(QUERIES, probabilities=True)], wanted
    )
    with pytest.raises(InputError, match="takes pairs"):
        Predictor(model).predict(["the old miller"])


def test_classes_of_one_name_add_up(tmp_path):
    model = bert(tmp_path, "ForSequenceClassification", id2label={0: "low", 1: "high", 2: "low"})
    [found] = Predictor(model).predict(TEXTS[:1], probabilities=True)
    low = sum(
        x["score"] for x in pipeline("text-classification", str(model))(TEXTS[0], top_k=None) if x["label"] == "low"
    )
    assert found.probabilities == pytest.approx({"low": low, "high": 1 - low}, abs=1e-5)
    assert (found.label, found.probability) == ("low", found.probabilities["low"])


def test_a_tagger_has_the_pipelines_words(tmp_path):
    model = bert(tmp_path, "ForTokenClassification", id2label=dict(enumerate(["O", "B-x", "I-x", "B-y", "I-y"])))
    texts = ["#river @miller sang!", "\u200bold miller's \ufffd chapel, 3.5 km", "see https://a.bc/d-e 你好"]
    for text, found in zip(texts, Predictor(model).predict(texts), strict=True):
        wanted = pipeline("token-classification", str(model), aggregation_strategy="first")(text)
        assert [(x.label, x.start, x.end) for x in found.entities] == [
            (x["entity_group"], x["start"], x["end"]) for x in wanted
        ]


@pytest.mark.parametrize("file", ["sentence_bert_config.json", "sentence_distilbert_config.json"])
@pytest.mark.parametrize("settings", [{"tokenizer_args": {"model_max_length": 5}}, {"max_seq_length": 5}])
def test_an_embedders_length_is_found_wherever_its_library_finds_it(tmp_path, file, settings):
    model = embedder(tmp_path, settings=settings)
    (model / "sentence_bert_config.json").rename(model / file)
    assert_close(Embedder(model).embed(TEXTS), SentenceTransformer(str(model)).encode(TEXTS))


@pytest.mark.parametrize(
    "settings",
    [
        {"query_length": 6},
        {"config_args": {"num_hidden_layers": 1}},
        {"modality_config": {"text": {"method": "forward", "method_output_name": ["hidden_states", -2]}}},
        {"a_setting_of_next_year": True},
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_its_name(tmp_path, settings):
    model = embedder(tmp_path / "model", settings=settings)
    for use in (Embedder, lambda name: finetune(name, task="classify", labels=["old", "young"], out=tmp_path / "out")):
        with pytest.raises(InputError, match=f"the setting {next(iter(settings))}=.*sentence-transformers\\.$"):
            use(model)


def test_each_window_has_the_prompt(tmp_path):
    loaded = Embedder(embedder(tmp_path, prompts={"q": "query: "}, default_prompt_name="q"), windows=True)
    text = " ".join(["the old miller sang"] * 60)
    windows, prompt = loaded.encode([text]).sequences, loaded.encoder.encode("query:").ids
    assert len(windows) > 3 and all(ids[1:3] == prompt and len(ids) <= 64 for ids in windows)
    assert sum(ids.count(prompt[0]) for ids in windows) == len(windows)


def test_modules_after_a_rerankers_head_or_in_its_place_are_refused(tmp_path):
    model = cross_encoder(tmp_path / "after", ["score"])
    modules = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.Dense", "path": "1"}]))
    with pytest.raises(InputError, match="the modules Dense after its head"):
        Predictor(model)
    parts = [Transformer(str(bert(tmp_path / "encoder"))), Pooling(32), Dense(32, 1, module_output_name="scores")]
    CrossEncoder(modules=parts).save(str(tmp_path / "instead"), create_model_card=False)
    with pytest.raises(InputError, match="its head in the modules Pooling, Dense"):
        Predictor(tmp_path / "instead")


@pytest.mark.parametrize("is_alone", [False, True])
def test_an_adapter_is_refused_and_merging_it_is_a_remedy(tmp_path, is_alone):
    model = bert(tmp_path / "model", "ForSequenceClassification")
    settings = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, target_modules=["query", "value"])
    adapted = get_peft_model(transformers.AutoModelForSequenceClassification.from_pretrained(model), settings)
    adapted.save_pretrained(folder := tmp_path / "adapter" if is_alone else model)
    for use in (Predictor, Embedder, lambda name: export(name, to="roberta", out=tmp_path / "out")):
        with pytest.raises(InputError, match="holds a PEFT adapter.*merge_and_unload"):
            use(folder)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "merged")
    assert_close(Embedder(tmp_path / "merged").embed(TEXTS), mean_states(tmp_path / "merged"))


def test_setfits_head_is_never_lost_in_silence(tmp_path, caplog):
    ((model := embedder(tmp_path / "model")) / "model_head.pkl").write_bytes(b"")
    uses = [Predictor, lambda name: shrink(name, TEXTS, out=tmp_path / "out")]
    for use in uses + [lambda name, to=to: export(name, to=to, out=tmp_path / "out") for to in ("roberta", "int8")]:
        with pytest.raises(InputError, match="is a SetFit model"):
            use(model)
    finetune(model, task="classify", labels=["old", "young"], max_steps=1, out=tmp_path / "out")
    assert "A new one takes its place" in caplog.text


def test_a_config_without_its_type_is_refused_and_adding_it_is_a_remedy(tmp_path):
    wanted = mean_states(model := bert(tmp_path))
    edit(model / "config.json", without=["model_type"])
    with pytest.raises(InputError, match='has no model_type.*Add "model_type": "bert"'):
        Embedder(model)
    edit(model / "config.json", model_type="bert")
    assert_close(Embedder(model).embed(TEXTS), wanted)


def test_an_encoder_in_a_subfolder_is_refused_and_saving_it_again_is_a_remedy(tmp_path):
    ((model := embedder(tmp_path / "old")) / "0_Transformer").mkdir()
    for file in [*model.glob("tokenizer*"), *(model / x for x in ("config.json", "model.safetensors"))]:
        shutil.move(file, model / "0_Transformer")
    first, second = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([first | {"path": "0_Transformer"}, second]))
    with pytest.raises(InputError, match="keeps its encoder in 0_Transformer"):
        Embedder(model)
    (theirs := SentenceTransformer(str(model))).save(str(tmp_path / "new"), create_model_card=False)
    assert_close(Embedder(tmp_path / "new").embed(TEXTS), theirs.encode(TEXTS))


@pytest.mark.parametrize(
    "fields",
    [
        {"pad_token_id": None},
        {"eos_token_id": [3, 4]},
        {"id2label": {"1": "a", "2": "b"}},
        {"transformers_weights": "other.safetensors"},
    ],
)
def test_a_config_that_transformers_takes_is_taken(tmp_path, fields):
    edit((model := bert(tmp_path / "model")) / "config.json", **fields)
    shutil.copy(bert(tmp_path / "other", "ForMaskedLM") / "model.safetensors", model / "other.safetensors")
    assert_close(Embedder(model).embed(TEXTS), mean_states(model))
    assert_close(Embedder(export(model, to="roberta", out=tmp_path / "out").out).embed(TEXTS), mean_states(model))


def test_a_count_of_labels_beside_stale_names_is_read_as_transformers_reads_it(tmp_path):
    model = bert(tmp_path, "ForSequenceClassification", num_labels=3)
    edit(model / "config.json", without=["label2id"], num_labels=3, id2label={0: "a", 1: "b"})
    [ours], [theirs] = Predictor(model).predict(TEXTS[:1]), pipeline("text-classification", str(model))(TEXTS[0])
    assert (ours.label, ours.probability) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-5))


def test_a_robertas_absent_fields_are_those_of_transformers(tmp_path, tokenizer):
    defaults = {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "max_position_embeddings": 512}
    config = transformers.RobertaConfig(**SMALL | defaults | {"initializer_range": 0.002})
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", without=defaults)
    assert_close(Embedder(tmp_path).embed(TEXTS), mean_states(tmp_path))
    assert verify(tmp_path).passed


def test_options_of_a_stored_tokenizer_that_its_class_drops_are_dropped(tmp_path):
    stored = json.loads(((model := bert(tmp_path)) / "tokenizer.json").read_text())
    edit(model / "tokenizer.json", model=stored["model"] | {"max_input_chars_per_word": 3})
    assert_close(Embedder(model).embed(TEXTS), mean_states(model))


def test_a_tokenizer_may_lack_a_mask_or_have_a_token_past_the_table(tmp_path):
    (tokenizer := AutoTokenizer.from_pretrained(model := bert(tmp_path, "ForMaskedLM"))).add_tokens(["unused"])
    tokenizer.save_pretrained(model)
    edit(model / "tokenizer_config.json", without=["mask_token"], tokenizer_class="PreTrainedTokenizerFast")
    assert_close(Embedder(model).embed(TEXTS), mean_states(model))
    with pytest.raises(InputError, match="A text has 'unused'"):
        Embedder(model).embed(["an unused word"])
    with pytest.raises(InputError, match="has no <mask>"):
        MaskedLM(model)


def test_an_endless_word_is_one_unknown_token(tmp_path):
    encoder = Embedder(bert(tmp_path)).encoder
    assert encoder.encode_enough(f"old {'a' * 300_000} miller") == encoder.encode(f"old {'a' * 101} miller").ids


def test_a_classifier_keeps_an_embedders_lower_case_and_prompt_in_its_tokenizer(tmp_path):
    prompts = {"prompts": {"q": "query: "}, "default_prompt_name": "q"}
    model = embedder(tmp_path / "model", lower_case=False, settings={"do_lower_case": True}, **prompts)
    out = finetune(model, task="classify", labels=["old", "young"], max_steps=1, out=tmp_path / "out").out
    wanted = SentenceTransformer(str(model)).preprocess(["The OLD Miller"], prompt="query: ")["input_ids"].tolist()
    assert [AutoTokenizer.from_pretrained(out).encode("The OLD Miller")] == wanted
    assert Predictor(out).task.encode(["The OLD Miller"]).sequences == wanted
