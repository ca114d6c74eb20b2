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
from farcall_server.monitoring.journal import CALLS, WORKER_RESTARTS, Histogram, Tally, error_name
from farcall_server.sessions.table import SessionTable
from farcall_vm.errors import Unavailable

_SCRAPE_WAIT = 10.0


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
        state, own = self._models.state, Tally()
        own.add(state.journal.tally)
        for supervisor in state.supervisors:
            if supervisor.worker is not None:
                own.add(supervisor.worker.tally)
        tallies = {"": own}
        tallies |= {version.name: version.supervisor.tally for version in self._models}
        by_model = ["model"]
        calls = CounterMetricFamily("farcall_calls", "Finished calls.", labels=by_model)
        errors = CounterMetricFamily("farcall_errors", "Failed calls.", labels=["model", "error"])
        restarts = CounterMetricFamily(
            "farcall_worker_restarts", "Workers that died.", labels=by_model
        )
        for model, tally in tallies.items():
            calls.add_metric([model], tally.events[CALLS])
            restarts.add_metric([model], tally.events[WORKER_RESTARTS])
            for kind in Failure.Kind.values():
                errors.add_metric([model, error_name(kind)], tally.errors[kind])
        yield from (calls, errors, restarts)
        latency = {model: tally.latency for model, tally in tallies.items()}
        yield _histograms("farcall_call_seconds", "From arrival to reply.", latency)
        queue_time = {model: tally.queue_time for model, tally in tallies.items()}
        yield _histograms("farcall_queue_seconds", "The part not spent running.", queue_time)
        batch_rows = {model: tally.batch_rows for model, tally in tallies.items() if model}
        yield _histograms("farcall_batch_rows", "Rows in each batch.", batch_rows)
        first_value = {model: tally.first_value for model, tally in tallies.items() if model}
        yield _histograms("farcall_first_value_seconds", "To a stream's first value.", first_value)
        value_gap = {model: tally.value_gap for model, tally in tallies.items() if model}
        yield _histograms("farcall_value_gap_seconds", "Between a stream's values.", value_gap)

    def _levels(self) -> Iterator[Metric]:
        # Those of sessions, and those that are kept for stateless calls.
        own = [each for each in self._models.state.supervisors if not each.is_model]
        groups = {"": own} | {version.name: [version.supervisor] for version in self._models}
        memory = GaugeMetricFamily("farcall_memory_bytes", "Of workers.", labels=["model"])
        queued = GaugeMetricFamily("farcall_queued_calls", "Waiting or running.", labels=["model"])
        for model, supervisors in groups.items():
            memory.add_metric([model], sum(each.measure_memory() for each in supervisors))
            queued.add_metric([model], sum(each.queued_calls for each in supervisors))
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
        *counts, total = histogram.cells
        family.add_metric(
            [model], list(zip(bounds, itertools.accumulate(counts), strict=True)), total
        )
    return family
