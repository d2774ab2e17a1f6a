"""The README's path on a real model, through the installed command, in folders with spaces and accents.

Every command is a new process with its output redirected, so this is slow, and `make test` leaves it out.
"""

import csv
import json
import shutil
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import numpy as np
import openpyxl
import psutil
import pytest
import torch
from safetensors.numpy import load_file
from support.servers import Running
from support.task_files import classify_rows
from transformers import AutoModel, AutoTokenizer

from trainer_scripts import Embedder
from trainer_scripts.inference.native_engine import NativeEngine

PROGRAM = shutil.which("roberta-repro", path=sysconfig.get_path("scripts"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A young sailor wrote about our café in Évora", "Łódź, 東京 and 🙂"]


def run(folder, *arguments, text=None, code=0):
    """What the command wrote to its two streams, which are files."""
    with (folder / "out.log").open("wb") as out, (folder / "err.log").open("wb") as err:
        done = subprocess.run([PROGRAM, *map(str, arguments)], cwd=folder, input=text or b"", stdout=out, stderr=err)
    out, err = ((folder / name).read_text(encoding="utf-8") for name in ("out.log", "err.log"))
    assert done.returncode == code and "Traceback" not in err and "without the compiled kernels" not in err, err
    return out, err


@contextmanager
def started(folder, *arguments):
    """A command that is killed at the end. On Windows it runs as a child of its launcher."""
    with (folder / "started.log").open("wb") as log:
        process = psutil.Popen(
            [PROGRAM, *map(str, arguments)], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        )
    try:
        yield process
    finally:
        family = [*process.children(recursive=True), process]
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        psutil.wait_procs(family)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (made := tmp_path_factory.mktemp("path") / "Données de Zoë 東京").mkdir()
    with (made / "mes critiques.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["text", "label"], *([x["text"], f"{x['label']} é"] for x in classify_rows(40))])
    (made / "lignes é.txt").write_bytes("\r\n".join(TEXTS).encode())
    return made


@pytest.fixture(scope="module")
def exported(folder, download):
    flags = ["--task", "classify", "--train", "mes critiques.csv", "--out", "modèle 1", "--eval_strategy", "steps"]
    assert "accuracy" in run(folder, "finetune", download(MINILM), *flags)[0]
    run(folder, "export", "modèle 1", "--to", "int8", "--out", "modèle int8")
    return "modèle int8"


def test_predict_reads_a_file_and_a_pipe_and_writes_a_workbook(folder, exported):
    from_file = run(folder, "predict", exported, "lignes é.txt")[0]
    assert run(folder, "predict", exported, "-", text="\n".join(TEXTS).encode())[0] == from_file
    rows = [json.loads(line) for line in from_file.splitlines()]
    assert [row["text"] for row in rows] == TEXTS and rows[0]["label"] == "makes é"
    run(folder, "predict", exported, "lignes é.txt", "--out", "prédictions.xlsx")
    assert [row[0] for row in openpyxl.load_workbook(folder / "prédictions.xlsx").active.values][1:] == TEXTS
    assert not list(folder.glob(".*"))
    run(folder, "predict", exported, "lignes é.txt", "--out", "prédictions.csv")
    with (folder / "prédictions.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)][1:] == TEXTS


def test_an_error_names_a_file_in_any_script(folder, exported):
    assert "Łódź 東京.csv" in run(folder, "predict", exported, "Łódź 東京.csv", code=1)[1]


def test_a_line_on_a_pipe_is_answered_before_the_next_comes(folder, exported):
    with started(folder, "predict", exported, "-") as process:
        for text in TEXTS:
            process.stdin.write(f"{text}\n".encode()), process.stdin.flush()
            with ThreadPoolExecutor(1) as reader:
                line = reader.submit(process.stdout.readline)
                if wait([line], timeout=60).not_done:
                    process.stdin.close()
                    pytest.fail("The answer did not come.")
            assert json.loads(line.result())["text"] == text


def test_serve_answers_on_the_loopback_while_its_model_is_replaced(folder, exported):
    shutil.copytree(folder / exported, folder / "servi é")
    with started(folder, "serve", "servi é", "--port", 0, "--json") as process:
        server = Running(int(json.loads(process.stdout.readline())["url"].rpartition(":")[2]))
        shutil.rmtree(folder / "servi é")
        assert server.get("/predict", {"inputs": TEXTS[0]})[0]["label"] == "makes é"


def test_a_killed_run_resumes_to_the_same_weights(folder, corpus):
    flags = ["--size", "tiny", "--vocab-size", 360, "--max-length", 32, "--batch-size", 8, "--steps", 200]
    command = ["pretrain", corpus, *flags, "--save-every", 20, "--device", "cpu", "--out"]
    with started(folder, *command, "tué 1") as process:
        while not list((folder / "tué 1").glob("checkpoint-*")):
            assert process.poll() is None, (folder / "started.log").read_text(encoding="utf-8")
            time.sleep(0.02)
    assert "Resuming from" in run(folder, *command, "tué 1")[1]
    run(folder, *command, "entier 1")
    resumed, whole = (load_file(folder / name / "model.safetensors") for name in ("tué 1", "entier 1"))
    np.testing.assert_equal(resumed, whole)
    left, expected = ({x.relative_to(out) for x in out.rglob("*")} for out in (folder / "tué 1", folder / "entier 1"))
    assert left == expected and not list((folder / "tué 1").rglob("scratch"))


@pytest.mark.parametrize("name", [MINILM, "FacebookAI/roberta-base"])
def test_the_native_engine_gives_stocks_states(download, name):
    engine = Embedder.from_pretrained(download(name)).engine
    ids = AutoTokenizer.from_pretrained(name)([*TEXTS, " ".join(TEXTS * 9)])["input_ids"]
    with torch.no_grad():
        stock = AutoModel.from_pretrained(name)
        expected = np.concatenate([stock(torch.tensor([row]))[0][0] for row in ids])
    print(difference := np.abs(engine.run(ids, None, None, "states") - expected).max())
    assert type(engine) is NativeEngine and difference < 1e-4
