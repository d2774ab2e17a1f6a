import pytest
import torch
import transformers
from support.models import HEADS, SMALL, our_model
from support.processes import run_python
from transformers import pipeline

from modeling_roberta_repro import RobertaReproModel, layers
from trainer_scripts.checkpoints.verify_texts import PASSAGE, SENTENCES


def test_help_answers_without_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None\nfrom trainer_scripts.cli import main; main(['pretrain', '--help'])"
    assert "--batch-size" in run_python(code, cwd=tmp_path).stdout


def test_fill_mask_gives_roberta_bases_known_answers(cli, download):
    name = download("FacebookAI/roberta-base")
    [candidates] = cli("fill-mask", name, "Hello I'm a <mask> model.", "--top", 2, "--json").json["masks"]
    assert [c["token"] for c in candidates] == [" male", " female"]
    # Stock's, in fp64.
    assert [c["probability"] for c in candidates] == pytest.approx([0.330648, 0.046553], abs=1e-5)


def test_fill_mask_answers_each_mask(cli, pretrained):
    outcome = cli("fill-mask", pretrained[0], "The old <mask> wrote about the <mask> river.", "--precision", "bf16")
    text, *shown = outcome.out.splitlines()
    expected = pipeline("fill-mask", str(pretrained[0]))(text)
    assert shown[::6] == ["mask 1", "mask 2"] and len(shown) == 12
    for line, candidates in zip(shown[1::6], expected, strict=True):
        assert float(line.split()[0]) == pytest.approx(candidates[0]["score"], abs=0.02)


def test_fill_mask_refuses_what_it_cannot_do(cli, pretrained, tokenizer, tmp_path):
    cli("fill-mask", pretrained[0], "No gap.").refused("has no <mask>")
    cli("fill-mask", pretrained[0], "<mask>" * 600).refused("602 tokens", "512")
    cli("fill-mask", tmp_path, "<mask>").refused("Cannot load", "config.json")
    transformers.MPNetConfig().save_pretrained(tmp_path)
    assert "Hub name" not in (outcome := cli("fill-mask", tmp_path, "<mask>")).err and "'mpnet' model" in outcome.err
    our_model("ForMaskedLM").save_pretrained(tmp_path)
    cli("fill-mask", tmp_path, "<mask>").refused("tokenizer")
    tokenizer.save_pretrained(tmp_path)
    our_model("ForSequenceClassification").save_pretrained(tmp_path)
    cli("fill-mask", tmp_path, "<mask>").refused("no language-model head")
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    cli("fill-mask", tmp_path, "<mask>").refused("Cannot load the weights")


@pytest.mark.parametrize("head", HEADS)
def test_verify_passes_for_every_head(cli, tokenizer, tmp_path, head):
    our_model(head).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    report = cli("verify", tmp_path, "--json").json
    quantities = {c["quantity"] for c in report["comparisons"]}
    assert report["passed"] and {"layer 2", "frozen, last layer", "loss", "gradients"} <= quantities


def test_verify_fails_on_a_slightly_wrong_model(cli, pretrained, monkeypatch):
    def tanh_gelu(self, hidden):
        return torch.nn.functional.gelu(self.dense(hidden), approximate="tanh")

    monkeypatch.setattr(layers.Intermediate, "forward", tanh_gelu)
    outcome = cli("verify", pretrained[0])
    assert outcome.code == 1 and "FAIL" in outcome.out and "differs from stock" in outcome.err
    assert "Use stock" in outcome.err


def test_verify_passes_where_it_is_stock_that_rounds(cli, pretrained, monkeypatch):
    def rough(self, hidden):
        exact = torch.nn.functional.gelu(self.dense(hidden))
        return exact if exact.dtype == torch.float64 else 1.01 * exact

    monkeypatch.setattr(transformers.models.roberta.modeling_roberta.RobertaIntermediate, "forward", rough)
    outcome = cli("verify", pretrained[0])
    assert outcome.code == 0 and "from fp64" in outcome.out


def test_verify_passes_for_roberta_base(cli, download):
    download("FacebookAI/roberta-base")
    comparisons = cli("verify", "--json").json["comparisons"]
    assert {c["input"] for c in comparisons} == {"padded", "unpadded", "512 tokens"}
    assert max(c["difference"] for c in comparisons if c["quantity"].startswith("layer")) <= 1e-4
    assert max(c["difference"] for c in comparisons if c["quantity"] == "logits") <= 1e-3


@torch.no_grad()
def test_on_repeated_text_we_are_about_as_near_to_fp64_as_stock_is(download):
    name = download("FacebookAI/roberta-base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert len(tokenizer.tokenize(PASSAGE)) >= 510  # So `verify` itself reads no repeats.
    ids = tokenizer(" ".join(SENTENCES * 20), truncation=True, return_tensors="pt")["input_ids"]
    ids[:, 2::6] = tokenizer.mask_token_id

    def states(model):
        return torch.stack(model(ids, output_hidden_states=True).hidden_states)

    stock = transformers.RobertaModel.from_pretrained(name)
    theirs, ours, exact = states(stock), states(RobertaReproModel.from_pretrained(name)), states(stock.double())
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("family", ["XLMRoberta", "Camembert"])
def test_relatives_keep_their_tokenizers_through_every_command(cli, corpus, tmp_path, family):
    pieces = [
        (piece, -3.0) for piece in ["▁", "▁the", *sorted(set((corpus / "00.txt").read_text("utf-8")) - set(" \n"))]
    ]
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    if family == "Camembert":
        specials = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED", "<s>", "</s>"]
    tokenizer = getattr(transformers, f"{family}Tokenizer")(
        vocab=[*((s, 0.0) for s in specials), *pieces, ("<mask>", 0.0)]
    )
    config = getattr(transformers, f"{family}Config")(**{**SMALL, "vocab_size": len(tokenizer)})
    getattr(transformers, f"{family}ForMaskedLM")(config).save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")

    assert cli("verify", tmp_path / "source").code == 0
    assert cli("pretrain", corpus, "--from", tmp_path / "source", "--out", tmp_path / "adapted", "--steps", 2).code == 0
    assert cli("export", tmp_path / "adapted", "--to", "roberta", "--out", tmp_path / "plain").code == 0
    for folder in ("adapted", "plain"):
        loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / folder)
        assert loaded("the <mask> river", "a") == tokenizer("the <mask> river", "a")
        assert loaded.special_tokens_map == tokenizer.special_tokens_map
        assert cli("fill-mask", tmp_path / folder, "the <mask> river").code == 0
