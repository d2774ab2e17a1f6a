"""A setting is applied or refused, and never ignored."""

import pytest

from trainer_scripts import finetune

pytestmark = pytest.mark.usefixtures("one_fold")


@pytest.mark.parametrize(
    ("command", "flags", "phrase"),
    [
        ("regress", "--label_smoothing_factor 0.1", "needs one class"),
        ("qa", "--label_smoothing_factor 0.1", "needs one class"),
        ("multi_label", "--label_smoothing_factor 0.1", "needs one class"),
        ("classify", "--label_smoothing_factor 0.1 --windows", "needs one class"),
        ("classify", "--lr_scheduler_type reduce_lr_on_plateau", "steer the run"),
        ("classify", "--precision fp32 --bf16", "different precisions"),
        ("classify", "--per_device_eval_batch_size 4", "no meaning"),
        ("classify", "--bf16_full_eval", "cannot be set"),
        ("classify", "--hub_private_repo true", "is for --push-to-hub"),
        ("classify", "--labels no yes", "names none of its labels"),
        ("regress", "--multi-label", "no meaning"),
        ("pretrain", "--metric_for_best_model loss", "last step is kept"),
        ("pretrain", "--save_strategy best", "last step is kept"),
        ("pretrain", "--text body", "is plain text"),
    ],
)
def test_a_setting_that_would_not_be_applied_is_refused(cli, base, corpus, tuned, tmp_path, command, flags, phrase):
    task = ["finetune", base, "--task", command.replace("multi_label", "classify"), "--train"]
    start = ["pretrain", corpus] if command == "pretrain" else [*task, tuned(command)[1]]
    cli(*start, "--out", tmp_path / "out", *flags.split()).refused(phrase)


@pytest.mark.parametrize("kind", ["classify", "tag", "choice"])
def test_label_smoothing_is_applied_where_it_is_taken(base, tuned, tmp_path, kind):
    for factor in (0.0, 0.3):
        finetune(
            base,
            task=kind,
            train=tuned(kind)[1],
            out=tmp_path / str(factor),
            max_steps=3,
            label_smoothing_factor=factor,
        )
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 2


def test_the_launchers_precision_is_followed_or_refused(cli, prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    command = ["pretrain", prepared, "--size", "tiny", "--steps", 1, "--device", "cpu", "--out", tmp_path]
    cli(*command, "--precision", "fp32").refused("ACCELERATE_MIXED_PRECISION=bf16")
    assert cli(*command).code == 0 and "| precision | bf16 |" in (tmp_path / "README.md").read_text()
