"""`embed`, `score` and `fill-mask --targets`, against plain loops over stock RoBERTa."""

import math

import numpy as np
import pytest
import torch
from support.task_files import json_lines, write_rows
from transformers import AutoTokenizer, RobertaForMaskedLM

TEXTS = ["The old miller wrote about a ruined chapel.", "", "NA", "A young sailor sang."]


@pytest.fixture(scope="module")
def stock(base):
    return RobertaForMaskedLM.from_pretrained(base).requires_grad_(False), AutoTokenizer.from_pretrained(base)


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    return tmp_path / "in.txt"


def log_probability(model, ids, place, token):
    return model(torch.tensor([ids])).logits[0, place].log_softmax(0)[token].item()


@pytest.mark.parametrize("flags", [[], ["--pooling", "first"], ["--normalize"]])
def test_row_i_is_the_vector_of_line_i(cli, base, stock, lines, tmp_path, flags):
    model, tokenizer = stock
    assert cli("embed", base, lines, "--out", tmp_path / "a.npy", "--json", *flags).json["examples"] == 4
    states = [model.roberta(torch.tensor([tokenizer.encode(text)]))[0][0] for text in TEXTS]
    expected = torch.stack([state[0] if "first" in flags else state.mean(0) for state in states])
    expected = expected / expected.norm(dim=1, keepdim=True) if "--normalize" in flags else expected
    expected[1] = 0  # It is blank.
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "a.npy")), expected)
    cli("embed", base, lines, "--out", tmp_path / "a.npy").refused("already exists")


def test_the_score_is_the_sum_over_each_token_masked(cli, base, stock, lines):
    model, tokenizer = stock
    rows = json_lines(cli("score", base, lines, "--json"))
    assert rows[1]["pseudo_log_likelihood"] is None and [row["text"] for row in rows] == TEXTS
    for row in (rows[0], rows[2], rows[3]):
        ids = tokenizer.encode(row["text"])
        masked = {n: [*ids[:n], tokenizer.mask_token_id, *ids[n + 1 :]] for n in range(1, len(ids) - 1)}
        expected = sum(log_probability(model, copy, n, ids[n]) for n, copy in masked.items())
        assert (row["pseudo_log_likelihood"], row["tokens"]) == (pytest.approx(expected, abs=1e-3), len(masked))
    assert cli("score", base, lines).out.splitlines()[1:3] == ["", f"{rows[2]['pseudo_log_likelihood']:.4f}\tNA"]


def test_a_long_text_is_scored_whole(cli, base, stock, tmp_path):
    text = " ".join(TEXTS[:1] * 9)
    (row,) = json_lines(cli("score", base, write_rows(tmp_path / "in.csv", [{"id": 7, "review": text}]), "--json"))
    assert row["tokens"] == len(stock[1].tokenize(text)) > 64 and row["id"] == "7"


def test_targets_get_their_leading_space_and_may_have_several_pieces(cli, base, stock):
    model, tokenizer = stock
    (ranked,) = cli("fill-mask", base, "The old <mask> sang", "--targets", "zebra", " miller", "--json").json["masks"]
    assert [candidate["token"] for candidate in ranked] == [" miller", " zebra"] and len(ranked[1]["ids"]) > 1
    start = len(tokenizer.encode("The old")) - 1
    for candidate in ranked:
        ids, end = tokenizer.encode(f"The old{candidate['token']} sang"), start + len(candidate["ids"])
        masked = {n: [*ids[:n], *[tokenizer.mask_token_id] * (end - n), *ids[end:]] for n in range(start, end)}
        expected = sum(log_probability(model, copy, n, ids[n]) for n, copy in masked.items())
        assert math.log(candidate["probability"]) == pytest.approx(expected, abs=1e-3)


def test_a_classifier_embeds_but_does_not_score(cli, tuned, lines, tmp_path):
    model = tuned("classify")[0]
    assert cli("embed", model, lines, "--out", tmp_path / "a.npy", "--json").json["dimensions"] == 128
    cli("score", model, lines).refused("no language-model head")
