"""A pool of devices, shared through a Dask cluster."""

import operator
import weakref
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Self

from farcall.client import Loadable, as_executable, check_seconds
from farcall.session import Session
from farcall.transport.channels import TLS
from farcall_vm.errors import InvalidArgument, NotFound, Unavailable
from farcall_vm.target.target import Target, TargetLike

_OWN_FLAGS = {"max_sessions", "port", "store", "token", "token_file"}


class Pool:
    """Runs a server for each device of each worker of a Dask cluster.

    `cluster` is a Dask client, a cluster or a scheduler's address; by default a local one is
    started. `target` lists the devices of each worker. Other keywords are `farcall serve`'s
    flags, and `tls` is for the connections to those servers.
    """

    def __init__(
        self,
        cluster: Any = None,
        *,
        target: TargetLike | Sequence[TargetLike] | None = None,
        tls: bool | TLS | None = None,
        **flags: Any,
    ) -> None:
        try:
            import distributed  # noqa: F401
        except ImportError:
            raise Unavailable("a pool needs Dask: install farcall's dask extra") from None
        from farcall.pool.cluster import Cluster
        from farcall.pool.node import Recipe

        if taken := _OWN_FLAGS.intersection(flags):
            raise InvalidArgument(f"a pool sets its servers' {', '.join(sorted(taken))} itself")
        wanted: Any = target if isinstance(target, list | tuple) else [target]
        targets = None if target is None else tuple(str(Target(each)) for each in wanted)
        recipe = Recipe(targets, flags, tls)
        self._cluster = Cluster(cluster, None if recipe == Recipe() else recipe)
        weakref.finalize(self, self._cluster.close_soon).atexit = False

    @property
    def targets(self) -> list[Target]:
        """The devices that the pool has now, leased or not."""
        from farcall.pool.node import Node

        reports = self._cluster.ask(self._cluster.workers(), Node.report, None)
        return [target for report in reports.values() for target in report.targets]

    def lease(self, target: TargetLike | None = None, *, timeout: float | None = None) -> Session:
        """Wait for a matching device, and have it alone until the session or this process ends."""
        from farcall.pool.leasing import lease

        seconds = None if timeout is None else check_seconds("timeout", timeout)
        session = lease(self._cluster, _as_request(target), seconds)
        session._client.connection.on_close.callback(lambda pool: None, self)  # keeps it open
        return session

    def map(
        self,
        executable: Loadable,
        function: str,
        inputs: Iterable[Any],
        *,
        target: TargetLike | None = None,
        timeout: float | None = None,
        progress: bool = True,
    ) -> Generator[Any, None, None]:
        """Call a function on each input, on all matching devices, and yield the results in order.

        An input is one argument, a tuple of them, or a dict by parameter name. `timeout` bounds
        each call. A call may run twice if its worker is lost, but gives one result.
        """
        from farcall.pool.jobs import Job
        from farcall.pool.mapping import Spread

        self._cluster.check_open()
        exe = as_executable(executable)
        if function not in exe.function_indexes:
            names = ", ".join(exe.function_indexes)
            raise NotFound(
                f"there is no function {function!r:.80}; the executable has {names:.400}"
            )
        try:
            stream = iter(inputs)
        except TypeError:
            raise InvalidArgument(f"inputs is an iterable, not a {type(inputs).__name__}") from None
        request = exe.virtual_devices[0].target if target is None else _as_request(target)
        seconds = None if timeout is None else check_seconds("timeout", timeout)
        total = operator.length_hint(inputs) or None
        spread = Spread(self._cluster, exe, Job(exe.digest, function, request, seconds), stream)
        return self._shown(spread.results(), function, total, progress)

    def close(self) -> None:
        """The servers stop, and leases end, unless another pool is open on the cluster."""
        self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _shown(
        self, results: Generator[Any, None, None], name: str, total: int | None, progress: bool
    ) -> Generator[Any, None, None]:
        from rich.console import Console
        from rich.progress import (
            BarColumn,
            MofNCompleteColumn,
            Progress,
            TextColumn,
            TimeRemainingColumn,
        )

        console = Console(stderr=True)
        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            # What the caller prints between results must stay on standard output.
            redirect_stdout=False,
            disable=not (progress and (console.is_terminal or console.is_jupyter)),
        )
        with bar, closing(results):
            task = bar.add_task(name, total=total)
            for result in results:
                bar.advance(task)
                yield result


def _as_request(target: TargetLike | None) -> str | Target | None:
    """Text stays text, since "cuda:1" is no Target. A misspelt one is refused here."""
    from farcall.pool.jobs import split_index

    if target is None:
        return None
    request = target if isinstance(target, str) else Target(target)
    split_index(request)
    return request
