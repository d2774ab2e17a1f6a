"""Servers on the loopback interface, and a plain client for them."""

import socket
import threading
from contextlib import ExitStack, closing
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


@pytest.fixture(scope="session")
def served(base, tuned):
    """A server on the loopback interface, for a kind of data or a model's folder."""
    running = {}

    def start(kind, key=None, most_inputs=None):
        if (kind, key, most_inputs) not in running:
            model = base if kind == "base" else tuned(kind)[0] if isinstance(kind, str) else kind
            batcher, listener = stack.enter_context(closing(Batcher(256))), socket.create_server(("127.0.0.1", 0))
            app = build_app(service := service_for(PredictorSettings(model, device="cpu")), batcher, key, most_inputs)
            server = build_server(app)
            running[kind, key, most_inputs] = Running(listener.getsockname()[1], batcher, service)
            (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
            stack.callback(thread.join, 10)
            stack.callback(setattr, server, "should_exit", True)
        return running[kind, key, most_inputs]

    with ExitStack() as stack:
        yield start
