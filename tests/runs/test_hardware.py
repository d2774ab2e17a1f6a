import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.kernel_sets import on_torch
from support.models import our_model

from modeling_roberta_repro import RobertaReproConfig, RobertaReproForMaskedLM
from modeling_roberta_repro.configuration import SIZES
from tokenization.errors import InputError
from trainer_scripts import Embedder, machine
from trainer_scripts import hardware as container
from trainer_scripts.cli import process
from trainer_scripts.pretraining import trainer as training
from trainer_scripts.runs import batches as micro_batches
from trainer_scripts.runs.options import check_one_device


def test_int8_chooses_the_cpu_where_there_is_a_gpu(monkeypatch, tokenizer, tmp_path):
    our_model("Model", padding_free=False, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    assert Embedder(tmp_path, precision="int8").device == "cpu" and Embedder(tmp_path).device == "cuda"
    with on_torch():
        model = Embedder.from_pretrained(tmp_path, precision="int8").engine.model
    assert model.device.type == "cpu" and model.config.padding_free


def test_a_mac_predicts_on_the_kernels_unless_asked_and_trains_on_its_gpu(monkeypatch, base):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin", modules=sys.modules))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert (Embedder(base).device, Embedder(base, device="mps").device) == ("cpu", "mps")
    assert container.choose_device(None).type == "mps"


@pytest.mark.parametrize(("library", "expected"), [("torch_cpu.dll", False), ("torch_cuda.dll", True)])
def test_on_windows_torch_is_asked_only_if_it_was_built_for_a_gpu(monkeypatch, tmp_path, library, expected):
    (tmp_path / "lib").mkdir(), (tmp_path / "lib" / library).touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32", modules={}))
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda _: SimpleNamespace(origin=tmp_path / "__init__.py"))
    assert machine.may_predict_on_gpu() == expected


def test_one_of_two_visible_gpus_can_be_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    hardware = SimpleNamespace(device=torch.device("cuda:0"), world_size=1)
    check_one_device(hardware, "cuda:0")
    with pytest.raises(InputError, match="sees 2 GPUs.*torchrun.*`device` cuda:0"):
        check_one_device(hardware, None)


def test_a_step_is_timed_in_the_precision_that_it_trains_in(cli, prepared, tmp_path, monkeypatch):
    seen, time_step = [], training.time_step
    monkeypatch.setattr(training, "time_step", lambda *given: seen.append(given[4]) or time_step(*given))
    flags = ["--size", "tiny", "--batch-size", 2, "--steps", 2, "--device", "cpu", "--dry-run", "--fp16"]
    assert cli("pretrain", prepared, "--out", tmp_path, *flags).code == 0
    assert seen == [torch.float16]


@pytest.mark.parametrize(("device", "attention"), [("cpu", "sdpa"), ("mps", "eager")])
def test_the_rows_that_are_said_to_fit_keep_about_the_memory_allowed(monkeypatch, device, attention):
    """Eager attention stores its scores, as torch does on MPS."""
    monkeypatch.setattr(micro_batches, "total_memory", lambda _: 2e8)
    model, kept = (
        RobertaReproForMaskedLM(RobertaReproConfig(**SIZES["tiny"], vocab_size=4000, attn_implementation=attention)),
        {},
    )
    ids = torch.randint(4, 4000, (micro_batches.rows_that_fit(model, 512, torch.device(device)), 512))

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.train()(ids, labels=ids.masked_fill(torch.rand(ids.shape) > 0.15, -100))
    allowed = micro_batches.MEMORY_SHARE * 2e8 - micro_batches.BYTES_PER_PARAMETER * model.num_parameters()
    assert 0.4 * allowed < sum(kept.values()) < allowed


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step\n", {"job/memory.max": "1000\n", "job/step/memory.max": "max\n"}),
        ("5:cpu:/a\n4:memory:/not/mounted\n", {"memory/memory.limit_in_bytes": "1000\n"}),
    ],
)
def test_a_containers_memory_limit_counts(own, files, tmp_path, monkeypatch):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "GROUPS", tmp_path)
    assert container.usable_memory() == 1000


def test_a_quota_of_cores_limits_the_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(machine, "_group_settings", lambda name: ["100000 100000"] * (name == "cpu.max"))
    monkeypatch.setattr(process, "default_threads", machine.default_threads.__wrapped__)
    process.fit_threads_to_cores()
    assert os.environ["OMP_NUM_THREADS"] == "1"


def test_a_quota_also_holds_from_python_and_for_loaders(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 48)
    monkeypatch.setattr(container.psutil, "cpu_count", lambda logical: 48)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)))
    monkeypatch.setattr(machine, "_group_settings", lambda name: ["300000 100000"] * (name == "cpu.max"))
    monkeypatch.setattr(machine, "_first_quotas", machine._quotas)
    assert (machine.threads(), container.loader_processes(torch.device("cuda"))) == (3, 2)


def test_no_module_imports_datasets_before_it_reads_data():
    script = """
import importlib, pkgutil, sys
sys.modules["datasets"] = None
for package in map(importlib.import_module, ["tokenization", "trainer_scripts", "benchmarks.check_gpu"]):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if module.name != "trainer_scripts.__main__":
            importlib.import_module(module.name)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
