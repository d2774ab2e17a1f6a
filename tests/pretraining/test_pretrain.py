import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.text import QUICK
from transformers import AutoModelForMaskedLM, AutoTokenizer

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM
from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.masking import Masker
from trainer_scripts.cli.quickstart import python_documents
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining.data import HeldOut, MaskedBlocks
from trainer_scripts.pretraining.head_start import ACTIVE_LAYERS, OFFSETS, start_with_neighbours
from trainer_scripts.pretraining.new_rows import change_vocabulary
from trainer_scripts.pretraining.recipes import FROM_SCRATCH
from trainer_scripts.pretraining.report import has_stalled
from trainer_scripts.runs.batches import shuffled, split_batch
from trainer_scripts.runs.processes import Processes


def test_raw_text_becomes_a_model_that_uses_context(pretrained):
    out, outcome = pretrained
    result = outcome.json
    assert result["masked_loss"] < result["unigram_loss"] - 1
    assert result["steps"] == 150 and result["tokens_per_second"] > 0
    assert (out / "loss_curve.png").read_bytes().startswith(b"\x89PNG")
    config = AutoModelForMaskedLM.from_pretrained(out).config
    assert (config.model_type, config.hidden_dropout_prob, config.attention_probs_dropout_prob) == (
        "roberta-repro",
        0.1,
        0.1,
    )
    assert AutoTokenizer.from_pretrained(out).model_max_length == 32


def test_reported_losses_are_those_of_the_saved_model_at_mask_positions(pretrained):
    out, outcome = pretrained
    data, model = load_prepared(out / "_work/data"), AutoModelForMaskedLM.from_pretrained(out)
    held_out = HeldOut(data)
    batch = held_out.pad(held_out.rows)
    hidden = batch["input_ids"] == data.tokenizer.mask_token_id
    truth = batch.pop("labels")[hidden]
    loss = torch.nn.functional.cross_entropy(model(**batch).logits[hidden], truth)
    assert outcome.json["masked_loss"] == pytest.approx(loss.item(), abs=0.02)  # The run may have used bf16.
    assert held_out.masked_loss(model, 3, Processes()) == pytest.approx(loss.item(), abs=1e-5)
    ids = torch.tensor([i for block in data.blocks["train"]["input_ids"] for i in block if i > 3])
    counts = ids.bincount(minlength=360) + 1
    assert outcome.json["unigram_loss"] == pytest.approx(-(counts / counts.sum()).log()[truth].mean().item(), abs=1e-3)


@pytest.mark.parametrize(("size", "rate", "warmup"), [("base", 6e-4, 24_000), ("large", 4e-4, 30_000)])
def test_the_paper_recipe_is_the_papers_table(size, rate, warmup):
    recipe = FROM_SCRATCH["paper"][size]
    assert (recipe.learning_rate, round(recipe.warmup_share * recipe.steps)) == (rate, warmup)
    assert (recipe.steps, recipe.batch_size, recipe.max_length, recipe.dropout) == (500_000, 8192, 512, 0.1)
    assert not recipe.neighbour_initialisation


def test_a_dry_run_prints_the_plan_and_trains_nothing(cli, prepared, tmp_path):
    plan = cli(
        "pretrain", prepared, "--out", tmp_path, "--size", "tiny", "--recipe", "paper", "--dry-run", "--json"
    ).json
    expected = {"steps": 500_000, "batch_size": 8192, "warmup_steps": 24_000, "learning_rate": 6e-4, "dropout": 0.1}
    expected |= {"mask_share": 0.15}
    expected |= {"adam_beta1": 0.9, "adam_beta2": 0.98, "adam_epsilon": 1e-6, "weight_decay": 0.01, "max_grad_norm": 0}
    assert expected.items() <= plan.items()
    assert plan["micro_batch"] * plan["accumulation"] == 8192
    assert all(plan[name] > 0 for name in ("parameters", "tokens", "passes", "memory_gb", "expected_seconds"))
    assert not (tmp_path / "config.json").exists() and not list(tmp_path.glob("checkpoint-*"))


def test_bf16_training_keeps_fp32_weights_and_follows_fp32(cli, prepared, tmp_path):
    flags = ["--size", "tiny", "--steps", 10, "--json", "--precision"]
    exact, rough = (cli("pretrain", prepared, "--out", tmp_path / p, *flags, p).json for p in ("fp32", "bf16"))
    assert rough["masked_loss"] == pytest.approx(exact["masked_loss"], abs=0.02)
    models = [AutoModelForMaskedLM.from_pretrained(tmp_path / p) for p in ("fp32", "bf16")]
    assert models[1].dtype == torch.float32 and not torch.equal(*(model.lm_head.bias for model in models))


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ([], [1, 1, 1, 1, 2 / 3, 1 / 3]),
        (["--warmup_steps", 4], [0, 1 / 4, 2 / 4, 3 / 4, 1, 1 / 2]),
        (["--lr_scheduler_type", "linear"], [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
    ],
)
def test_the_fast_recipe_holds_its_rate_for_half_the_run(cli, prepared, tmp_path, flags, shares):
    command = ["pretrain", prepared, "--out", tmp_path, "--size", "tiny", "--steps", 6, "--logging_steps", 1]
    assert cli(*command, *flags).code == 0
    history = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert [entry["learning_rate"] / 2e-3 for entry in history if "loss" in entry] == pytest.approx(shares)


def test_trainer_fields_pass_through_and_logs_reach_tensorboard(cli, prepared, tmp_path):
    flags = ["--report_to", "tensorboard", "--learning-rate=0.002", "--lr_scheduler_type", "constant", "--max_steps", 3]
    assert cli("pretrain", prepared, "--out", tmp_path, "--size", "tiny", "--masking", "span", *flags).code == 0
    history = json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["log_history"]
    assert {entry["learning_rate"] for entry in history if "loss" in entry} == {0.002}
    assert b"eval/masked_loss" in b"".join(file.read_bytes() for file in tmp_path.glob("runs/**/events*"))


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--learnin_rate", "1"], "Did you mean --learning_rate?"),
        (["--step", "1"], "Did you mean --steps?"),
        (["--learning_rate", "fast"], "invalid float"),
        (["--learning_rate", "-1"], "--learning_rate"),
        (["--save_only_model"], "break resuming"),
        (["--steps", "0"], "a whole number from 1"),
        (["--max-length", "64"], "already prepared with --max-length 32"),
        (["--device", "abacus"], "not available"),
        (["--from", "/no/such/model"], "no such folder"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(cli, prepared, tmp_path, flags, phrase):
    cli("pretrain", prepared, "--out", tmp_path / "out", *flags).refused(phrase)
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_left_alone(cli, corpus, tmp_path):
    (tmp_path / "README.md").write_text("Mine.")
    cli("pretrain", corpus, "--out", tmp_path, *QUICK).refused("already holds files")
    assert [file.name for file in tmp_path.iterdir()] == ["README.md"]


def test_continuing_with_an_extended_tokenizer(cli, pretrained, tmp_path):
    source = pretrained[0]
    (tmp_path / "pt.txt").write_text("Não quero dizer nada sobre aquela manhã.\n" * 300, encoding="utf-8")
    assert (
        cli("tokenizer", tmp_path / "pt.txt", "--extend", source, "--vocab-size", 370, "--out", tmp_path / "t").code
        == 0
    )
    old, new = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained(tmp_path / "t")
    model = AutoModelForMaskedLM.from_pretrained(source)
    before = model.get_input_embeddings().weight.clone()
    change_vocabulary(model, old, new)
    after = model.get_input_embeddings().weight
    assert torch.equal(after[:360], before)
    token = next(i for i in range(369, 359, -1) if new.decode([i]).isascii())
    torch.testing.assert_close(after[token], before[old.encode(new.decode([token]))[1:-1]].mean(0))

    flags = ["--from", source, "--tokenizer", tmp_path / "t", "--steps", 30, "--json"]
    result = cli("pretrain", tmp_path / "pt.txt", "--out", tmp_path / "out", *flags).json
    assert result["bits_per_character"] < result["bits_per_character_before"] - 1
    assert AutoModelForMaskedLM.from_pretrained(tmp_path / "out").config.vocab_size == 370


def test_continuing_starts_from_the_weights_as_they_are(cli, pretrained, corpus, tmp_path):
    source, outcome = pretrained
    result = cli("pretrain", corpus, "--from", source, "--out", tmp_path, "--steps", 1, "--json").json
    assert result["masked_loss_before"] == pytest.approx(outcome.json["masked_loss"], abs=0.01)


def test_continuing_with_an_unrelated_tokenizer_is_refused(cli, pretrained, corpus, tmp_path):
    assert cli("tokenizer", corpus, "--vocab-size", 300, "--out", tmp_path / "t").code == 0
    flags = ["--from", pretrained[0], "--tokenizer", tmp_path / "t"]
    cli("pretrain", corpus, "--out", tmp_path / "out", *flags).refused("does not keep the ids", "--extend")


def test_a_newer_format_is_refused(cli, prepared, tmp_path):
    shutil.copytree(prepared, tmp_path / "data")
    (tmp_path / "data/prepared.json").write_text('{"format_version": 2}')
    cli("pretrain", tmp_path / "data", "--out", tmp_path / "out").refused("format version 2", "Upgrade")


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_four_heads_of_every_layer_start_on_their_neighbours(prepared, size):
    model = RobertaReproForMaskedLM(RobertaReproConfig(**SIZES[size], vocab_size=360)).eval()
    start_with_neighbours(model, load_prepared(prepared))
    for maps in model(torch.randint(4, 360, (4, 100)), output_attentions=True).attentions:
        for head, offset in enumerate(OFFSETS):
            assert max(range(-9, 10), key=lambda o: maps[:, head].diagonal(o, 1, 2).mean()) == offset


def test_a_deep_model_starts_as_a_shallow_one_and_all_its_layers_learn(prepared):
    torch.manual_seed(0)
    shape = SIZES["tiny"] | {"num_hidden_layers": 12}
    model = RobertaReproForMaskedLM(RobertaReproConfig(**shape, vocab_size=360)).eval()
    start_with_neighbours(model, load_prepared(prepared))
    ids = torch.randint(4, 360, (2, 20))
    states = model(ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(states[-1], states[ACTIVE_LAYERS], atol=1e-4, rtol=0)
    assert not torch.allclose(states[ACTIVE_LAYERS], states[ACTIVE_LAYERS - 1], atol=0.1)

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert all(weight.grad.any() for weight in model.roberta.encoder.parameters() if weight.ndim == 2)


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(place, count, ascii(key)) for place in range(count)) == list(range(count))


def test_each_epoch_has_every_block_in_a_new_order_under_new_masks(prepared):
    data = load_prepared(prepared)
    blocks = data.blocks["train"]
    items = MaskedBlocks(blocks, Masker(data.tokenizer), seed=0)
    epochs = [[items[epoch * len(blocks) + i] for i in range(len(blocks))] for epoch in range(2)]
    restored = [[np.where(r["labels"] < 0, r["input_ids"], r["labels"]).tolist() for r in rows] for rows in epochs]
    assert restored[0] != restored[1] and sorted(restored[0]) == sorted(restored[1]) == sorted(blocks["input_ids"])
    masked = [{row["input_ids"].tobytes() for row in rows} for rows in epochs]
    assert len(masked[0] & masked[1]) < 0.02 * len(blocks)


@given(st.integers(1, 9000), st.integers(1, 70), st.integers(1, 200))
def test_any_batch_divides_on_any_hardware(batch, processes, most_rows):
    division = split_batch(batch, processes, most_rows)
    assert division.slots >= batch and division.micro_batch <= most_rows
    assert (division.accumulation - 1) * most_rows * processes < batch  # One pass fewer would not do.


@pytest.mark.parametrize(
    ("losses", "stalled"),
    [([7.0, 6.62, 6.6, 6.6], True), ([9.0, 8.0, 7.0, 6.6], False), ([4.0, 4.0, 4.0, 4.0], False), ([6.6, 6.6], False)],
)
def test_a_stall_is_a_flat_loss_at_the_unigram_level(losses, stalled):
    history = [{"step": 100 * n, "eval_masked_loss": loss, "eval_unigram_loss": 6.67} for n, loss in enumerate(losses)]
    assert has_stalled(history) == stalled


def test_a_stalled_run_warns_once(cli, prepared, tmp_path):
    flags = ["--size", "tiny", "--steps", 240, "--batch-size", 1, "--eval_steps", 20, "--learning_rate", 1e-9]
    said = cli("pretrain", prepared, "--out", tmp_path, *flags).err
    assert said.count("has stalled") == 1 and "--recipe fast" not in said


def test_the_quickstart_text_repeats_no_paragraph():
    paragraphs = "\n".join(python_documents()).split("\n")
    assert len(set(paragraphs)) == len(paragraphs) and sum(map(len, paragraphs)) > 1_000_000
