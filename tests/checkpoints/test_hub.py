"""Uploads and downloads through the real client, against a server on the loopback interface."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from support.hub_server import TOKEN, Hub
from support.models import HEADS
from support.processes import WITHOUT_US, run_python
from support.task_files import classify_rows
from support.text import QUICK, prose

from trainer_scripts.checkpoints import upload

AUTHOR, STRANGER = (Path(__file__).parent.joinpath("programs", f"{x}.py").read_text() for x in ("author", "stranger"))
BUSY_FILES = ["modules.json", "1_Pooling/config.json", "tokenizer_config.json"]


@pytest.fixture(scope="module")
def hub():
    server = Hub()
    rows = "".join(json.dumps({"text": text}) + "\n" for text in prose(5, 60)).encode()
    server.repositories = {"other/model": {}, "other/stories": {"train.jsonl": rows, "test.jsonl": rows}}
    server.repositories["other/parts"] = {"train.jsonl": rows + rows, "test.jsonl": rows}
    server.repositories["other/reviews"] = {
        f"{split}.jsonl": "".join(json.dumps(row) + "\n" for row in classify_rows(count)).encode()
        for split, count in [("train", 40), ("validation", 9)]
    }
    yield server
    server.shutdown()


@pytest.fixture(scope="module")
def home(hub, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("author")
    run_python(AUTHOR, corpus, *QUICK, cwd=folder, env=hub.environment(folder / "cache"))
    return folder


@pytest.fixture(scope="module")
def outcomes(home):
    return json.loads((home / "outcomes.json").read_text())


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        ("no token", "needs a token"),
        ("not mine", "Cannot write to other/model"),
        ("public", "me/model is public"),
        ("public unasked", "give --hub_private_repo false"),
        ("stays private", "me/secret is private"),
        *((f"busy {file}", f"Cannot get {file}") for file in BUSY_FILES),
        ("no rows", "a.csv: no such file"),
        ("no data set", "other/nothing is not a file"),
        ("no model", "Cannot load other/nothing"),
    ],
)
def test_trouble_is_reported_before_any_work(outcomes, home, case, phrase):
    assert outcomes[case]["code"] == 1 and phrase in outcomes[case]["err"]
    assert "Learning" not in outcomes[case]["err"] and not (home / "refused").exists()


def test_a_failed_upload_keeps_the_result_and_can_be_retried(outcomes, hub, home):
    assert outcomes["failed"]["code"] == 1 and "same command again" in outcomes["failed"]["err"]
    assert "Storage quota exceeded" in outcomes["failed"]["err"]
    assert outcomes["retried"]["code"] == 0 and "already finished" in outcomes["retried"]["err"]
    assert hub.repositories["me/flaky"]["model.safetensors"] == (home / "plain/model.safetensors").read_bytes()


def test_a_repository_is_created_only_for_an_upload_and_is_private_unless_told_otherwise(outcomes, hub):
    assert "me/unborn" not in hub.repositories
    assert hub.private == {"me/secret", "me/flaky", "me/classifier", "me/student", "me/closed-rows"}
    assert "me/model" in hub.repositories


def test_fingerprints_of_the_training_data_go_to_private_repositories_alone(outcomes, hub):
    assert set(hub.repositories["me/open-rows"]) == {"config.json"}
    assert set(hub.repositories["me/closed-rows"]) == {"config.json", "training_rows.npy"}
    assert "training_text.npy" in hub.repositories["me/secret"].keys() - hub.repositories["me/model"].keys()


def account(role, scopes=(), in_team="write"):
    scoped = [{"entity": {"name": owner}, "permissions": [permission]} for owner, permission in scopes]
    token = {"role": role, "fineGrained": {"scoped": scoped}}
    return {"name": "me", "orgs": [{"name": "Team", "roleInOrg": in_team}], "auth": {"accessToken": token}}


@pytest.mark.parametrize(
    ("token", "owners"),
    [
        (account("write"), ["me", "team"]),
        (account("read"), []),
        (account("write", in_team="read"), ["me"]),
        (account("fineGrained", [("me", "repo.content.read"), ("Team", "repo.write")]), ["team"]),
    ],
)
def test_a_token_must_be_able_to_create_the_repository(token, owners):
    for owner in ("me", "team", "other"):
        with nullcontext() if owner in owners else pytest.raises(PermissionError):
            upload._check_can_create(f"{owner}/model", token)


def test_only_the_named_split_is_downloaded(outcomes, hub):
    assert json.loads(outcomes["one split"]["out"])["documents"] == 60
    assert not [path for path in hub.requested if re.search("other/parts/resolve/.*train", path)]


def test_nothing_of_the_corpus_reaches_the_server(outcomes, hub, home):
    assert set(hub.repositories["me/flaky"]) == {
        *("README.md", "loss_curve.png", "config.json", "model.safetensors", "training_text.npy"),
        *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
    }
    received = b"".join(hub.received)
    blocks = next((home / "model/_work/data/train").glob("*.arrow")).read_bytes()
    assert b"frozen river" not in received and blocks[-3000:-2900] not in received
    for name in ("me/model", "me/classifier", "me/student"):
        assert not [file for file, content in hub.repositories[name].items() if str(home).encode() in content]
    assert not [file for file in (home / "model").rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_our_model_card_survives_the_push(outcomes, hub, home):
    uploaded = hub.repositories["me/model"]["README.md"].decode()
    assert uploaded == (home / "model/README.md").read_text().replace("name = 'model'", "name = 'me/model'")
    card = ModelCard(uploaded)
    assert (card.data.pipeline_tag, card.data.library_name) == ("fill-mask", "transformers")
    assert all(word in card.text for word in ("masked_loss", "learning_rate", "documents", "(loss_curve.png)"))


def test_a_hub_data_set_is_a_corpus(outcomes):
    assert outcomes["data set"]["code"] == 0, outcomes["data set"]["err"]
    report = json.loads(outcomes["data set"]["out"])
    assert report["documents"] == 60 and report["skipped"] == ["other/stories: the test split"]


def test_fine_tuning_reads_splits_from_the_hub_and_uploads_its_model(outcomes, hub):
    assert outcomes["tuned"]["code"] == outcomes["evaluated"]["code"] == 0, outcomes["tuned"]["err"]
    tuned, evaluated = (json.loads(outcomes[case]["out"]) for case in ("tuned", "evaluated"))
    assert tuned["examples"] == 9 and evaluated["examples"] + evaluated["left_out"] == 40
    card = ModelCard(hub.repositories["me/classifier"]["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-classification", "me/model")
    assert "name = 'me/classifier'" in card.text


def test_shrinking_reads_the_training_split_and_uploads_an_embedders_modules(outcomes, hub):
    assert outcomes["shrunk"]["code"] == 0 and "40 rows with text" in outcomes["shrunk"]["err"], outcomes["shrunk"]
    assert {"modules.json", "1_Pooling/config.json", "model.safetensors"} <= set(hub.repositories["me/student"])


def test_people_without_our_package_load_every_head_tune_and_pass_it_on(hub, home):
    for number, turn in enumerate(["first", "next"]):
        environment = {**hub.environment(home / f"cache{number}"), "HF_MODULES_CACHE": str(home / f"code{number}")}
        run_python(WITHOUT_US + STRANGER, turn, *HEADS, cwd=home, env=environment)
    assert "modeling.py" in hub.repositories["me/tuned"]


def test_a_plain_models_card_example_runs_on_stock_without_a_warning(hub, home):
    example = re.search(r"```python\n(.*?)```", hub.repositories["me/flaky"]["README.md"].decode(), re.DOTALL)[1]
    environment = {
        **hub.environment(home / "cache9"),
        "TRANSFORMERS_VERBOSITY": "warning",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    done = run_python(WITHOUT_US + example, cwd=home, env=environment)
    assert "token_str" in done.stdout and done.stderr == ""
