"""Each route gives the API's answers, in the shape that its real client expects."""

import json
from pathlib import Path

import llama_index.core
import numpy as np
import openai
import pytest
import torch
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.openai import OpenAIEmbedding
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference
from prometheus_client.parser import text_string_to_metric_families
from support.task_files import classify_rows, qa_rows
from transformers import AutoModel, pipeline

from trainer_scripts import Embedder, MaskedLM, Predictor, finetune

TEXTS = [row["text"] for row in classify_rows(5)]


def hub_client(server):
    return InferenceClient(server.url, token="unused")


@pytest.fixture(scope="module")
def reranker(base, tmp_path_factory):
    rows = [{"text": row["question"], "text_pair": row["context"], "score": n % 2} for n, row in enumerate(qa_rows(20))]
    finetune(base, task="regress", train=rows, out=(out := tmp_path_factory.mktemp("reranker")), epochs=1)
    return out


@pytest.mark.parametrize("kind", ["classify", "multi_label"])
def test_predict_gives_every_label_best_first(served, tuned, kind):
    server, expected = served(kind), pipeline("text-classification", str(tuned(kind)[0]), top_k=None)
    batch = server.get("/predict", {"inputs": [[text] for text in TEXTS]})
    for found, wanted in zip(batch, expected(TEXTS), strict=True):
        assert found == [{"label": x["label"], "score": pytest.approx(x["score"], abs=1e-5)} for x in wanted]
    [alone] = server.get("/predict", {"inputs": [TEXTS[:1]]})
    assert server.get("/predict", {"inputs": TEXTS[0]}) == server.get("/predict", {"inputs": TEXTS[:1]}) == alone
    assert server.ask("/predict", {"inputs": ["The old miller", "wrote"]})[0] == 422  # It is a pair.
    raw = server.get("/predict", {"inputs": TEXTS[0], "raw_scores": True})
    assert raw[0]["score"] == pytest.approx(expected(TEXTS[0], function_to_apply="none")[0][0]["score"], abs=1e-4)


def test_a_model_with_a_template_and_windows_gives_its_predictions(served, base, tmp_path):
    finetune(base, task="classify", train=classify_rows(12), out=tmp_path, few_shot=True, windows=True, epochs=1)
    [wanted] = Predictor.from_pretrained(tmp_path).predict([text := " ".join(TEXTS)])
    best = served(tmp_path).get("/predict", {"inputs": text})[0]
    assert best == {"label": wanted.label, "score": pytest.approx(wanted.probability, abs=1e-5)}
    assert served(tmp_path).get("/tokenize", {"inputs": "The"})[0][0]["text"] == "<mask>"


def test_rerank_orders_the_predicted_numbers(served, reranker):
    wanted = Predictor.from_pretrained(reranker).predict([("Who?", text) for text in TEXTS])
    body = {"query": "Who?", "texts": TEXTS, "truncate": True}
    ranks = served(reranker).get("/rerank", body | {"return_text": True})
    order = sorted(range(5), key=lambda number: -wanted[number].label)
    assert [rank.pop("truncated", False) for rank in ranks] == [wanted[n].truncated for n in order]
    assert ranks == [{"index": n, "text": TEXTS[n], "score": pytest.approx(wanted[n].label)} for n in order]
    assert "text" not in served(reranker).get("/rerank", body)[0]


def test_the_hubs_client_classifies_tags_and_answers(served, tuned):
    text = f"{TEXTS[0]}."
    label, entities, answer = (
        Predictor.from_pretrained(tuned(kind)[0]).predict([("Who?", text) if kind == "qa" else text])[0]
        for kind in ("classify", "tag", "qa")
    )
    [best] = hub_client(served("classify")).text_classification(text, top_k=1)
    assert (best.label, best.score) == (label.label, pytest.approx(label.probability))
    tagged = hub_client(served("tag")).token_classification(text, aggregation_strategy="first")
    assert tagged and [(x.entity_group, x.word, x.start, x.end) for x in tagged] == [
        (x.label, x.text, x.start, x.end) for x in entities.entities
    ]
    found = hub_client(served("qa")).question_answering("Who?", text)
    assert (found.answer, found.start, found.score) == (answer.answer, answer.start, pytest.approx(answer.probability))


@pytest.mark.parametrize("targets", [None, ["miller", "harbour"]])
def test_the_hubs_client_fills_masks(served, base, targets):
    [wanted] = MaskedLM.from_pretrained(base).fill("The old <mask> wrote.", top=2, targets=targets).masks
    found = hub_client(served("base")).fill_mask("The old <mask> wrote.", top_k=2, targets=targets)
    assert [(x.token_str, x.score) for x in found] == [(x.token, pytest.approx(x.probability)) for x in wanted]
    assert found[0].sequence == f"The old{wanted[0].token} wrote."


def test_all_three_clients_get_the_embedders_vectors(served, base):
    server, embedder = served("base"), Embedder.from_pretrained(base)
    wanted, client = embedder.embed(TEXTS, normalize=True), openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    ids = [[token["id"] for token in tokens] for tokens in server.get("/tokenize", {"inputs": TEXTS})]
    answers = [client.embeddings.create(input=TEXTS, model="any", **x) for x in ({}, {"encoding_format": "float"})]
    for found in [
        *(server.get("/embed", {"inputs": inputs}) for inputs in (TEXTS, ids)),
        *([item.embedding for item in answer.data] for answer in answers),  # It asks for base64 by default.
        hub_client(server).feature_extraction(TEXTS),
    ]:
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert answers[0].usage.total_tokens == sum(map(len, ids))
    np.testing.assert_allclose(
        server.get("/embed", {"inputs": TEXTS, "normalize": False}), embedder.embed(TEXTS), atol=1e-5
    )
    [short] = server.get("/embed", {"inputs": TEXTS[0], "dimensions": 8})
    np.testing.assert_allclose(short, wanted[0, :8] / np.linalg.norm(wanted[0, :8]), atol=1e-6)
    with pytest.raises(openai.APIStatusError, match="over 32 tokens"):
        client.embeddings.create(input=" ".join(TEXTS), model="any", extra_body={"truncate": False})


def test_a_long_text_is_cut_marked_and_counted(served, base):
    server, long = served("base"), " ".join(TEXTS)
    connection = server.send("/v1/embeddings", {"input": ["a", long, long, "b", long]})
    response = connection.getresponse()
    assert (response.headers["x-truncated"], response.headers["x-truncated-inputs"]) == ("3", "1-2,4")
    data = json.load(response)["data"]
    assert [item.get("truncated", False) for item in data] == [False, True, True, False, True]
    np.testing.assert_allclose(data[1]["embedding"], Embedder(base).embed([long], normalize=True)[0], atol=1e-6)
    ends = server.get("/embed", {"inputs": [f"{start} {long}" for start in "ab"], "truncation_direction": "Left"})
    assert ends[0] == ends[1] != data[1]["embedding"]
    assert served("classify").get("/predict", {"inputs": long})[0]["truncated"]


def test_ids_are_run_as_they_are(served, base, tokenizer):
    ids = tokenizer("The old miller", "a chapel")["input_ids"]
    wanted = AutoModel.from_pretrained(base)(torch.tensor([ids])).last_hidden_state[0].mean(0).detach()
    np.testing.assert_allclose(served("base").get("/embed", {"inputs": [ids], "normalize": False}), [wanted], atol=1e-5)


def test_langchain_sends_its_thousand_passages_and_is_told_what_to_do_about_token_ids(served, base, monkeypatch):
    # LangChain's default encodes with OpenAI's tokenizer, whose file LlamaIndex ships.
    monkeypatch.setenv(
        "TIKTOKEN_CACHE_DIR", str(Path(llama_index.core.__file__).with_name("_static") / "tiktoken_cache")
    )
    place = {"base_url": f"{served('base').url}/v1", "api_key": "unused"}
    with pytest.raises(openai.APIStatusError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**place).embed_documents(TEXTS)
    passages = [" ".join([text] * 60) for text in TEXTS] * 210  # Over 2 MB, and each is too long.
    found = OpenAIEmbeddings(**place, check_embedding_ctx_length=False).embed_documents(passages)
    np.testing.assert_allclose(found, Embedder(base).embed(passages, normalize=True), atol=1e-6)


def test_llamaindex_embeds_and_reranks_long_and_blank_passages(served, base, reranker):
    passages, url = [" ".join(TEXTS), *TEXTS] * 20, served("base").url
    wanted = Embedder(base).embed(passages, normalize=True)
    for client in (
        TextEmbeddingsInference("any", base_url=url),
        OpenAIEmbedding(api_base=f"{url}/v1", api_key="unused"),
    ):
        np.testing.assert_allclose(client.get_text_embedding_batch(passages), wanted, atol=1e-6)
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in [*passages, " ", ""]]
    best = TextEmbeddingInference(base_url=served(reranker).url).postprocess_nodes(list(nodes), query_str="Who?")
    numbers = [x.label for x in Predictor(reranker).predict([("Who?", text) for text in passages])]
    assert [node.score for node in nodes[:-2]] == pytest.approx(numbers) and best[0].score == max(
        x.score for x in nodes
    )


def test_tokens_have_their_places_in_bytes(served, tokenizer):
    text = "our café in Évora 😀 wrote"
    [[first, *tokens, last]] = served("base").get("/tokenize", {"inputs": text})
    assert [token["id"] for token in (first, *tokens, last)] == tokenizer(text)["input_ids"]
    assert first == {"id": 0, "text": "<s>", "special": True, "start": None, "stop": None}
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)


@pytest.mark.parametrize("kind", ["base", "classify", "regress", "tag", "qa", "choice", "reranker"])
def test_the_examples_in_the_docs_work_and_other_routes_name_them(served, reranker, kind):
    server = served(reranker if kind == "reranker" else kind)
    posts = {path: x["post"] for path, x in server.get("/openapi.json")["paths"].items() if "post" in x}
    assert "swagger" in server.get("/docs") and set(posts) == set(server.get("/info")["routes"])
    for path, post in posts.items():
        [example] = post["requestBody"]["content"]["application/json"]["schema"]["examples"]
        assert json.dumps(server.get(path, example))
    for path in {"/predict", "/rerank", "/embed", "/v1/embeddings"} - set(posts):
        status, error = server.ask(path, {"inputs": "Text."})
        assert (status, error["error_type"]) == (424, "Backend") and all(
            route in str(error["error"]) for route in posts
        )


def test_info_and_metrics_are_text_embeddings_inferences(served):
    server = served("classify")
    info = server.get("/info")
    assert info["model_type"]["classifier"]["id2label"] == {"0": "makes", "1": "moves", "2": "stays"}
    assert (info["max_input_length"], info["max_client_batch_size"], info["max_concurrent_requests"]) == (32, 2048, 512)

    def counts():
        samples = [x for family in text_string_to_metric_families(server.get("/metrics")) for x in family.samples]
        return np.array([sum(x.value for x in samples if x.name == f"te_request_{n}") for n in ("success", "failure")])

    before = counts()
    assert [server.ask("/predict", {"inputs": text})[0] for text in ("Text.", " ", 7)] == [200, 200, 422]
    assert (counts() - before).tolist() == [2, 1] and 'te_request_count{method="single"}' in server.get("/metrics")
