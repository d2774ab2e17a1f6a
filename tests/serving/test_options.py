"""What a request asks for is applied, or refused."""

import re
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.task_files import qa_rows

from trainer_scripts import export, finetune

TEXT = "That clever baker wrote about a ruined chapel"
PROMPTS = {"query": "Her eldest: ", "passage": "My quiet "}


@pytest.mark.parametrize("default", [None, "passage"])
def test_token_ids_get_the_prompt_once(served, base, tmp_path, default):
    encoder = modules.Transformer(export(base, to="roberta", out=tmp_path / "plain").out)
    layout = [encoder, modules.Pooling(encoder.get_embedding_dimension(), include_prompt=False)]
    theirs = SentenceTransformer(modules=layout, prompts=PROMPTS, default_prompt_name=default, device="cpu")
    theirs.save(str(tmp_path / "embedder"), create_model_card=False)
    server, bare = served(tmp_path / "embedder"), theirs.tokenizer(TEXT)["input_ids"]
    for name in (None, "query"):
        asked = {"prompt_name": name, "normalize": False}
        prompted = [token["id"] for token in server.get("/tokenize", {"inputs": TEXT, "prompt_name": name})[0]]
        assert prompted == theirs.tokenizer(PROMPTS.get(name or default, "") + TEXT)["input_ids"]
        wanted = theirs.encode([TEXT, TEXT], prompt_name=name)
        np.testing.assert_allclose(server.get("/embed", {"inputs": [bare, prompted], **asked}), wanted, atol=1e-5)


def test_two_texts_at_the_root_are_a_pair_only_for_a_model_of_pairs(served, base, tmp_path):
    rows = [{"premise": x["question"], "hypothesis": x["context"], "label": x["question"]} for x in qa_rows(40)]
    finetune(base, task="classify", train=rows, few_shot=False, max_steps=1, out=tmp_path)
    for body in ({"inputs": ["Who?", TEXT]}, {"inputs": [["Who?", TEXT], ["Where?", TEXT]], "raw_scores": True}):
        assert served(tmp_path).get("/", body) == served(tmp_path).get("/predict", body)
    single = served("classify")
    assert single.get("/", {"inputs": ["Who?", TEXT]}) == single.get("/predict", {"inputs": [["Who?"], [TEXT]]})


def test_raw_scores_at_the_root_are_given_or_refused(served):
    server, body = served("classify"), {"inputs": TEXT, "raw_scores": True}
    assert server.get("/", body) == [server.get("/predict", body)] != server.get("/", {"inputs": TEXT})
    assert server.ask("/", body | {"parameters": {"function_to_apply": "softmax"}})[0] == 422
    assert served("tag").ask("/", body)[0] == served("base").ask("/", body)[0] == 422


@pytest.mark.parametrize("kind", ["classify", "base"])
def test_no_route_passes_over_an_option(served, kind):
    server = served(kind)
    for path, example in server.service.examples.items():
        status, error = server.ask(path, example | {"cutoff": 0.5})
        assert status == 422 and "'cutoff' is no option" in str(error)
        harmless = {"model": "any", "options": {"wait_for_model": True}, "cutoff": None}
        assert server.get(path, example | harmless) == server.get(path, example)


def test_the_limit_on_inputs_counts_choices(served):
    server = served("choice", most_inputs=3)
    assert server.ask("/", {"inputs": {"text": TEXT, "choices": list("abc")}})[0] == 200
    status, error = server.ask("/", {"inputs": {"text": TEXT, "choices": list("abcd")}})
    assert status == 413 and "4 choices, and a request takes 3" in error["error"]


def test_the_routes_that_the_docs_call_not_served_name_those_that_are(served):
    page = (Path(__file__).parents[2] / "docs/predicting.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(/[^`]+)`", page.partition("**Not served**")[2].partition("\n\n")[0])
    answers = [served("base").ask(path, {"inputs": TEXT}) for path in paths]
    assert "/embed_all" in paths and all(status == 404 and "/embed," in str(error) for status, error in answers)
