"""What runs on each Dask worker: a server for each of its devices."""

import asyncio
import hashlib
import logging
import shutil
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import dask
import distributed

from farcall.launcher import command_line
from farcall.pool.blob_cache import BlobCache
from farcall.pool.device import Access, Device
from farcall.pool.jobs import Job, Outcome, matching
from farcall.transport.channels import TLS
from farcall_vm.errors import NotFound, ResourceExhausted
from farcall_vm.target.detect import usable_cores
from farcall_vm.target.gpus import offered_targets, one_by_one
from farcall_vm.target.target import Target

T = TypeVar("T")

PLUGIN_NAME = "farcall"
# How long a device waits for a client that asked for it, and may have died since.
_RESERVATION = 10.0
_DEFAULT_FLAGS = {"resume_grace": 5.0, "drain_time": 0}


@dataclass(frozen=True)
class Recipe:
    """How the servers of a cluster are started."""

    targets: tuple[str, ...] | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    tls: bool | TLS | None = None

    def digest(self) -> str:
        text = repr((self.targets, sorted(command_line(self.flags))))
        return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Report:
    host: str
    targets: list[Target]
    # The matching devices that nobody has leased. The lower the number, the sooner one is had:
    # idle ones come first, and of those alike, one that the asker has reserved.
    free: dict[int, int]
    missing: list[str]


class Node:
    def __init__(self, recipe: Recipe, host: str, threads: int, scratch: Path) -> None:
        self._host = host
        self._blobs = BlobCache(scratch)
        self._changed = threading.Condition()
        self._busy: set[int] = set()
        self._reservations: dict[int, tuple[str, float]] = {}
        self._devices: list[Device] = []
        with ExitStack() as stack:
            stack.callback(self._blobs.close)
            for index, (target, variables) in enumerate(one_by_one(_targets(recipe, threads))):
                store = scratch / f"farcall-store-{index}"
                stack.callback(shutil.rmtree, store, ignore_errors=True)
                flags = {**_DEFAULT_FLAGS, "host": host, **recipe.flags}
                flags |= {"target": target, "store": store}
                self._devices.append(Device(flags, recipe.tls, variables))
                stack.callback(self._devices[-1].stop)
            self.close = stack.pop_all().close

    def report(
        self, target: str | Target | None, digests: Collection[str] = (), ticket: str | None = None
    ) -> Report:
        targets = [device.target for device in self._devices]
        free = {
            index: 2 * (index in self._busy) + (self._reserver(index) is None)
            for index in matching(target, targets)
            if self._reserver(index) in (None, ticket) and not self._devices[index].is_leased()
        }
        return Report(self._host, targets, free, self._blobs.find_missing(digests))

    def receive(self, sender: str, digest: str, size: int, piece: bytes) -> bool:
        try:
            self._blobs.append(sender, digest, size, piece)
        except FileNotFoundError:  # The node is closing.
            raise
        except OSError as error:  # It would pass for a lost worker, and be sent again for ever.
            raise ResourceExhausted(
                f"the worker on {self._host} cannot keep the executable: {error.strerror}"
            ) from None
        return True

    def reserve(self, index: int, ticket: str) -> Access | None:
        """Keep further tasks off a device, and give its address once the last one has ended."""
        with self._changed:
            if self._reserver(index) not in (None, ticket):
                return None
            self._reservations[index] = ticket, time.monotonic() + _RESERVATION
            if not self._changed.wait_for(lambda: index not in self._busy, 0.5):
                return None
        return self._devices[index].vacate()

    def unreserve(self, ticket: str) -> None:
        with self._changed:
            self._reservations = {i: r for i, r in self._reservations.items() if r[0] != ticket}

    def run(self, job: Job, inputs: list[bytes], is_wanted: Callable[[], bool]) -> Outcome | None:
        """None if every matching device is leased."""
        untried = matching(job.target, [device.target for device in self._devices])
        while (index := self._take(untried)) is not None:
            try:
                if not is_wanted():
                    return None
                if outcome := self._devices[index].run(job, self._blobs, inputs, is_wanted):
                    return outcome
                untried.remove(index)
            finally:
                with self._changed:
                    self._busy.remove(index)
                    self._changed.notify_all()
        return None

    def _take(self, indexes: list[int]) -> int | None:
        with self._changed:
            while unreserved := [index for index in indexes if not self._reserver(index)]:
                for index in unreserved:
                    if index not in self._busy:
                        self._busy.add(index)
                        return index
                self._changed.wait()
        return None

    def _reserver(self, index: int) -> str | None:
        ticket, end = self._reservations.get(index, (None, 0.0))
        return ticket if time.monotonic() < end else None


def _targets(recipe: Recipe, threads: int) -> list[str]:
    # Workers differ, so a worker's own configuration comes first.
    targets = dask.config.get("farcall.target", recipe.targets)
    if targets is None:
        has_gpus = any(target.kind == "cuda" for target in offered_targets())
        return [f"llvm -num-cores={min(threads, usable_cores())}", *["cuda"] * has_gpus]
    return [targets] if isinstance(targets, str) else [str(Target(each)) for each in targets]


class NodePlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """Dask sets it up on every worker, those that join or restart later included."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.node: Node | None = None

    async def setup(self, worker: Any) -> None:
        logging.getLogger("distributed.worker").addFilter(_is_news)
        arguments = self._recipe, worker.ip, worker.state.nthreads, Path(worker.local_directory)
        self.node = await asyncio.to_thread(Node, *arguments)

    async def teardown(self, worker: Any) -> None:
        node, self.node = self.node, None
        if node is not None:
            # Not in a thread, since none can be started while the interpreter exits.
            node.close()


def _is_news(record: logging.LogRecord) -> bool:
    """A worker would log each question that it is asked, several times a second."""
    return record.args != (on_node.__name__,)


def _node_of(worker: Any) -> Node | None:
    return getattr(worker.plugins.get(PLUGIN_NAME), "node", None)


async def on_node(method: Callable[..., T], *args: Any, dask_worker: Any) -> T | None:
    node = _node_of(dask_worker)
    return None if node is None else await asyncio.to_thread(method, node, *args)


def run_chunk(job: Job, inputs: list[bytes]) -> Outcome | None:
    worker = distributed.get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    node = _node_of(worker)
    return node.run(job, inputs, lambda: task.state != "cancelled") if node and task else None


def check_some_match(
    target: str | Target | None, workers: list[str], reports: Mapping[str, Report]
) -> None:
    """Waiting makes sense only while a device is busy, or workers have yet to come up."""
    if len(reports) < max(len(workers), 1):
        return
    if not any(matching(target, report.targets) for report in reports.values()):
        offered = sorted({str(each) for report in reports.values() for each in report.targets})
        raise NotFound(
            f"no device of the pool matches {str(target)!r:.200}. "
            f"Its Targets are: {'; '.join(offered) or 'none'}"
        )
