"""A pool's use of Dask: joining a cluster, asking its workers, and queueing for a turn."""

import asyncio
import atexit
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import dask
import distributed

from farcall.pool.node import PLUGIN_NAME, NodePlugin, Recipe, on_node
from farcall_vm.errors import Error, InvalidArgument, Unavailable
from farcall_vm.target.detect import usable_cores

T = TypeVar("T")

# Dask takes minutes to give up on a silent worker, and the others must not wait for that.
_PATIENCE = 5.0
_CLOSE_CHECK = 0.25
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
        with self.reaching():
            return sorted(self.client.nthreads())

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

        with self.reaching():
            self.client.sync(ask_all)
        return dict(sorted(answers.items()))

    def tell(self, workers: list[str], method: Callable[..., T], *args: Any) -> dict[str, T]:
        """Like `ask`, for large arguments: they leave this process once, however long it takes."""
        with self.reaching():
            replies = self.client.run(on_node, method, *args, workers=workers, on_error="return")
        return _answered(replies)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn what Dask raises when its client is closed or cut off into `Unavailable`."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            self.check_open()
            if isinstance(error, OSError):
                raise Unavailable(f"the pool has lost its Dask scheduler: {error}") from None
            raise

    @contextmanager
    def turn(self, queue: str, timeout: float | None = None) -> Iterator[bool]:
        """Wait at the scheduler behind others, in any process. Gives whether the turn came."""
        came, done = Future[bool](), Future[None]()
        was_open = not self.closed  # Closing takes a turn too.
        with self.reaching():
            loop = self.client.loop.asyncio_loop
            holding = asyncio.run_coroutine_threadsafe(self._hold(queue, timeout, came, done), loop)
        try:
            with self.reaching():
                either: list[Future[Any]] = [came, holding]
                while not wait(either, _CLOSE_CHECK, "FIRST_COMPLETED").done:
                    if was_open or self.client.status != "running":
                        self.check_open()
                if not came.done():
                    holding.result()
            yield came.result()
        finally:
            done.set_result(None)
            if came.done() and self.client.status == "running":
                wait([holding], _PATIENCE)

    async def _hold(
        self, queue: str, timeout: float | None, came: Future[bool], done: Future[None]
    ) -> None:
        """Nobody can leave Dask's queue, so one who gives up passes the turn on when it comes."""
        lock = distributed.Semaphore(1, f"farcall {queue}", self.client.scheduler, self.client.loop)
        try:
            came.set_result(await lock.acquire(timeout))
            if came.result():
                await asyncio.shield(asyncio.wrap_future(done))
                if self.client.status == "running":
                    await lock.release()
        finally:
            if refresher := getattr(lock, "refresh_callback", None):
                self.client.loop.add_callback(refresher.stop)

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
        with suppress(OSError, Unavailable), self.turn("membership"):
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
