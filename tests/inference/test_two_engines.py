"""The native engine gives what the torch engine gives, and a command on it imports neither torch nor Transformers."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.kernel_sets import needs_kernels, on_torch
from support.models import HEADS, our_model
from support.processes import run_python
from support.task_files import classify_rows
from support.text import prose

from trainer_scripts import Embedder, MaskedLM, Predictor, export, finetune, machine
from trainer_scripts.checkpoints.config import DEFAULTS, read_config
from trainer_scripts.checkpoints.loading import load_config
from trainer_scripts.inference.loaded import LoadedModel
from trainer_scripts.inference.native_engine import NativeEngine
from trainer_scripts.inference.torch_engine import TorchEngine
from trainer_scripts.settings import LoadSettings

pytestmark = pytest.mark.usefixtures("one_fold")

pytestmark = needs_kernels
TEXTS = [*prose(3, 5), " ".join(prose(4, 30)), "é", "The <mask> is text here."]
SEQUENCES = [[0, 9, 17, 2, 2, 30, 2], [0, 2], [0, 5, 1, 6, 2]]  # One has a padding token in it.
LIMITS = {"fp32": 1e-5, "bf16": 0.02, "int16": 2e-3, "int8": 0.05, "stored int8": 0.05}


def in_precision(kind, folder, precision, tmp_path, **settings):
    if precision == "stored int8":
        folder, precision = export(folder, to="int8", out=tmp_path / "int8").out, None
    loaded = kind(folder, device="cpu", precision=precision, **settings)
    assert type(loaded.engine) is NativeEngine
    return loaded


def in_torch(kind, folder, **settings):
    with on_torch():
        loaded = kind.from_pretrained(folder, device="cpu", **settings)
    assert type(loaded.engine) is TorchEngine
    return loaded


def bare(folder, **settings):
    return LoadedModel(LoadSettings(folder, **settings))


bare.from_pretrained = lambda folder, **settings: bare(folder, **settings).load()


def distance(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=1e-4, rel=1e-4) if isinstance(value, float) else value


@pytest.fixture(scope="module")
def few_shot(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("few") / "model"
    return finetune(base, task="classify", train=classify_rows(8), few_shot=True, max_steps=2, out=out).out


@pytest.mark.parametrize("kind", ["classify", "multi_label", "regress", "tag", "qa", "choice", "windows", "few-shot"])
def test_the_engines_agree_on_every_task(tuned, few_shot, kind):
    folder, rows, _ = tuned("classify" if kind in ("windows", "few-shot") else kind)
    folder, settings = few_shot if kind == "few-shot" else folder, {"windows": kind == "windows"}
    native, other = in_precision(Predictor, folder, "fp32", None, **settings), in_torch(Predictor, folder, **settings)
    inputs = TEXTS if kind in ("windows", "few-shot") else rows
    assert [x.as_json() for x in native.predict(inputs)] == approximately([x.as_json() for x in other.predict(inputs)])
    assert native.evaluate(rows).scores == approximately(other.evaluate(rows).scores)


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("head", HEADS)
def test_they_agree_on_every_head_in_every_precision(tokenizer, tmp_path, head, precision):
    our_model(head, type_vocab_size=2, initializer_range=0.1).save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    native, other = in_precision(bare, folder, precision, tmp_path).engine, in_torch(bare, folder).engine
    types, output = np.arange(14) % 2, "states" if head == "Model" else "logits"
    for rows in (None, np.array([0, 7, 9]), None, None):  # The later batches find the weights packed.
        found = native.run(SEQUENCES, types, rows, output)
        assert distance(found, other.run(SEQUENCES, types, rows, output)) < LIMITS[precision]
    assert native.is_packed
    if precision == "stored int8":  # Where there are no kernels, torch runs it.
        assert distance(in_torch(bare, tmp_path / "int8").engine.run(SEQUENCES, types, None, output), found) < 0.03


@pytest.mark.parametrize("precision", LIMITS)
def test_they_agree_on_sentence_transformers_modules(base, tmp_path, precision):
    plain = modules.Transformer(export(base, to="roberta", out=tmp_path / "plain").out, max_seq_length=20)
    steps = [plain, modules.Pooling(128), modules.Dense(128, 16), modules.Normalize()]
    SentenceTransformer(modules=steps).save(str(folder := tmp_path / "embedder"))
    found = in_precision(Embedder, folder, precision, tmp_path).embed(TEXTS)
    assert distance(found, in_torch(Embedder, folder).embed(TEXTS)) < LIMITS[precision]


@pytest.mark.parametrize("precision", LIMITS)
def test_they_agree_on_masks_and_scores(base, tmp_path, precision):
    def numbers(model):
        filled = model.fill("The old <mask> sang.", targets=["miller", "portcullis"]).masks[0]
        return [x.pseudo_log_likelihood for x in model.score([" The miller", "é"])] + [x.probability for x in filled]

    found = numbers(in_precision(MaskedLM, base, precision, tmp_path))
    assert distance(found, numbers(in_torch(MaskedLM, base))) < LIMITS[precision]


def renamed(weights, old, new):
    return {key.replace(old, new): weight for key, weight in weights.items()}


WORDS = "roberta.embeddings.word_embeddings.weight"
WAYS_TO_STORE = {
    "fp16": lambda weights: {key: weight.half() for key, weight in weights.items()},
    "bf16": lambda weights: {key: weight.bfloat16() for key, weight in weights.items()},
    "gamma and beta": lambda weights: renamed(renamed(weights, "Norm.weight", "Norm.gamma"), "Norm.bias", "Norm.beta"),
    "the decoder's names": lambda x: renamed(
        renamed(x, WORDS, "lm_head.decoder.weight"), "head.bias", "head.decoder.bias"
    ),
    "a decoder of its own": lambda weights: weights | {"lm_head.decoder.weight": torch.randn(600, 32)},
    "buffers": lambda weights: weights | {"roberta.embeddings.position_ids": torch.arange(66)[None]},
}


@pytest.mark.parametrize("way", [*WAYS_TO_STORE, "shards", "unaligned"])
def test_weights_are_read_however_they_were_stored(tmp_path, way):
    our_model("ForMaskedLM").save_pretrained(tmp_path, max_shard_size="30KB" if way == "shards" else "1GB")
    file = tmp_path / "model.safetensors"
    if way in WAYS_TO_STORE:
        save_file(WAYS_TO_STORE[way]({key: x.clone() for key, x in load_file(file).items()}), file, {"format": "pt"})
    if way == "unaligned":  # As the first releases of safetensors wrote it.
        content = file.read_bytes()
        size = int.from_bytes(content[:8], "little")
        file.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    engines = in_precision(bare, tmp_path, "fp32", None).engine, in_torch(bare, tmp_path).engine
    assert distance(*(engine.run(SEQUENCES, None, None, "logits") for engine in engines)) < 1e-5


@pytest.mark.parametrize("fields", [{"hidden_act": "gelu_new"}, {"intermediate_size": 20}, {}])
def test_torch_runs_what_the_kernels_cannot(tmp_path, fields):
    (model := our_model("Model", **fields)).save_pretrained(tmp_path)
    if not fields:
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    engine = bare(tmp_path, device="cpu").engine
    assert type(engine) is TorchEngine
    assert (
        distance(engine.run([[0, 9, 2]], None, None, "states"), model(torch.tensor([[0, 9, 2]]))[0][0].detach()) < 1e-5
    )


def test_a_config_is_read_as_transformers_reads_it(tmp_path):
    for fields in ({}, {"num_labels": 3}, {"id2label": {"1": "b", "0": "a"}}):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "roberta-repro", **fields}))
        ours, theirs = read_config(str(tmp_path)), load_config(str(tmp_path))
        for field in [*DEFAULTS, "id2label", "num_labels"]:
            assert getattr(ours, field) == getattr(theirs, field), field


def test_an_int8_export_is_small_and_only_our_inference_opens_it(cli, tuned, tmp_path):
    folder, rows, _ = tuned("classify")
    assert cli("export", folder, "--to", "int8", "--out", small := tmp_path / "small", "--json").json["out"] == str(
        small
    )
    assert (small / "int8.safetensors").stat().st_size < 0.4 * (folder / "model.safetensors").stat().st_size
    assert len({file.stat().st_mode for x in (small, folder) for file in x.glob("*.*")}) == 1
    assert Predictor(small).evaluate(rows).scores["accuracy"] == Predictor(folder).evaluate(rows).scores["accuracy"]
    for loader in (transformers.AutoModel, transformers.RobertaForSequenceClassification, type(our_model("Model"))):
        with pytest.raises((OSError, ValueError)):
            loader.from_pretrained(small)
    cli("predict", small, rows, "--precision", "fp32").refused("stored in int8", "Leave --precision out")
    for command, *others in [
        ("finetune", "--task", "classify", "--train", rows),
        ("shrink", rows),
        ("export", "--to", "int8"),
    ]:
        cli(command, small, *others, "--out", tmp_path / "out").refused("int8 export", "exported from")
    cli("verify", small).refused("int8 export")
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"quantization": {"format_version": 99}}))
    cli("predict", small, rows).refused("later release")


LIGHT = """
import sys
absent = "torch transformers accelerate datasets scipy sklearn matplotlib pyarrow pandas psutil sentencex"
sys.modules.update(dict.fromkeys(absent.split() if sys.argv[1] == "light" else ()))
import json, contextlib, io
from trainer_scripts.cli import main
outcomes = []
for arguments in json.loads(sys.argv[2]):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        try:
            main(arguments)
        except SystemExit as exit:
            outcomes.append([exit.code, errors.getvalue()])
import trainer_scripts.serving.app
print(json.dumps([outcomes, [name for name in ("torch", "transformers") if sys.modules.get(name)]]))
"""


def run_commands(install, commands, folder):
    spelled = json.dumps([list(map(str, command)) for command in commands])
    return json.loads(run_python(LIGHT, install, spelled, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""}).stdout)


@pytest.mark.parametrize("install", ["full", "light"])
def test_running_a_model_imports_neither_torch_nor_transformers(base, tuned, few_shot, tmp_path, install):
    commands = [["predict", *tuned(kind)[:2]] for kind in ("classify", "regress", "tag", "qa", "choice")]
    model, rows, _ = tuned("classify")
    commands += [["predict", few_shot, rows, "--windows", "--precision", "int8", "--out", "out.xlsx"]]
    commands += [["embed", base, rows, "--out", "out.npy", "--precision", "bf16"], ["score", base, rows]]
    commands += [["export", base, "--to", "int8", "--out", "small"], ["fill-mask", "small", "A <mask>."]]
    commands += [["evaluate", model, rows]] * (install == "full")
    outcomes, imported = run_commands(install, commands, tmp_path)
    assert [errors for code, errors in outcomes if code] == [] and len(outcomes) == len(commands) and not imported


def test_the_light_install_says_what_to_install_for_the_rest(base, tuned, tmp_path):
    model, rows, _ = tuned("classify")
    pickled = shutil.copytree(model, tmp_path / "pickled")
    torch.save(load_file(model / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    (tmp_path / "rows.parquet").write_bytes(b"PAR1")
    commands = [
        ["finetune", base, "--task", "classify", "--train", rows, "--out", "a"],
        ["pretrain", rows, "--out", "b"],
    ]
    commands += [["verify", base], ["export", base, "--to", "roberta", "--out", "c"], ["evaluate", model, rows]]
    commands += [["predict", model, x] for x in ("rows.parquet", "owner/rows")] + [["predict", pickled, rows]]
    commands += [["predict", model, rows, *flags] for flags in (["--out", "d.parquet"], ["--device", "cuda"])]
    outcomes, _ = run_commands("light", commands, tmp_path)
    for command, (code, errors) in zip(commands, outcomes, strict=True):
        assert code == 1 and "is not installed" in errors and errors.endswith("pip install .\n"), command
    assert sorted(os.listdir(tmp_path)) == ["pickled", "rows.parquet"]  # noqa: PTH208


def test_the_weights_stay_in_their_file_and_torch_may_come_later(tuned, tmp_path):
    code = """
import re, sys
from trainer_scripts import Predictor
predictor = Predictor.from_pretrained(sys.argv[1], device="cpu")
predictor.predict(["A text."])
import torch
torch.ones(999, 999).sum()
maps = open("/proc/self/maps").read()
print(re.findall(r" (r...) .*model.safetensors", maps), len(set(re.findall(r"\\S*libgomp\\S*", maps))))
"""
    assert run_python(code, tuned("classify")[0], cwd=tmp_path).stdout == "['r--s'] 1\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_cores_are_those_of_the_container(monkeypatch, tmp_path, groups, files, cores):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "GROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert machine.available_cores() == cores
