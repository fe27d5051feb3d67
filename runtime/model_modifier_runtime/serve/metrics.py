"""What `/metrics` shows."""

import time
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from model_modifier_runtime.serve.status import Status

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_COUNTS = tuple(1 << power for power in range(14))
_PREFIX = "model_modifier"

requests = Counter("requests", "Requests answered", ["api", "status"], _PREFIX, registry=REGISTRY)
request_seconds = Histogram("request_seconds", "Time to answer", ["api"], _PREFIX, registry=REGISTRY, buckets=_SECONDS)
queued = Gauge("queued_requests", "Requests that wait or run", (), _PREFIX, registry=REGISTRY)
batch_requests = Histogram("batch_requests", "Requests in a batch", (), _PREFIX, registry=REGISTRY, buckets=_COUNTS)
batch_tokens = Histogram("batch_tokens", "Tokens in a batch", (), _PREFIX, registry=REGISTRY, buckets=_COUNTS)
loads = Counter("loads", "Attempts to load a version", ["outcome"], _PREFIX, registry=REGISTRY)
version = Gauge("version", "The version that is served", ["model", "precision", "kernels"], _PREFIX, registry=REGISTRY)


def record(api: str, status: Status, started: float) -> None:
    """`started` is from `time.perf_counter`."""
    count, seconds = _series(api, status.http)
    count.inc()
    seconds.observe(time.perf_counter() - started)


@cache
def _series(api: str, status: int) -> tuple[Counter, Histogram]:
    return requests.labels(api, status), request_seconds.labels(api)
