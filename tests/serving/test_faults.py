import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import IncompleteRead
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.servers import Running

from trainer_scripts.serving import batcher as batching
from trainer_scripts.serving import guard, limits
from trainer_scripts.serving import server as protocol
from trainer_scripts.serving.batcher import Batcher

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
    batcher.submit([()], lambda _: [began.set() or release.wait(60)])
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


def sums(sequences):
    if [13] in sequences:
        raise ValueError
    return list(map(sum, sequences))


def test_waiting_work_shares_batches_takes_turns_and_fails_alone():
    with closing(Batcher(4)) as batcher:
        batches = []

        def run(sequences):
            batches.append(sequences)
            return sums(sequences)

        with held(batcher):
            works = [[[n] for n in range(6)], [[13]], [[7]], [[8]]]
            long, bad, gone, short = (batcher.submit(sequences, run) for sequences in works)
            gone.cancel()
        assert (long.result(), short.result(), type(bad.exception())) == (list(range(6)), [8], ValueError)
    assert batches == [[[0], [13], [8], [1]], [[0]], [[13]], [[8]], [[1]], [[2], [3], [4], [5]]]


@given(st.integers(1, 20), st.integers(0, 60))
def test_a_short_request_waits_for_one_batch_however_many_long_ones_are_ahead(long_requests, batches_before):
    with closing(Batcher(256)) as batcher:
        batches, short = [], []

        def run(sequences):
            if len(batches) == batches_before:
                short.append(batcher.submit([[7] * 20], run))
            batches.append(sequences)
            return sums(sequences)

        with held(batcher):
            long = [batcher.submit([[1] * 512] * 64, run) for _ in range(long_requests)]
        assert long[-1].result() == [512] * 64 and short[0].result() == [140]
    assert batches[batches_before + 1] == [[7] * 20]


def test_a_batch_is_sized_by_the_time_that_the_last_ones_took(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(batching, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def a_hundred_tokens_a_second(sequences):
        clock[0] += sum(map(len, sequences)) / 100
        return sums(sequences)

    with closing(Batcher(2048)) as batcher:
        batcher.on_batch = (batches := []).append
        batcher.submit([[1] * 10] * 100, a_hundred_tokens_a_second).result()
    assert max(map(len, batches[1:])) * 10 == pytest.approx(100 * batching.BATCH_SECONDS, abs=10)


def test_a_short_request_is_not_tokenized_behind_a_long_one(served, monkeypatch):
    server, began, release = served("classify"), threading.Event(), threading.Event()
    backend_encode = server.service.encoder.encode

    def encode(text):
        if text.startswith("Long"):
            began.set()
            release.wait(60)
        return backend_encode(text)

    monkeypatch.setattr(server.service.encoder, "encode", encode)
    long = server.send("/predict", {"inputs": "Long. " * 5000})
    began.wait(60)
    assert server.ask("/predict", {"inputs": "Short."})[0] == server.ask("/health")[0] == 200
    release.set()
    assert server.answer(long)[0] == 200


def test_targets_take_their_turns_in_the_batcher(served, monkeypatch):
    monkeypatch.setattr(served("base").batcher, "on_batch", (batches := []).append)
    served("base").get("/", {"inputs": "The <mask> wrote.", "parameters": {"targets": ["zebra", "quay"]}})
    assert sum(map(len, batches)) > 4
    many = {"inputs": "The <mask> wrote.", "parameters": {"targets": [f"{n}" + "x" * 30 for n in range(30)]}}
    assert served("base").ask("/", many)[0] == 413


def test_a_field_that_no_model_reads_is_not_walked(served):
    deep = json.loads("[" * 900 + "]" * 900)  # Walking it would pass the limit on recursion.
    assert served("classify").get("/", {"inputs": [{"text": "a", "x": deep}]}) == served("classify").get(
        "/", {"inputs": "a"}
    )


def test_health_follows_the_model_and_not_one_bad_input(served, monkeypatch, caplog):
    server, forward = served("classify"), served("classify").service.loaded.engine.run
    with monkeypatch.context() as patch:
        patch.setattr(server.service.loaded.engine, "run", lambda *_: 1 / 0)
        assert server.ask("/predict", {"inputs": "Private."})[0] == 424
        assert [server.ask(path)[0] for path in ("/health", "/ping", "/")] == [503] * 3
        patch.setattr(
            server.service.loaded.engine,
            "run",
            lambda ids, *rest: forward(ids, *rest) if sum(map(len, ids)) > 3 else 1 / 0,
        )
        assert (server.ask("/predict", {"inputs": "a"})[0], server.ask("/health")[0]) == (424, 200)
    assert "ZeroDivisionError" in caplog.text and "run_sequences" in caplog.text and "Private" not in caplog.text


@pytest.mark.parametrize("requests_before", [0, 1])
def test_a_client_that_never_finishes_its_headers_is_dropped(served, monkeypatch, requests_before):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", served("classify").port), timeout=60) as client:
        for _ in range(requests_before):
            client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert b"200 OK" in client.recv(999)
        client.sendall(b"POST /predict HTTP/1.1\r\nContent-")
        with suppress(ConnectionResetError):
            assert client.recv(999) == b""


def test_a_client_that_never_takes_its_answer_is_dropped(served, monkeypatch):
    dropped, server = queue.SimpleQueue(), served("classify")
    lost = protocol._Protocol.connection_lost
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 1)
    monkeypatch.setattr(protocol._Protocol, "connection_lost", lambda of, why: lost(of, why) or dropped.put(of.client))
    with closing(server.send("/tokenize", {"inputs": "1," * 100_000})) as connection:
        while dropped.get(timeout=60) != connection.sock.getsockname():
            pass  # The connection of an earlier test.
        with pytest.raises((ConnectionResetError, IncompleteRead)):
            server.answer(connection)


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
        ({"inputs": [["a"]] * 2049}, 413, "takes 2,048"),
        ({"inputs": "word " * 40, "truncate": False}, 413, "truncate"),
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
    assert [server.ask(path)[0] for path in ("/health", "/docs", "/info", "/metrics")] == [200, 200, 401, 200]
    assert (server.ask("/")[0], server.ask("/", {"inputs": "Text."})[0]) == (200, 401)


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


def test_sigterm_finishes_what_was_accepted_and_nothing_is_logged(tuned):
    command = [sys.executable, "-m", "trainer_scripts", "serve", tuned("tag")[0], "--port", "0", "--json"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"ROBERTA_REPRO_API_KEY": "secret"}, **options) as process:
        try:
            host, port = json.loads(process.stdout.readline())["url"].split(":")[1:]
            server, key = Running(int(port)), {"Authorization": "Bearer secret"}
            waiting = server.send("/", {"inputs": "The private miller wrote. " * 2000}, **key)
            wait_until(lambda: 'te_request_count{method="single"} 1' in server.ask("/metrics", **key)[1])
            process.send_signal(signal.SIGTERM)
            assert (host, server.answer(waiting)[0], process.wait(60)) == ("//127.0.0.1", 200, 0)
        finally:
            process.kill()
        logged = process.stderr.read()
    assert "private" not in logged and "secret" not in logged


def test_sigterm_has_a_deadline(tuned):
    program = "import trainer_scripts.serving.limits as x, trainer_scripts.cli as c; x.SHUTDOWN_SECONDS = 1; c.main()"
    command = [sys.executable, "-c", program, "serve", tuned("classify")[0], "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Running(int(json.loads(process.stdout.readline())["url"].rpartition(":")[2]))
            with closing(server.send("/tokenize", {"inputs": "1," * 100_000})):  # It never reads the answer.
                wait_until(lambda: 'te_request_success{method="single"} 1' in server.get("/metrics"))
                process.send_signal(signal.SIGTERM)
                assert process.wait(limits.CLIENT_SECONDS - 5) == 0
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def test_the_limit_on_inputs_can_be_set(served):
    server = served("classify", most_inputs=2)
    assert [server.ask("/predict", {"inputs": [["a"]] * count})[0] for count in (2, 3)] == [200, 413]


@pytest.mark.parametrize(
    ("kind", "path", "body", "phrase"),
    [
        ("tag", "/", {"parameters": {"aggregation_strategy": "max"}}, '"first"'),
        ("tag", "/", {"parameters": {"top_k": 2}}, "top_k has no meaning"),
        ("classify", "/", {"parameters": {"targets": ["a"]}}, "targets has no meaning"),
        ("classify", "/", {"dimensions": 2}, "dimensions has no meaning"),
        (
            "base",
            "/",
            {"inputs": ["a <mask>", "b <mask>"]},
            "send one text with <mask>. To embed any texts, send them to /embed",
        ),
        ("base", "/embed", {"prompt_name": "title"}, "declares no prompt called"),
        ("base", "/tokenize", {"prompt_name": "title"}, "declares no prompt called"),
    ],
)
def test_an_option_that_would_not_be_applied_is_refused(served, kind, path, body, phrase):
    status, error = served(kind).ask(path, {"inputs": "Text."} | body)
    assert status == 422 and phrase in error["error"]
