"""A request's way from its bytes to its response, and the metrics of that."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Gauge, Histogram
from starlette.responses import Response

from ..inference.answers import marked
from . import requests
from .batcher import Batcher
from .guard import as_json
from .limits import check_count
from .service import Service, Work

T = TypeVar("T")

ROUTES: dict[str, tuple[str, type[requests.Body]]] = {
    "/": ("infer", requests.Infer),
    "/predict": ("predict", requests.Predict),
    "/rerank": ("rerank", requests.Rerank),
    "/embed": ("embed", requests.Embed),
    "/v1/embeddings": ("embed_as_openai", requests.OpenAIEmbed),
    "/similarity": ("similarity", requests.Similarity),
    "/tokenize": ("tokenize", requests.Tokenize),
}
# A request within both costs milliseconds to parse, tokenize and answer.
SHORT_BYTES, SHORT_INPUTS = 16_384, 32
MOST_LONG_AT_ONCE = 32  # The others wait as bytes, which take far less memory than tokens.
LONGEST_HEADER = 2000


class Answering:
    """Answers requests. Parsing, tokenizing and writing have one thread for short requests and another for long."""

    def __init__(self, service: Service, batcher: Batcher) -> None:
        self.service, self.batcher, self.metrics = service, batcher, Metrics(batcher)
        self.short, self.long = ThreadPoolExecutor(1, "short"), ThreadPoolExecutor(1, "long")
        self.long_turns = asyncio.Semaphore(MOST_LONG_AT_ONCE)

    async def answer(self, path: str, content: bytes) -> Response:
        (method, kind), is_long, started = ROUTES[path], len(content) > SHORT_BYTES, time.perf_counter()
        async with self.long_turns if is_long else nullcontext():
            parse = partial(requests.parsed, kind, content, path)
            body = await self._on_thread(is_long, partial(_then_rest, parse) if is_long else parse)
            check_count(count := len(body.batch), self.service.most_inputs)
            is_long, size = is_long or count > SHORT_INPUTS, "batch" if count > 1 else "single"
            self.metrics.requests.labels(size).inc()
            work = await self._on_thread(is_long, lambda: getattr(self.service, method)(body))
            outputs = await self.outputs(work)
            response = await self._on_thread(is_long, lambda: as_json(work.answer(outputs)))
        if truncated := marked(item.truncated for item in work.encoded):
            response.headers.update({"x-truncated": str(len(truncated)), "x-truncated-inputs": _ranges(truncated)})
            self.metrics.truncated.inc(len(truncated))
        self.metrics.successes.labels(size).inc()
        self.metrics.seconds.observe(time.perf_counter() - started)
        return response

    async def outputs(self, work: Work) -> list[list[Any]]:
        if not work.run:
            return []
        sequences = [sequence for item in work.encoded for sequence in item.sequences]
        rows = iter(await asyncio.wrap_future(self.batcher.submit(sequences, work.run)))
        return [list(itertools.islice(rows, len(item.sequences))) for item in work.encoded]

    async def is_healthy(self) -> bool:
        """Whether the model works. After a batch has failed, a text of our own shows if the input was at fault."""
        if self.batcher.is_failing:
            probe = requests.Infer(**self.service.examples["/"])
            await asyncio.gather(self.outputs(self.service.infer(probe)), return_exceptions=True)
        return not self.batcher.is_failing

    async def _on_thread(self, is_long: bool, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future((self.long if is_long else self.short).submit(function))


def _then_rest(function: Callable[[], T]) -> T:
    """Call a function that holds the GIL throughout, and then rest as long, so that short requests get to run."""
    started = time.perf_counter()
    try:
        return function()
    finally:
        time.sleep(time.perf_counter() - started)


def _ranges(positions: list[int]) -> str:
    """Positions as ranges, such as 0-3,7. Proxies refuse a long header, so it may end in an ellipsis."""
    runs = (
        [position for _, position in run] for _, run in itertools.groupby(enumerate(positions), lambda x: x[1] - x[0])
    )
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if len(text) <= LONGEST_HEADER else f"{text[:LONGEST_HEADER].rpartition(',')[0]},..."


class Metrics:
    """What Prometheus reads, under the names that Text Embeddings Inference's dashboards ask for."""

    def __init__(self, batcher: Batcher) -> None:
        self.registry = registry = CollectorRegistry()
        counter = partial(Gauge, registry=registry)  # A `Counter` would add _total to its name.
        self.requests = counter("te_request_count", "Requests for the model", ["method"])
        self.successes = counter("te_request_success", "Requests that were answered", ["method"])
        self.failures = counter("te_request_failure", "Requests that were refused", ["err"])
        self.truncated = counter("te_request_truncated", "Inputs that were cut to fit the model")
        self.seconds = Histogram("te_request_duration", "Seconds from request to answer", registry=registry)
        counts = partial(Histogram, buckets=[2**n for n in range(13)], registry=registry)
        self.sizes = counts("te_batch_next_size", "Sequences in a batch")
        self.tokens = counts("te_batch_next_tokens", "Tokens in a batch")
        Gauge("te_queue_size", "Requests that wait for the model", registry=registry).set_function(batcher.__len__)
        batcher.on_batch = self.count_batch

    def count_batch(self, sequences: list[Sized]) -> None:
        self.sizes.observe(len(sequences))
        self.tokens.observe(sum(map(len, sequences)))
