"""What Prometheus reads, under the names that Text Embeddings Inference's dashboards ask for."""

from collections.abc import Sized
from functools import partial

from prometheus_client import CollectorRegistry, Gauge, Histogram

from .batcher import Batcher


class Metrics:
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
