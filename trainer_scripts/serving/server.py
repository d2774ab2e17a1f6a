"""uvicorn, with a deadline for all that waits on a client."""

import asyncio
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from . import limits


def build_server(app: FastAPI) -> uvicorn.Server:
    quiet: dict[str, Any] = {"access_log": False, "log_level": "critical", "ws": "none", "lifespan": "off"}
    return uvicorn.Server(
        uvicorn.Config(app, http=_Protocol, timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS, **quiet)
    )


class _Protocol(HttpToolsProtocol):
    """Drops a client that does not finish its headers, or does not take its answer."""

    _deadlines: dict[str, asyncio.TimerHandle]

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._deadlines = {}
        self._start("headers")

    def on_headers_complete(self) -> None:
        self._stop("headers")
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:  # Or else the next request's headers are here already.
            self._start("headers")
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._start("answer")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._stop("answer")
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for awaited in list(self._deadlines):
            self._stop(awaited)
        super().connection_lost(exc)

    def _start(self, awaited: str) -> None:
        self._stop(awaited)
        self._deadlines[awaited] = self.loop.call_later(limits.CLIENT_SECONDS, self.transport.abort)

    def _stop(self, awaited: str) -> None:
        if deadline := self._deadlines.pop(awaited, None):
            deadline.cancel()
