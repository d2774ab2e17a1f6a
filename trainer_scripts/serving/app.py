"""The routes."""

import logging
import traceback
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tokenization.errors import InputError

from ..checkpoints.description import describe
from ..inference.embedder import Embedder
from ..inference.engine import NotFiniteError
from ..inference.masked_lm import MaskedLM
from ..inference.predictor import Predictor
from ..settings import MOST_INPUTS, EmbedderSettings, PredictorSettings
from . import requests
from .answering import ROUTES, Answering
from .batcher import Batcher
from .embedding import Embedding, Filling
from .guard import Guard, as_json, refused
from .limits import MOST_IN_FLIGHT, Refusal
from .predicting import predicting
from .service import Service

log = logging.getLogger(__name__)

OTHER_NAMES = {"/v1/embeddings": ["/embeddings"]}
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "int16": "int16", "int8": "int8"}


def service_for(settings: PredictorSettings) -> Service:
    """The service that suits a model's head. Its weights are not loaded yet."""
    kind = describe(settings.model).kind
    if kind == "fine-tuned":
        return predicting(Predictor(settings))
    embedder = Embedder(EmbedderSettings.of(settings))
    return Embedding(embedder, embedder) if kind == "embedder" else Filling(MaskedLM(settings), embedder)


def build_app(service: Service, batcher: Batcher, key: str | None, most_inputs: int | None = None) -> FastAPI:
    service.most_inputs = most_inputs or MOST_INPUTS
    answering = Answering(service, batcher)
    served = f"It serves POST {', '.join(service.examples)}: see /docs."
    asks_for_key = [Depends(HTTPBearer(auto_error=False))] if key else []  # So that /docs has a place to type it.
    app = FastAPI(title=service.name, version=version("roberta-repro"), redoc_url=None, dependencies=asks_for_key)

    def refuse(refusal: Refusal, path: str) -> Response:
        answering.metrics.failures.labels(refusal.kind.lower()).inc()
        return refused(refusal, path)

    async def explain(request: Request, error: Exception) -> Response:
        return refuse(_as_refusal(error, served), request.url.path)

    def route(path: str) -> Callable[..., Any]:
        async def answer(request: Request) -> Response:
            try:
                if path not in service.examples:
                    raise Refusal(424, f"This model cannot serve {path}. {served}")
                return await answering.answer(path, await request.body())
            except Exception as error:
                return await explain(request, error)

        return answer

    for path, (method, kind) in ROUTES.items():
        described = _described(path, kind, service.examples.get(path))
        app.post(path, name=method, include_in_schema=path in service.examples, openapi_extra=described)(route(path))
        for other in OTHER_NAMES.get(path, []):
            app.post(other, include_in_schema=False)(route(path))

    @app.get("/", include_in_schema=False)
    @app.get("/ping", include_in_schema=False)
    @app.get("/health")
    async def health(request: Request) -> Response:
        if not await answering.is_healthy():
            return refused(Refusal(503, "The model fails on every input. Restart the server.", "Unhealthy"), "/health")
        return HTMLResponse('Try the model at <a href="docs">/docs</a>.') if request.url.path == "/" else Response()

    @app.get("/info")
    async def info() -> Response:
        model = {"model_id": service.name, "served_model_name": service.name, "model_type": service.model_type()}
        limits = {"max_concurrent_requests": MOST_IN_FLIGHT, "max_client_batch_size": service.most_inputs}
        limits |= {"max_input_length": service.encoder.max_length, "max_batch_tokens": batcher.most_tokens}
        rest = {"model_dtype": DTYPES[service.loaded.precision], "auto_truncate": True, "tokenization_workers": 2}
        return as_json({**model, **limits, **rest, "version": app.version, "routes": [*service.examples]})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(answering.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_exception_handler(HTTPException, explain)
    app.add_middleware(Guard, key=key, refuse=refuse)
    return app


def _described(path: str, kind: type[requests.Body], example: Any) -> dict[str, Any]:
    """A route's body in OpenAPI. FastAPI is not given its type, since it would parse on the thread of all requests."""
    place = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = kind.model_json_schema(ref_template=f"{place}/$defs/{{model}}") | {"examples": [example]}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _as_refusal(error: Exception, served: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}. {served}", "Validation")
    if isinstance(error, NotFiniteError):
        return Refusal(424, "The model gives NaN or infinity for this input. Its weights may be damaged.")
    if isinstance(error, InputError):
        return Refusal(422, str(error))
    # The error's message may quote the text, so only its stack is logged.
    log.error(f"A request failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return Refusal(424, f"Inference failed with {type(error).__name__}.")
