"""Every command on a stand-in for a GPU, whose tensors refuse to mix with those on the CPU."""

import json
import signal

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import task_files
from support.models import SMALL
from support.servers import serving
from support.stand_in_device import stand_in_device
from support.task_files import classify_rows, json_lines, regress_rows, write_rows
from support.text import DEEDS, PEOPLE, PLACES, QUICK

from trainer_scripts.runs.trainer import GuardedTrainer
from trainer_scripts.shrinking import plan

pytestmark = pytest.mark.usefixtures("one_fold")

KINDS = ["classify", "multi_label", "regress", "tag", "qa", "choice"]
STEPS = 2
TEXTS = [row["text"] for row in classify_rows(24, new=True)]


@pytest.fixture
def on_device(cli):
    """Runs a command with the stand-in as its default device. The outcome also has the `calls` that ran there."""

    def run(*arguments):
        with stand_in_device() as calls:
            outcome = cli(*arguments)
        outcome.calls = calls
        assert calls["linear"], outcome.err
        return outcome

    return run


@pytest.fixture
def train(on_device, tmp_path):
    """Trains briefly on the device, and gives the result."""

    def run(*arguments):
        outcome = on_device(*arguments, "--max_steps", STEPS, "--out", tmp_path / "out", "--json")
        assert outcome.code == 0 and outcome.calls["backward"] >= STEPS, outcome.err
        assert (tmp_path / "out/model.safetensors").exists()
        return outcome.json

    return run


@pytest.fixture
def rows_of(tmp_path):
    def write(kind, count=24):
        return write_rows(tmp_path / f"{kind}.jsonl", getattr(task_files, f"{kind}_rows")(count, new=True))

    return write


@pytest.fixture
def labelled(rows_of, tmp_path):
    """The flags for a task's rows. With rows to score on, `finetune` trains only once."""

    def flags(kind):
        scored = write_rows(tmp_path / "scored.jsonl", getattr(task_files, f"{kind}_rows")(12))
        return ["--task", task_of(kind), "--train", rows_of(kind), "--eval", scored]

    return flags


@pytest.fixture(scope="session")
def foreign(shared):
    """A folder with two BERTs as others publish them: `reranker`, which has one label, and `embedder`."""

    def save(folder):
        words = " ".join([*PEOPLE, *DEEDS, *PLACES, "makes moves stays a b"]).lower().split()
        pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
        transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)}).save_pretrained(folder / "reranker")
        config = transformers.BertConfig(**SMALL | {"type_vocab_size": 2}, num_labels=1)
        transformers.BertForSequenceClassification(config).save_pretrained(folder / "reranker")
        encoder = modules.Transformer(str(folder / "reranker"))
        layout = [encoder, modules.Pooling(SMALL["hidden_size"]), modules.Normalize()]
        SentenceTransformer(modules=layout, device="cpu").save(str(folder / "embedder"), create_model_card=False)

    return shared("foreign-berts", save)[0]


def task_of(kind):
    return kind.replace("multi_label", "classify")


def assert_alike(found, wanted):
    """The same JSON, but for rounding."""
    numbers = [], []
    shapes = [
        json.loads(json.dumps(x), parse_float=kept.append) for x, kept in zip((found, wanted), numbers, strict=True)
    ]
    assert shapes[0] == shapes[1]
    np.testing.assert_allclose(*(np.array(x, float) for x in numbers), rtol=1e-4, atol=2e-4)


def test_the_stand_in_refuses_what_a_device_refuses_and_leaves_no_trace():
    usual = transformers.TrainingArguments().device
    with stand_in_device():
        here, there = torch.ones(3), torch.ones(3, device="mps")
        assert (here.device.type, there.device.type, (there * torch.tensor(2)).device.type) == ("cpu", "mps", "mps")
        assert there[torch.tensor([0, 1])].cpu().numpy().tolist() == [1, 1] and here.to(there).device == there.device
        for mistake in (lambda: here + there, lambda: here.mul_(there), lambda: here[there.long()]):
            with pytest.raises(RuntimeError, match="two devices"):
                mistake()
        for mistake in (there.numpy, there.double):
            with pytest.raises(TypeError, match="stand-in"):
                mistake()
    assert there.device.type == "cpu" and transformers.TrainingArguments().device == usual


@pytest.mark.parametrize("further", [[], ["--fit-vocabulary"]])
def test_pretrain_goes_on_from_a_model(train, base, corpus, further):
    assert train("pretrain", corpus, "--from", base, "--batch-size", 4, *further)["masked_loss"] > 0


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *((kind, []) for kind in KINDS),
        ("classify", ["--windows", "--max-length", 16]),
        ("classify", ["--lora", "--class-weights", "balanced"]),
    ],
)
def test_finetune_learns_each_task(train, base, labelled, kind, flags):
    result = train("finetune", base, *labelled(kind), "--no-few-shot", *flags)
    assert result["task"] == task_of(kind)


@pytest.mark.parametrize("start", ["masked-LM model", "embedder"])
def test_finetune_learns_from_few_rows_and_cross_validates(train, base, foreign, rows_of, start, every_fold):
    model = foreign / "embedder" if start == "embedder" else base
    assert (
        train("finetune", model, "--task", "classify", "--few-shot", "--train", rows_of("classify"))["examples"] == 24
    )


def test_finetune_trains_a_classifier_further(train, tuned, rows_of):
    result = train("finetune", tuned("classify")[0], "--task", "classify", "--train", rows_of("classify"))
    assert result["accuracy"] > 0.85


def test_finetune_trains_a_reranker_further(train, foreign, tmp_path):
    rows = [
        {"query": "the river", "passage": row["text"], "score": row["price"] / 5000}
        for row in regress_rows(24, new=True)
    ]
    result = train(
        "finetune", foreign / "reranker", "--task", "regress", "--train", write_rows(tmp_path / "a.csv", rows)
    )
    assert result["task"] == "regress"


@pytest.mark.parametrize("kind", KINDS)
def test_shrink_keeps_each_task(train, tuned, rows_of, kind):
    result = train("shrink", tuned(kind)[0], rows_of(kind))
    assert (result["task"], result["student"]["layers"]) == (task_of(kind), 1)


def test_shrink_trims_a_vocabulary(train, tuned, tmp_path):
    texts = write_rows(tmp_path / "a.csv", [row for row in classify_rows(120, new=True) if "sailor" in row["text"]])
    result = train("shrink", tuned("classify")[0], texts, "--trim-vocabulary")
    assert result["student"]["vocab_size"] < result["teacher"]["vocab_size"]


def test_shrink_keeps_an_embedder(train, foreign, rows_of):
    assert train("shrink", foreign / "embedder", rows_of("classify"))["task"] == "embed"


@pytest.mark.parametrize("kind", ["classify", "regress"])
def test_shrink_teaches_a_pretrained_student(train, tuned, foreign, rows_of, kind):
    result = train("shrink", tuned(kind)[0], rows_of(kind), "--student", foreign / "embedder")
    assert result["student"]["vocab_size"] == SMALL["vocab_size"]


def test_shrink_takes_larger_steps_than_on_a_cpu_only_where_it_has_enough(
    cli, train, tuned, rows_of, tmp_path, monkeypatch
):
    assert [plan.default_batch_size(count, 16, on_cpu=False) for count in (500, 70_000, 10**6)] == [32, 128, 512]
    assert [plan.default_batch_size(count, 512, on_cpu=False) for count in (500, 10**6)] == [4, 16]
    monkeypatch.setattr(plan, "ENOUGH_STEPS", 100)
    command = ["shrink", tuned("classify")[0], rows_of("classify", 375)]
    train(*command)
    assert cli(*command, "--steps", 1, "--device", "cpu", "--out", tmp_path / "cpu").code == 0
    assert "| batch_size | 64 |" in (tmp_path / "out/README.md").read_text()
    assert "| batch_size | 32 |" in (tmp_path / "cpu/README.md").read_text()


@pytest.mark.parametrize("command", ["pretrain", "finetune", "shrink"])
def test_an_interrupted_run_resumes_to_the_same_weights(
    on_device, base, corpus, labelled, tmp_path, monkeypatch, command
):
    arguments = {
        "pretrain": [corpus, *QUICK],
        "finetune": [base, *labelled("tag")],
        "shrink": [base, corpus],
    }
    start, step = [command, *arguments[command], "--max_steps", 4, "--out"], GuardedTrainer.training_step
    assert on_device(*start, tmp_path / "whole").code == 0

    def interrupted(self, *arguments):
        if self.state.global_step == 1:
            signal.raise_signal(signal.SIGINT)
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(GuardedTrainer, "training_step", interrupted)
        assert on_device(*start, tmp_path / "out").code == 130
    resumed = on_device(*start, tmp_path / "out")
    assert resumed.code == 0 and "checkpoint-2" in resumed.err, resumed.err
    assert (tmp_path / "out/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_predict_and_evaluate_give_the_cpus_answers(cli, on_device, tuned, rows_of, kind):
    for name in ("predict", "evaluate"):
        command = [name, tuned(kind)[0], rows_of(kind), "--json"]
        assert_alike(json_lines(on_device(*command)), json_lines(cli(*command, "--device", "cpu")))


@pytest.mark.parametrize("name", ["score", "evaluate", "fill-mask"])
def test_a_language_model_gives_the_cpus_answers(cli, on_device, base, rows_of, name):
    command = [name, base, "The old <mask> wrote." if name == "fill-mask" else rows_of("classify", 8), "--json"]
    assert_alike(json_lines(on_device(*command)), json_lines(cli(*command, "--device", "cpu")))


def test_embed_gives_the_cpus_vectors(cli, on_device, foreign, rows_of, tmp_path):
    command = ["embed", foreign / "embedder", rows_of("classify"), "--out"]
    assert (
        on_device(*command, tmp_path / "a.npy").code == cli(*command, tmp_path / "b.npy", "--device", "cpu").code == 0
    )
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), np.load(tmp_path / "b.npy"), atol=1e-5)


def test_verify_passes(on_device, base):
    assert on_device("verify", base, "--json").json["passed"]


def test_serve_gives_the_cpus_answers(served, base, tuned):
    for model, bodies in [
        (base, {"/": {"inputs": "The old <mask> wrote."}, "/embed": {"inputs": TEXTS}}),
        (tuned("classify")[0], {"/predict": {"inputs": [[text] for text in TEXTS]}}),
    ]:
        wanted = [served(model).get(*request) for request in bodies.items()]
        with stand_in_device() as calls, serving(model, device=None) as server:
            assert_alike([server.get(*request) for request in bodies.items()], wanted)
        assert calls["linear"]
