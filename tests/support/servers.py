"""Servers on the loopback interface, and a plain client for them."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from json import dumps, loads

import pytest

from trainer_scripts.serving.app import build_app, service_for
from trainer_scripts.serving.batcher import Batcher
from trainer_scripts.serving.server import build_server
from trainer_scripts.settings import PredictorSettings


@dataclass
class Running:
    port: int
    batcher: Batcher | None = None
    service: object = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, **headers):
        """Returns the connection, on which the answer will come."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = dumps(body) if isinstance(body, dict | list) else body
        connection.request(
            "GET" if body is None else "POST", path, content, {"Content-Type": "application/json"} | headers
        )
        return connection

    def answer(self, connection):
        with closing(connection):
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, loads(text) if "json" in response.getheader("Content-Type", "") else text

    def ask(self, path, body=None, **headers):
        return self.answer(self.send(path, body, **headers))

    def get(self, path, body=None):
        status, content = self.ask(path, body)
        assert status == 200, content
        return content


@contextmanager
def serving(model, device="cpu", key=None, most_inputs=None):
    """A server for a model's folder, on the loopback interface."""
    with closing(Batcher(256)) as batcher:
        service, listener = service_for(PredictorSettings(model, device=device)), socket.create_server(("127.0.0.1", 0))
        server = build_server(build_app(service, batcher, key, most_inputs))
        running = Running(listener.getsockname()[1], batcher, service)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield running
        finally:
            server.should_exit = True
            thread.join(10)


@pytest.fixture(scope="session")
def served(base, tuned):
    """A server that stays up, for a kind of data or a model's folder."""
    running = {}

    def start(kind, key=None, most_inputs=None):
        if (kind, key, most_inputs) not in running:
            model = base if kind == "base" else tuned(kind)[0] if isinstance(kind, str) else kind
            running[kind, key, most_inputs] = stack.enter_context(serving(model, key=key, most_inputs=most_inputs))
        return running[kind, key, most_inputs]

    with ExitStack() as stack:
        yield start
