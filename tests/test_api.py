"""The functions and classes of `trainer_scripts`, as a program uses them."""

import dataclasses
import inspect
import os
import pickle
import random
import signal
import typing
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from support.processes import run_python
from support.task_files import classify_rows, json_lines, write_rows
from support.text import prose

import trainer_scripts
from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.masking import Masking
from tokenization.errors import InputError
from tokenization.packing import Packing
from trainer_scripts import Embedder, MaskedLM, Predictor, finetune, prepare, pretrain, train_tokenizer
from trainer_scripts.cli.parser import build_parser
from trainer_scripts.declarations import declared
from trainer_scripts.settings import PretrainSettings
from trainer_scripts.tasks import TASK_NAMES
from trainer_scripts.tasks.shared.registry import task_named

pytestmark = pytest.mark.usefixtures("one_fold")

TINY = {"size": "tiny", "vocab_size": 360, "max_length": 32, "batch_size": 8, "steps": 3}
HOLDERS = [list, pd.DataFrame, datasets.Dataset.from_list]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def classifier(tuned):
    return Predictor.from_pretrained(tuned("classify")[0])


def test_importing_it_does_not_import_torch(tmp_path):
    run_python("import sys; sys.modules['torch'] = None\nfrom trainer_scripts import InputError", cwd=tmp_path)


def test_the_listed_choices_are_those_that_exist():
    choices = {setting.name: setting.choices for setting in declared(PretrainSettings)}
    assert choices["size"] == tuple(SIZES) and [task_named(name).name for name in TASK_NAMES] == TASK_NAMES
    assert [choices[name] for name in ("packing", "masking")] == list(map(typing.get_args, (Packing, Masking)))


@pytest.mark.parametrize("command", ["tokenizer", "prepare", "pretrain", "finetune", "shrink", "export", "verify"])
def test_a_commands_flags_are_its_functions_keywords(command):
    function = getattr(trainer_scripts, command.replace("tokenizer", "train_tokenizer"))
    flags = {action.dest for action in build_parser().commands[command]._actions} - {"help", "json"}
    assert flags == set(inspect.signature(function).parameters) - {"training_arguments"}


def test_pretraining_gives_the_commands_model_from_any_holder(cli, tmp_path):
    rows = [{"text": text} for text in prose(1, 120)]
    flags = [part for name, value in TINY.items() for part in (f"--{name.replace('_', '-')}", value)]
    printed = cli("pretrain", write_rows(tmp_path / "rows.jsonl", rows), *flags, "--out", tmp_path / "cli", "--json")
    for number, corpus in enumerate([[row["text"] for row in rows], *(holder(rows) for holder in HOLDERS)]):
        result = pretrain(corpus, out=tmp_path / str(number), **TINY)
        assert result.masked_loss == printed.json["masked_loss"] and list(result.as_json()) == list(printed.json)
        assert weights(tmp_path / str(number)) == weights(tmp_path / "cli")


def test_fine_tuning_gives_the_commands_model_from_any_holder(cli, base, tmp_path):
    rows = classify_rows(40)
    flags = ["--task", "classify", "--train", write_rows(tmp_path / "rows.csv", rows), "--epochs", 1, "--json"]
    printed = cli("finetune", base, *flags, "--out", tmp_path / "cli").json
    for number, holder in enumerate(HOLDERS):
        result = finetune(base, task="classify", train=holder(rows), out=tmp_path / str(number), epochs=1)
        assert result.as_json() | {path: printed[path] for path in ("mistakes", "out")} == printed
        assert weights(tmp_path / str(number)) == weights(tmp_path / "cli")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.epochs = 2
    assert "majority_baseline" in str(result) and "majority_baseline" in result._repr_html_()


@pytest.mark.parametrize("kind", ["classify", "multi_label", "regress", "tag", "qa", "choice"])
def test_predictions_and_scores_are_the_commands(cli, tuned, kind):
    model, file, _ = tuned(kind)
    predictor, printed = Predictor.from_pretrained(model), json_lines(cli("predict", model, file))
    scores = cli("evaluate", model, file, "--json").json
    rows = pd.read_json(file, lines=True, dtype=False).to_dict("records")
    for given in [file, *(holder(rows) for holder in HOLDERS)]:
        found = [list(prediction.as_json().values()) for prediction in predictor.predict(given)]
        assert found == [list(row.values())[len(rows[0]) :] for row in printed]
        assert predictor.evaluate(given).as_json() == scores


def test_rows_may_be_bare_and_blank_ones_keep_their_place(classifier, tuned):
    texts = [row["text"] for row in classify_rows(2)]
    first, second = classifier.predict(texts)
    for holder in (list, tuple, iter, pd.Series, np.array):
        assert classifier.predict(holder([texts[0], None, " ", texts[1]])) == [first, None, None, second]
    assert classifier.predict([]) == []
    reader = Predictor.from_pretrained(tuned("qa")[0])
    assert reader.predict([("Who?", texts[0])]) == reader.predict([{"question": "Who?", "context": texts[0]}])


def test_vectors_masks_and_scores_are_the_commands(cli, base, tmp_path):
    texts, file = prose(3, 4), tmp_path / "lines.txt"
    file.write_text("\n".join(texts), encoding="utf-8")
    assert cli("embed", base, file, "--out", tmp_path / "vectors.npy").code == 0
    embedder, model = Embedder.from_pretrained(base), MaskedLM.from_pretrained(base)
    assert np.array_equal(embedder.embed(texts), np.load(tmp_path / "vectors.npy"))
    assert embedder.embed([]).shape == (0, 128)
    assert model.fill("The old <mask>.").as_json() == cli("fill-mask", base, "The old <mask>.", "--json").json
    printed = json_lines(cli("score", base, file, "--json"))
    assert [{"text": text, **score.as_json()} for text, score in zip(texts, model.score(texts), strict=True)] == printed


def test_it_runs_off_the_main_thread_in_silence_and_leaves_the_process_alone(corpus, tmp_path, capfd):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()]
        bars = [transformers.logging.is_progress_bar_enabled(), datasets.is_progress_bar_enabled()]
        return dict(os.environ), handlers, generators, bars, transformers.logging.get_verbosity(), os.getcwd()  # noqa: PTH109

    def work():
        train_tokenizer(corpus, out=tmp_path / "tokenizer", vocab_size=360)
        prepare(corpus, tokenizer=tmp_path / "tokenizer", out=tmp_path / "blocks", max_length=32)
        pretrain(tmp_path / "blocks", out=tmp_path / "model", size="tiny", steps=2)
        finetune(tmp_path / "model", task="classify", train=classify_rows(40), out=tmp_path / "tuned", epochs=1)
        trainer_scripts.export(tmp_path / "tuned", to="roberta", out=tmp_path / "plain")
        assert trainer_scripts.verify(tmp_path / "plain").passed
        return Predictor.from_pretrained(tmp_path / "plain").predict(["The old miller"])

    capfd.readouterr()
    before = state()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result()[0].label in ("moves", "makes", "stays")
    assert state() == before and tuple(capfd.readouterr()) == ("", "")


def test_threads_share_a_predictor(classifier):
    batches = [[row["text"] for row in classify_rows(20, seed)] for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classifier.predict, batches)) == list(map(classifier.predict, batches))


def test_processes_of_datasets_get_copies(classifier, base):
    embedder, rows = Embedder.from_pretrained(base, normalize=True), datasets.Dataset.from_list(classify_rows(12))

    def work(batch):
        return {"guess": [x.label for x in classifier.predict(batch)], "vector": embedder.embed(batch)}

    mapped, alone = rows.map(work, batched=True, num_proc=2), work(rows)
    assert list(mapped["guess"]) == alone["guess"] and np.allclose(mapped["vector"], alone["vector"], atol=1e-6)
    assert len(pickle.dumps(classifier)) < 1000


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"task": "sort"}, "`task` is 'sort'. Choose from: choice, classify"),
        ({"epochs": 0}, "`epochs` is 0"),
        ({"batch_size": "16"}, "`batch_size` is '16'"),
        ({"epoch": 3}, "Did you mean `epochs`"),
        ({"output_dir": "x"}, "`output_dir` cannot be set here: use `out`"),
        ({"label": "mood"}, "`label`"),
        ({"train": [{"a": "x y", "b": "y z", "c": "z x"}] * 9}, "`train`.*`text`"),
        ({"train": [*classify_rows(9), {"label": "moves"}]}, "`train`, position 9"),
        ({"train": 7}, "`train` is of type int"),
        ({"train": pd.DataFrame()}, "`train`"),
        ({"out": None}, "`out` is of type NoneType"),
        ({"label": ["a", "b", "a"]}, "names of columns"),
        ({"learning_rate": "1e-4"}, "of type str"),
        ({"eval_dataset": []}, "Did you mean `eval`"),
        ({"precision": "int8"}, "`precision` is 'int8'"),
    ],
)
def test_errors_name_keywords(base, tmp_path, keywords, message):
    with pytest.raises(InputError, match=message) as raised:
        finetune(base, **{"task": "classify", "train": classify_rows(20), "out": tmp_path / "out", **keywords})
    assert "--" not in str(raised.value) and not (tmp_path / "out").exists()


def test_settings_that_exclude_each_other_are_refused(corpus, base, tmp_path):
    for pair in [
        {"steps": 2, "minutes": 1},
        {"size": "tiny", "start_from": base},
        {"tokenizer": base, "vocab_size": 400},
    ]:
        with pytest.raises(InputError, match=".*".join(pair)):
            pretrain(corpus, out=tmp_path / "out", **pair)


def test_a_text_in_place_of_a_list_is_explained(classifier):
    with pytest.raises(InputError, match="put it in a list"):
        classifier.predict("A fine film.")


def test_a_tilde_is_the_home_folder_in_every_path(cli, base, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.csv", classify_rows(20))
    trainer_scripts.export(base, to="roberta", out="~/base")
    pretrain("~/rows.csv", start_from="~/base", tokenizer="~/base", steps=1, out="~/adapted")
    finetune("~/adapted", task="classify", train="~/rows.csv", epochs=1, out="~/tuned")
    assert len(Predictor.from_pretrained("~/tuned").predict("~/rows.csv")) == 20
    assert cli("predict", "~/tuned", "~/rows.csv", "--out=~/out.csv").code == 0
    assert (tmp_path / "out.csv").exists() and not (tmp_path / "~").exists()


def test_rows_that_are_mistakes_are_named(classifier, base, caplog):
    assert classifier.predict([pd.NA, {"text": pd.NA}]) == [None, None] and "2 row(s) have no text" in caplog.text
    with pytest.raises(InputError, match="position 0: this model takes single texts"):
        classifier.predict([("The old miller", "moves")])
    with pytest.raises(InputError, match="Leave out `text_pair`"):
        classifier.predict([{"a": "The old", "b": "miller"}], text="a", text_pair="b")
    with pytest.raises(InputError, match="one string at a time"):
        MaskedLM.from_pretrained(base).fill(["The <mask>."])
