"""A pool's use of Dask: joining a cluster, asking its workers, and queueing for a turn."""

import asyncio
import atexit
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import dask
import distributed

from farcall.pool.node import PLUGIN_NAME, NodePlugin, Recipe, on_node
from farcall_vm.errors import InvalidArgument, Unavailable
from farcall_vm.target.detect import usable_cores

T = TypeVar("T")

# Dask takes minutes to give up on a silent worker, and the others must not wait for that.
_PATIENCE = 5.0
# Dask always listens for HTTP and samples itself for a dashboard, which a local pool lacks.
_UNWATCHED = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
}


class Cluster:
    def __init__(self, cluster: Any, recipe: Recipe | None) -> None:
        self.closed = False
        with ExitStack() as stack:
            if cluster is None:
                cluster = stack.enter_context(_local_cluster(recipe or Recipe()))
            if isinstance(cluster, distributed.Client):
                self.client = cluster
            else:
                self.client = _connect(cluster)
                stack.callback(self.client.close)
            self._join(recipe, stack)
            self._stack = stack.pop_all()
        atexit.register(self.close)

    def close(self) -> None:
        self.closed = True
        atexit.unregister(self.close)
        self._stack.pop_all().close()

    def close_soon(self) -> None:
        """For a collection, which may run on Dask's own thread."""
        if not self.closed:
            threading.Thread(target=self.close, name="farcall pool closer").start()

    def check_open(self) -> None:
        if self.closed:
            raise Unavailable("the pool is closed")
        if self.client.status != "running":
            raise Unavailable("the pool has lost its Dask scheduler")

    def workers(self) -> list[str]:
        self.check_open()
        try:
            return sorted(self.client.nthreads())
        except OSError as error:
            raise Unavailable(f"the pool has lost its Dask scheduler: {error}") from None

    def ask(
        self, workers: Iterable[str], method: Callable[..., T | None], *args: Any
    ) -> dict[str, T]:
        """Call a method of `Node` on each worker. Those that give no answer are left out."""
        answers: dict[str, T] = {}

        async def ask_one(worker: str) -> None:
            with suppress(TimeoutError):
                call = self.client.run(on_node, method, *args, workers=[worker], on_error="return")
                answers.update(_answered(await asyncio.wait_for(call, _PATIENCE)))

        async def ask_all() -> None:
            await asyncio.gather(*map(ask_one, workers))

        self.client.sync(ask_all)
        return dict(sorted(answers.items()))

    def tell(self, workers: list[str], method: Callable[..., T], *args: Any) -> dict[str, T]:
        """Like `ask`, for large arguments: they leave this process once, however long it takes."""
        return _answered(
            self.client.run(on_node, method, *args, workers=workers, on_error="return")
        )

    @contextmanager
    def turn(self, queue: str, timeout: float | None = None) -> Iterator[bool]:
        """Wait at the scheduler behind others, in any process. Gives whether the turn came."""
        lock = distributed.Semaphore(1, f"farcall {queue}", self.client.scheduler, self.client.loop)
        with ExitStack() as stack:
            # Dask would refresh it for ever, even after an interrupted wait.
            if refresher := getattr(lock, "refresh_callback", None):
                stack.callback(self.client.loop.add_callback, refresher.stop)
            if came := lock.acquire(timeout):
                stack.callback(lambda: self.client.status == "running" and lock.release())
            yield came

    def _join(self, recipe: Recipe | None, stack: ExitStack) -> None:
        """The first pool on a cluster starts the servers, and the last one stops them."""
        self._member = (self.client.id, id(self))
        with self.turn("membership"):
            others, running = self.client.run_on_scheduler(_enrol, self._member, True)
            stack.callback(self._leave)
            if not others:
                self.client.set_metadata([PLUGIN_NAME, "recipe"], (recipe or Recipe()).digest())
                self.client.register_plugin(NodePlugin(recipe or Recipe()), name=PLUGIN_NAME)
            elif recipe is not None and recipe.digest() != running:
                raise InvalidArgument(
                    "another pool runs servers on this cluster, with other targets or flags; "
                    "give none to share its servers"
                )

    def _leave(self) -> None:
        if self.client.status != "running":
            return
        with suppress(OSError), self.turn("membership"):
            others, _ = self.client.run_on_scheduler(_enrol, self._member, False)
            if not others:
                self.client.unregister_worker_plugin(PLUGIN_NAME)


def _enrol(member: tuple[str, int], joins: bool, dask_scheduler: Any) -> tuple[int, str | None]:
    """Gives the number of other pools whose clients live, and the digest of their recipe."""
    record = dask_scheduler.task_metadata.setdefault(PLUGIN_NAME, {})
    others = [m for m in record.get("pools", ()) if m != member and m[0] in dask_scheduler.clients]
    record["pools"] = [*others, member] if joins else others
    return len(others), record.get("recipe")


def _answered(replies: dict[str, Any]) -> dict[str, Any]:
    for reply in replies.values():
        if isinstance(reply, Exception) and not isinstance(reply, OSError):
            raise reply
    return {w: r for w, r in replies.items() if r is not None and not isinstance(r, OSError)}


def _connect(cluster: Any) -> Any:
    try:
        return distributed.Client(cluster, set_as_default=False)
    except OSError:
        raise Unavailable(f"no Dask scheduler answers at {cluster}") from None
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{cluster!r:.80} is no Dask cluster or address: {error}") from None


def _local_cluster(recipe: Recipe) -> Any:
    with dask.config.set(_UNWATCHED):
        return distributed.LocalCluster(
            host="127.0.0.1",
            # The servers do the work. With no process to spawn, scripts need no `__main__` guard.
            processes=False,
            n_workers=1,
            threads_per_worker=max(usable_cores(), 2 * len(recipe.targets or ())),
            memory_limit=0,
            # Dask runs any code that it is sent, so other users of this machine are kept out.
            security=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.ERROR,
        )
