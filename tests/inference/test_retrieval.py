"""Prompts, similarities, long texts and long lists of passages."""

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.kernel_sets import needs_kernels
from support.models import our_model
from support.processes import run_python
from support.task_files import write_rows
from support.text import prose

from trainer_scripts import Embedder, Predictor, export

TEXTS = prose(2, 4)
PROMPTS = {"query": "The question: ", "document": "A passage about "}


@pytest.fixture
def embedder(base, tmp_path):
    def save(pooling="mean", include_prompt=True, **settings):
        plain = modules.Transformer(export(base, to="roberta", out=tmp_path / "plain").out)
        steps = [plain, modules.Pooling(128, pooling, include_prompt=include_prompt)]
        SentenceTransformer(modules=steps, prompts=PROMPTS, **settings).save(str(tmp_path / "model"))
        return tmp_path / "model", SentenceTransformer(str(tmp_path / "model"))

    return save


@pytest.mark.parametrize(("pooling", "include_prompt"), [("mean", True), ("mean", False), ("cls", False)])
def test_a_named_prompt_gives_the_librarys_vectors(embedder, cli, served, tmp_path, pooling, include_prompt):
    folder, theirs = embedder(pooling, include_prompt, default_prompt_name="document")
    (lines := tmp_path / "lines.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    for name in ("query", None):
        flags = ["--out", tmp_path / f"{name}.npy", *(["--prompt", name] if name else [])]
        assert "none is used" not in cli("embed", folder, lines, *flags).err
        ways = [np.load(flags[1]), Embedder(folder).embed(TEXTS, prompt_name=name)]
        ways += [Embedder(folder, prompt_name=name).embed(TEXTS)]
        ways += [
            served(folder).get(x, {"inputs": TEXTS, "prompt_name": name, "normalize": False}) for x in ("/", "/embed")
        ]
        for found in ways:
            np.testing.assert_allclose(found, theirs.encode(TEXTS, prompt_name=name), atol=2e-5)


def test_prompts_without_a_default_are_named_and_an_unknown_one_is_refused(embedder, cli, served, base, tmp_path):
    folder, _ = embedder()
    (lines := tmp_path / "lines.txt").write_text("A text.")
    outcome = cli("embed", folder, lines, "--out", tmp_path / "a.npy")
    assert outcome.code == 0 and "'query'" in outcome.err and "Choose with --prompt" in outcome.err
    cli("embed", folder, lines, "--out", tmp_path / "b.npy", "--prompt", "passage").refused("'passage'", "'document'")
    cli("embed", base, lines, "--out", tmp_path / "b.npy", "--prompt", "title").refused("declares no prompt")
    assert served(folder).ask("/embed", {"inputs": "a", "prompt_name": "passage"})[0] == 422


@pytest.mark.parametrize("measure", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarity_is_the_models_own(embedder, served, measure):
    folder, theirs = embedder(similarity_fn_name=measure)
    for name in (None, "query"):
        vectors = theirs.encode(TEXTS, prompt_name=name)
        wanted = pytest.approx(theirs.similarity(vectors[:1], vectors[1:])[0].tolist(), rel=1e-3)
        body = {"inputs": {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}, "parameters": {"prompt_name": name}}
        assert served(folder).get("/similarity", body) == wanted
        assert name or InferenceClient(served(folder).url).sentence_similarity(TEXTS[0], TEXTS[1:]) == wanted


def test_a_reranker_takes_a_top_hundred(tuned, served, tmp_path):
    plain, passages = export(tuned("regress")[0], to="roberta", out=tmp_path / "plain").out, prose(5, 100)
    # In fp64, since scores in the thousands leave no room for the rounding of both sides.
    wanted = CrossEncoder(plain, activation_fn=lambda x: x).double().predict([(TEXTS[0], x) for x in passages])
    config = tmp_path / "plain/config.json"
    config.write_text(config.read_text().replace('"finetuning"', '"made_elsewhere"'))
    ranks = served(tmp_path / "plain").get("/rerank", {"query": TEXTS[0], "texts": passages, "raw_scores": True})
    assert [x["score"] for x in ranks] == pytest.approx(sorted(wanted, reverse=True), abs=1e-3)


def test_a_reranker_reads_a_query_beside_its_text_and_refuses_a_text_alone(base, cli, tmp_path):
    plain = export(base, to="roberta", out=tmp_path / "plain").out
    CrossEncoder(plain, num_labels=1).save(folder := str(tmp_path / "reranker"))
    [wanted] = CrossEncoder(folder).predict([TEXTS[:2]])
    for names in [("query", "text"), ("question", "text"), ("query", "document")]:
        [found] = Predictor(folder).predict([dict(zip(names, TEXTS, strict=False))])
        assert found.score == pytest.approx(wanted, abs=1e-5)
    rows = write_rows(tmp_path / "rows.jsonl", [{"asked": TEXTS[0], "text": TEXTS[1]}])
    cli("predict", folder, rows).refused("takes pairs", "--text-pair")


@needs_kernels
@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_eight_thousand_tokens_take_memory_linear_in_their_number(tokenizer, tmp_path, kernels):
    our_model("Model", max_position_embeddings=8194, num_hidden_layers=1).save_pretrained(tmp_path / "long")
    tokenizer.save_pretrained(tmp_path / "long")
    code = """
import re
from trainer_scripts import Embedder
engine = Embedder.from_pretrained("long", device="cpu").engine
for length in (512, 8192):
    assert engine.run([[5] * length], None, None, "states").shape == (length, 32)
    print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
"""
    before, after = map(int, run_python(code, cwd=tmp_path, env={"ROBERTA_REPRO_KERNELS": kernels}).stdout.split())
    assert after - before < 100_000  # In KB. One head's scores would take 262,000.
