"""What stands before every route: the key, the limits, and the watch for a client that has gone."""

import asyncio
import hmac
import json
from collections.abc import Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .limits import CLIENT_SECONDS, LARGEST_BODY, LARGEST_OPENAI_BODY, MOST_IN_FLIGHT, Refusal

OPEN_ROUTES = ("/", "/health", "/ping", "/metrics", "/docs", "/openapi.json")  # For GET.
OPENAI_ROUTES = ("/v1/", "/embeddings")


def as_json(content: Any, status: int = 200) -> Response:
    # Each array is converted by a call of its own, so other threads get to run between them.
    text = json.dumps(content, separators=(",", ":"), default=lambda array: array.tolist())
    return Response(text, status, media_type="application/json")


def refused(refusal: Refusal, path: str) -> Response:
    error: dict[str, Any] = {"error": str(refusal), "error_type": refusal.kind}
    if path.startswith(OPENAI_ROUTES):  # OpenAI's client looks for these under "error", and other clients beside it.
        details = {"message": str(refusal), "code": refusal.status, "type": refusal.kind}
        error |= {"error": details, **details}
    return as_json(error, refusal.status)


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, refuse: Callable[[Refusal, str], Response]) -> None:
        self.app, self.key, self.refuse, self.in_flight = app, key, refuse, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http" and (scope["method"] == "POST" or scope["path"] not in OPEN_ROUTES):
                self._check_key(Headers(scope=scope))
            await (self._admit if scope.get("method") == "POST" else self.app)(scope, receive, send)
        except Refusal as refusal:
            await self.refuse(refusal, scope["path"])(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if self.key and not (hmac.compare_digest(token.strip(), self.key.encode()) and scheme.lower() == b"bearer"):
            raise Refusal(401, "This server needs its key. Send the header Authorization: Bearer KEY.")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.in_flight >= MOST_IN_FLIGHT:
            raise Refusal(429, f"{MOST_IN_FLIGHT} requests are in flight, which is the limit. Try again later.")
        self.in_flight += 1
        try:
            if (body := await _read_body(scope, receive)) is not None:
                await self._answer_unless_gone(scope, body, receive, send)
        finally:
            self.in_flight -= 1

    async def _answer_unless_gone(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def whole_body() -> Message:
            return {"type": "http.request", "body": body}

        answering, leaving = asyncio.ensure_future(self.app(scope, whole_body, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """A request's body, within the limits on its size and time. None if the client has gone."""
    body, declared, has_more = bytearray(), int(Headers(scope=scope).get("content-length", 0)), True
    largest = LARGEST_OPENAI_BODY if scope["path"].startswith(OPENAI_ROUTES) else LARGEST_BODY
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            while has_more and max(declared, len(body)) <= largest:
                if (message := await receive())["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {CLIENT_SECONDS} seconds. Send it again.") from None
    if max(declared, len(body)) > largest:
        raise Refusal(413, f"The body has over {largest:,} bytes, the limit. Send less at a time.")
    return bytes(body)
