"""The `serve` command: the socket, the signals and the key."""

import errno
import importlib.util
import ipaddress
import os
import signal
import socket
from contextlib import closing
from dataclasses import dataclass

from tokenization.errors import InputError, first_line

from ..inference.engine import batch_tokens
from ..results import Result
from ..settings import PredictorSettings, ServeSettings
from .console import Console
from .process import let_threads_take_turns

KEY = "ROBERTA_REPRO_API_KEY"


@dataclass(frozen=True)
class Serving(Result):
    model: str
    url: str
    routes: list[str]


def serve(console: Console, model: PredictorSettings, settings: ServeSettings) -> None:
    if missing := [
        name for name in ("fastapi", "uvicorn", "httptools", "prometheus_client") if not importlib.util.find_spec(name)
    ]:
        raise InputError(f'serve needs {", ".join(missing)}. In the project\'s folder, run: pip install ".[serve]"')
    from ..serving.app import build_app, service_for
    from ..serving.batcher import Batcher
    from ..serving.server import build_server

    if not (key := os.environ.get(KEY, "").strip()) and KEY in os.environ:
        raise InputError(f"{KEY} is empty. Give it a key, or unset it to serve without one.")
    if key and settings.no_key:
        raise InputError(f"`no_key` was given, and {KEY} is set. Leave one out.")
    with _listening(settings.host, settings.port, allows_others=bool(key) or settings.no_key) as listener:
        address, port = listener.getsockname()[:2]
        service = service_for(model)
        service.loaded.copies_weights = True  # A new model is often copied over one that is being served.
        with closing(Batcher(batch_tokens(service.loaded.device))) as batcher:
            # On the thread that will run it: torch keeps threads for each caller, and two teams would wake slowly.
            batcher.call(service.loaded.load)
            server = build_server(build_app(service, batcher, key, settings.max_inputs))
            let_threads_take_turns()
            signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again when it has finished.
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
            console.show(Serving(model.model, url, list(service.examples)), f"Try it at {url}/docs. Ctrl-C stops it.")
            server.run([listener])


def _listening(host: str, port: int, allows_others: bool) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not allows_others and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"Anyone who can reach {address[0]} could use this model. Set {KEY} to require a key, or give `no_key`."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = "the port is taken" if getattr(error, "errno", None) == errno.EADDRINUSE else first_line(error)
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. Give another `port` or `host`.") from None
    return socket.socket(family, kind, protocol, listener.detach())  # asyncio sends at once only if it is told TCP.
