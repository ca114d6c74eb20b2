"""Prometheus metrics, served over HTTP on a port of their own."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from farcall_protos.v1.session_pb2 import Failure
from farcall_server.models.catalog import Catalog
from farcall_server.monitoring.journal import Histogram, error_name
from farcall_server.sessions.table import SessionTable
from farcall_server.workers.supervisor import Supervisor
from farcall_vm.errors import Unavailable

_SCRAPE_WAIT = 10.0
_ERRORS = list(map(error_name, Failure.Kind.values()))


@contextmanager
def serving_metrics(
    host: str, port: int, models: Catalog, sessions: SessionTable
) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_ServerCollector(models, sessions))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise Unavailable(f"cannot serve metrics on port {port}: {error.strerror}") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


class _ServerCollector(Collector):
    """A label is an error's kind or a served model's name, and so never text from a call."""

    def __init__(self, models: Catalog, sessions: SessionTable) -> None:
        self._models = models
        self._sessions = sessions
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        """Called on the HTTP server's thread, whereas the event loop owns what is counted."""

        async def gather() -> list[Metric]:
            return [*self._counts(), *self._levels()]

        return asyncio.run_coroutine_threadsafe(gather(), self._loop).result(_SCRAPE_WAIT)

    def _counts(self) -> Iterator[Metric]:
        tallies = {"": self._models.state.journal.tally}
        tallies |= {version.name: version.supervisor.tally for version in self._models}
        by_model = ["model"]
        calls = CounterMetricFamily("farcall_calls", "Finished calls.", labels=by_model)
        errors = CounterMetricFamily("farcall_errors", "Failed calls.", labels=["model", "error"])
        restarts = CounterMetricFamily(
            "farcall_worker_restarts", "Workers that died.", labels=by_model
        )
        for model, tally in tallies.items():
            calls.add_metric([model], tally.calls)
            restarts.add_metric([model], tally.worker_restarts)
            for error in _ERRORS:
                errors.add_metric([model, error], tally.errors[error])
        yield from (calls, errors, restarts)
        latency = {model: tally.latency for model, tally in tallies.items()}
        yield _histograms("farcall_call_seconds", "From arrival to reply.", latency)
        queue_time = {model: tally.queue_time for model, tally in tallies.items()}
        yield _histograms("farcall_queue_seconds", "The part not spent running.", queue_time)
        batch_rows = {model: tally.batch_rows for model, tally in tallies.items() if model}
        yield _histograms("farcall_batch_rows", "Rows in each batch.", batch_rows)

    def _levels(self) -> Iterator[Metric]:
        # Those of sessions, and those that are kept for stateless calls.
        own = [each for each in self._models.state.supervisors if type(each) is Supervisor]
        groups = {"": own} | {version.name: [version.supervisor] for version in self._models}
        memory = GaugeMetricFamily("farcall_memory_bytes", "Of workers.", labels=["model"])
        queued = GaugeMetricFamily("farcall_queued_calls", "Waiting or running.", labels=["model"])
        for model, supervisors in groups.items():
            memory.add_metric([model], sum(each.measure_memory() for each in supervisors))
            queued.add_metric([model], sum(len(each.backlog.jobs) for each in supervisors))
        versions = GaugeMetricFamily("farcall_model_version", "Being served.", labels=["model"])
        for version in self._models:
            versions.add_metric([version.name], version.number)
        yield from (memory, queued, versions)
        yield GaugeMetricFamily("farcall_sessions", "Open sessions.", len(list(self._sessions)))
        yield GaugeMetricFamily("farcall_store_bytes", "Uploads.", self._models.state.store.size)


def _histograms(name: str, documentation: str, by_model: dict[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, documentation, labels=["model"])
    for model, histogram in by_model.items():
        bounds = map(floatToGoString, (*histogram.bounds, float("inf")))
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        family.add_metric([model], buckets, histogram.total)
    return family
