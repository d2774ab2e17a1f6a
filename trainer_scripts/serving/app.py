"""The routes."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.exceptions import HTTPException

from tokenization.errors import InputError

from ..inference.batching import NotFiniteError
from . import requests
from .batcher import Batcher, Work
from .guard import Guard, as_json, refused
from .limits import MOST_IN_FLIGHT, MOST_INPUTS, Refusal, check_count
from .service import Service

log = logging.getLogger(__name__)

ROUTES: dict[str, tuple[str, type[requests.Body]]] = {
    "/": ("infer", requests.Infer),
    "/predict": ("predict", requests.Predict),
    "/rerank": ("rerank", requests.Rerank),
    "/embed": ("embed", requests.Embed),
    "/v1/embeddings": ("embed_as_openai", requests.OpenAIEmbed),
    "/tokenize": ("tokenize", requests.Tokenize),
}
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "int8": "int8"}


class Metrics:
    """Under the names that Text Embeddings Inference's dashboards read."""

    def __init__(self, batcher: Batcher) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("te_request_count", "Requests for the model", registry=registry)
        self.successes = Counter("te_request_success", "Requests that were answered", registry=registry)
        self.failures = Counter("te_request_failure", "Requests that were refused", ["err"], registry=registry)
        self.seconds = Histogram("te_request_duration", "Seconds from request to answer", registry=registry)
        counts = partial(Histogram, buckets=[2**n for n in range(13)], registry=registry)
        self.sizes = counts("te_batch_next_size", "Sequences in a batch")
        self.tokens = counts("te_batch_next_tokens", "Tokens in a batch")
        Gauge("te_queue_size", "Requests that wait for the model", registry=registry).set_function(batcher.__len__)
        batcher.on_batch = self.count_batch

    def count_batch(self, sequences: list[list[int]]) -> None:
        self.sizes.observe(len(sequences))
        self.tokens.observe(sum(map(len, sequences)))


def build_app(service: Service, batcher: Batcher, key: str | None) -> FastAPI:
    metrics, served = Metrics(batcher), f"It serves POST {', '.join(service.examples)}: see /docs."
    asks_for_key = [Depends(HTTPBearer(auto_error=False))] if key else []  # So that /docs has a place to type it.
    app = FastAPI(title=service.name, version=version("roberta-repro"), redoc_url=None, dependencies=asks_for_key)

    def refuse(refusal: Refusal, path: str) -> Response:
        metrics.failures.labels(refusal.kind.lower()).inc()
        return refused(refusal, path)

    async def explain(request: Request, error: Exception) -> Response:
        return refuse(_as_refusal(error, request.url.path, served), request.url.path)

    def route(path: str, plan: Callable[[Any], Work], kind: Any) -> Callable[..., Any]:
        async def answer(body: Annotated[kind, Body(examples=[service.examples[path]])]) -> Response:
            metrics.requests.inc()
            try:
                check_count(len(body.batch))
                with metrics.seconds.time():
                    response = as_json(await asyncio.wrap_future(batcher.submit(partial(plan, body))))
            except Exception as error:
                return refuse(_as_refusal(error, path, served), path)
            metrics.successes.inc()
            return response

        return answer

    async def unserved(request: Request) -> Response:
        return refuse(Refusal(424, f"This model cannot serve {request.url.path}. {served}"), request.url.path)

    for path, (method, kind) in ROUTES.items():
        endpoint = route(path, getattr(service, method), kind) if path in service.examples else unserved
        app.post(path, name=method, include_in_schema=path in service.examples)(endpoint)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/info")
    async def info() -> Response:
        model = {"model_id": service.name, "model_dtype": DTYPES[service.loaded.precision]}
        limits = {"max_concurrent_requests": MOST_IN_FLIGHT, "max_client_batch_size": MOST_INPUTS}
        limits |= {"max_input_length": service.encoder.max_length, "max_batch_tokens": batcher.budget}
        rest = {"auto_truncate": False, "tokenization_workers": 1, "version": app.version}
        return as_json({**model, "model_type": service.model_type(), **limits, **rest, "routes": [*service.examples]})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for failure in (RequestValidationError, HTTPException):
        app.add_exception_handler(failure, explain)
    app.add_middleware(Guard, key=key, refuse=refuse)
    return app


def _as_refusal(error: Exception, path: str, served: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
        if fault["type"] == "json_invalid" or len(fault["loc"]) < 2:
            return Refusal(
                400, "The body is no JSON object. Send one, as Content-Type: application/json.", "Validation"
            )
        field = ".".join(map(str, fault["loc"][1 : 3 if fault["loc"][1] == "parameters" else 2]))
        shapes = " A pair is [text, text], and a batch [[text], [text, text]]." if path == "/predict" else ""
        return Refusal(422, f"{field[:80]}: {fault['msg']}.{shapes} See /docs.")
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}. {served}", "Validation")
    if isinstance(error, NotFiniteError):
        return Refusal(424, "The model gives NaN or infinity for this input. Its weights may be damaged.")
    if isinstance(error, InputError):
        return Refusal(422, str(error))
    log.error(f"A request failed with {type(error).__name__}.")  # Its message may quote the text.
    return Refusal(424, f"Inference failed with {type(error).__name__}.")
