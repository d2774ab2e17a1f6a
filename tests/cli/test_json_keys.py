"""The keys that `--json` prints are public, in this order."""

import json

import pytest
from support import task_files

CORPUS = "corpus hub_datasets assumed skipped documents"
FIT = f"{CORPUS} vocab_size tokens_per_word characters_per_token warnings"
LOSSES = "masked_loss unigram_loss bits_per_character steps tokens_per_second loss_curve out"
CLASSES = "accuracy f1 matthews majority_baseline calibration_error accuracy_interval classes confusion automation"
PLAN = "recipe size from parameters vocab_size max_length steps batch_size processes micro_batch accumulation tokens"
COMMANDS = {
    "tokenizer CORPUS --vocab-size 300 --out out": f"{FIT} out",
    "tokenizer CORPUS --vocab-size 370 --extend MODEL --out out": f"{FIT} tokens_per_word_before out",
    "prepare CORPUS --tokenizer MODEL --out out": (
        f"{CORPUS} packing max_length tokens blocks train_blocks validation_blocks fill digest out"
    ),
    "pretrain BLOCKS --size tiny --steps 1 --out out": LOSSES,
    "pretrain BLOCKS --from MODEL --steps 1 --out out": f"masked_loss_before {LOSSES}",
    "pretrain BLOCKS --size tiny --dry-run --out out": (
        f"{PLAN} passes device precision learning_rate max_grad_norm adam_beta1 adam_beta2 adam_epsilon weight_decay "
        "warmup_steps lr_scheduler_type dropout bpe_dropout mask_share memory_gb seconds_per_step expected_seconds "
        "expected_duration"
    ),
    "embed MODEL LINES --out out.npy": "examples dimensions truncated out",
    "score MODEL LINES": "text pseudo_log_likelihood pseudo_perplexity tokens",
    "fill-mask MODEL <mask>": "text masks",
    "verify MODEL": "model passed kernels instruction_set comparisons",
    "export MODEL --to roberta --out out": "format out",
}
TASKS = {
    "classify": (CLASSES, "predicted_label probability"),
    "multi_label": ("accuracy f1 majority_baseline calibration_error classes", "label probability"),
    "regress": ("pearson spearman rmse baseline_rmse", "label"),
    "tag": ("words precision recall f1 accuracy majority_baseline lookup_baseline classes", "entities"),
    "qa": ("exact_match f1 majority_baseline", "predicted_answer start end probability"),
    "choice": (
        "accuracy majority_baseline calibration_error accuracy_interval automation",
        "predicted_label choice probability",
    ),
}


def first_object(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out.splitlines()[0])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_keys(cli, corpus, prepared, base, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("The old miller")
    places = {"CORPUS": corpus, "BLOCKS": prepared, "MODEL": base, "LINES": "lines.txt"}
    printed = first_object(cli(*(places.get(word, word) for word in command.split()), "--json"))
    assert list(printed) == COMMANDS[command].split()


@pytest.mark.parametrize("kind", TASKS)
def test_a_tasks_keys(cli, tuned, tmp_path, kind):
    (model, file, result), (scores, added) = tuned(kind), TASKS[kind]
    evaluation = f"task examples truncated {scores}".split()
    own = [
        *["temperature"] * (kind != "regress"),
        "train_examples",
        "train_truncated",
        "best_epoch",
        "epochs",
        "seed",
        "out",
    ]
    assert [key for key in result if key != "mistakes"] == [*evaluation, *own]  # A model may make none.
    new = task_files.write_rows(tmp_path / "new.jsonl", getattr(task_files, f"{kind}_rows")(20, new=True))
    assert list(cli("evaluate", model, new, "--json").json) == evaluation
    columns = list(json.loads(file.read_text().splitlines()[0]))
    assert list(first_object(cli("predict", model, file))) == [*columns, *added.split(), "truncated"]
    summary = cli("predict", model, file, "--out", tmp_path / "out.csv", "--json").json
    assert list(summary) == ["task", "examples", "truncated", "out"]


def test_the_keys_inside_lists(cli, base, tuned):
    def candidate(*flags):
        return list(cli("fill-mask", base, "<mask>", *flags, "--json").json["masks"][0][0])

    assert candidate() == ["token", "id", "probability"]
    assert candidate("--targets", "river") == ["token", "ids", "probability"]
    assert list(cli("verify", base, "--json").json["comparisons"][0]) == ["input", "quantity", "difference", "limit"]
    entity = first_object(cli("predict", *tuned("tag")[:2]))["entities"][0]
    assert list(entity) == ["label", "text", "start", "end", "probability"]
