import pytest
import torch
from support.kernel_sets import calls_of
from support.task_files import classify_rows, write_rows
from support.text import QUICK

from modeling_roberta_repro import kernels

pytestmark = pytest.mark.skipif(
    "native" not in kernels.SETS or torch.accelerator.is_available(), reason="the compiled kernels do not run here"
)


@pytest.mark.parametrize("command", ["predict", "evaluate", "embed", "score", "fill-mask", "pretrain", "finetune"])
def test_each_command_runs_the_compiled_encoder(cli, base, tuned, corpus, tmp_path, command):
    classifier, file = tuned("classify")[0], write_rows(tmp_path / "rows.csv", classify_rows(40))
    arguments = {
        "predict": [classifier, file],
        "evaluate": [classifier, file],
        "embed": [base, file, "--out", tmp_path / "vectors.npy"],
        "score": [base, file],
        "fill-mask": [base, "The <mask> ran."],
        "pretrain": [corpus, "--out", tmp_path / "out", *QUICK, "--steps", 1],
        "finetune": [base, "--task", "classify", "--train", file, "--out", tmp_path / "out", "--epochs", 1],
    }
    with calls_of(kernels.SETS["native"].build, "encode") as encode:
        assert cli(command, *arguments[command]).code == 0
    assert encode.called


def test_verify_names_the_kernels(cli, base):
    report = cli("verify", base, "--json").json
    assert (report["kernels"], report["instruction_set"]) == ("native", kernels.SETS["native"].instruction_set)
