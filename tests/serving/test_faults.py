import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_scripts.serving import guard
from trainer_scripts.serving.batcher import Batcher, Work
from trainer_scripts.tasks.task import Encoded

WORDS = [
    "inputs",
    "input",
    "text",
    "text_pair",
    "question",
    "context",
    "choices",
    "top_k",
    "targets",
    "<mask>",
    "",
    " ",
]
TEXT = st.one_of(st.sampled_from([*WORDS, "a <mask> \ud800", "\0", "[1]"]), st.text(max_size=5))
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), TEXT),
    lambda inner: st.one_of(st.lists(inner, max_size=3), st.dictionaries(TEXT, inner, max_size=3)),
    max_leaves=6,
)
BODIES = st.fixed_dictionaries(
    {"inputs": VALUES}, optional=dict.fromkeys(["parameters", "input", "dimensions"], VALUES)
)


@contextmanager
def held(batcher):
    """The model's thread is busy inside this."""
    began, release = threading.Event(), threading.Event()
    batcher.submit(lambda: Work(lambda _: began.set() or release.wait(60)))
    began.wait(60)
    try:
        yield
    finally:
        release.set()


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


def summing(run, *sequences):
    return lambda: Work(lambda outputs: [int(x) for x in outputs[0]], [Encoded(list(sequences))], run)


def test_waiting_work_shares_batches_takes_turns_and_fails_alone():
    def run(sequences):
        if [13] in sequences:
            raise ValueError
        return [torch.tensor(sum(ids)) for ids in sequences]

    with closing(Batcher(4)) as batcher:
        batcher.on_batch = (batches := []).append
        with held(batcher):
            works = [[[n] for n in range(6)], [[13]], [[7]], [[8]]]
            long, bad, gone, short = (batcher.submit(summing(run, *sequences)) for sequences in works)
            gone.cancel()
        assert (long.result(), short.result(), type(bad.exception())) == (list(range(6)), [8], ValueError)
    assert batches == [[[0], [13], [8], [1]], [[2], [3], [4], [5]]]


@pytest.mark.parametrize("kind", ["base", "classify", "tag", "qa", "choice"])
@settings(max_examples=60)
@given(body=BODIES)
def test_any_body_gets_an_answer_or_a_reason(served, kind, body):
    for path in served(kind).get("/info")["routes"]:
        status, content = served(kind).ask(path, body)
        assert status == 200 or (status in (400, 413, 422) and {"error", "error_type"} <= set(content)), content


@pytest.mark.parametrize(
    ("body", "status", "phrase"),
    [
        (b"{", 400, "no JSON object"),
        (b"\xff\xfe\xfd", 400, ""),
        (b"[" * 100_000, 400, ""),
        ({"inputs": []}, 400, "no inputs"),
        ({"inputs": ["a", "b", "c"]}, 422, "[[text]"),
        ({"inputs": [["a"]] * 33}, 413, "takes 32"),
        ({"inputs": "word " * 40}, 413, "truncate"),
        ({"inputs": "a" * 2_000_000}, 413, "2,000,000 bytes"),
        ((b"a" * 500_000,) * 5, 413, "2,000,000 bytes"),  # In chunks, with no declared length.
    ],
    ids=range(9),
)
def test_a_bad_request_is_told_why(served, body, status, phrase):
    found, error = served("classify").ask("/predict", body)
    assert found == status and phrase in error["error"] and len(error["error"]) < 300


def test_a_busy_server_is_healthy_refuses_at_once_and_forgets_who_has_gone(served, monkeypatch):
    monkeypatch.setattr(guard, "MOST_IN_FLIGHT", 3)
    server, batches = served("classify"), []
    monkeypatch.setattr(server.batcher, "on_batch", batches.append)
    with held(server.batcher):
        waiting = [server.send("/predict", {"inputs": "Text."}) for _ in range(3)]
        wait_until(lambda: len(server.batcher) == 3)
        assert server.ask("/health")[0] == 200
        assert server.ask("/predict", {"inputs": "Text."})[0] == 429
        waiting.pop().close()
        wait_until(lambda: server.ask("/predict", {"inputs": []})[0] != 429)
    assert [server.answer(connection)[0] for connection in waiting] == [200, 200]
    assert list(map(len, batches)) == [2]


def test_the_key_is_needed_for_all_but_health_and_docs(served):
    server = served("classify", "secret")
    for header in ["", "secret", "Bearer secre", "Bearer secrét", "Basic secret"]:
        assert server.ask("/predict", {"inputs": "Text."}, Authorization=header)[0] == 401
    assert server.ask("/predict", {"inputs": "Text."}, Authorization="Bearer secret")[0] == 200
    assert [server.ask(path)[0] for path in ("/health", "/docs", "/info", "/metrics")] == [200, 200, 401, 401]


def test_what_cannot_be_served_gets_the_short_error(cli, base, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", base, "--port", taken.getsockname()[1]).refused("the port is taken", "--port")
    cli("serve", tmp_path, "--port", 0).refused("Cannot load")
    monkeypatch.setenv("ROBERTA_REPRO_API_KEY", "")
    cli("serve", base).refused("is empty")


def test_listening_beyond_this_machine_needs_a_key_or_the_flag(cli, tmp_path, monkeypatch):
    on_loopback = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: on_loopback(("127.0.0.1", 0)))
    command = ["serve", tmp_path, "--host", "0.0.0.0"]
    cli(*command).refused("ROBERTA_REPRO_API_KEY", "--no-key")
    cli(*command, "--no-key").refused("Cannot load")  # It got as far as the model.
    monkeypatch.setenv("ROBERTA_REPRO_API_KEY", "secret")
    cli(*command).refused("Cannot load")
    cli(*command, "--no-key").refused("Leave one out")


def test_no_route_shows_a_local_path(served, base):
    server = served("base")
    answers = [server.ask(path) for path in ("/", "/docs", "/openapi.json", "/info", "/metrics", "/absent")]
    answers += [server.ask("/v1/embeddings", body) for body in ({"input": "Text."}, {"input": 7})]
    assert str(base.parent) not in str(answers) and server.get("/info")["model_id"] == base.name


def test_sigterm_finishes_what_was_accepted_and_nothing_is_logged(tuned, client_of):
    command = [sys.executable, "-m", "trainer_scripts", "serve", tuned("tag")[0], "--port", "0", "--json"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"ROBERTA_REPRO_API_KEY": "secret"}, **options) as process:
        try:
            host, port = json.loads(process.stdout.readline())["url"].split(":")[1:]
            server, key = client_of(int(port)), {"Authorization": "Bearer secret"}
            waiting = server.send("/", {"inputs": "The private miller wrote. " * 2000}, **key)
            wait_until(lambda: "te_request_count_total 1" in server.ask("/metrics", **key)[1])
            process.send_signal(signal.SIGTERM)
            assert (host, server.answer(waiting)[0], process.wait(60)) == ("//127.0.0.1", 200, 0)
        finally:
            process.kill()
        logged = process.stderr.read()
    assert "private" not in logged and "secret" not in logged
