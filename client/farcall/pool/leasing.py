"""`Pool.lease`. A device's server allows one session, so holding that session is the lease."""

import math
import time
import uuid
from contextlib import suppress

from farcall.pool.cluster import Cluster
from farcall.pool.node import Node, check_some_match
from farcall.session import Session
from farcall_vm.errors import ResourceExhausted, Timeout, Unavailable
from farcall_vm.target.target import Target

_LONGEST_PAUSE = 0.25


def lease(cluster: Cluster, target: str | Target | None, timeout: float | None) -> Session:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    workers = cluster.workers()
    check_some_match(target, workers, cluster.ask(workers, Node.report, target))
    # Only the first in the queue asks the workers.
    with cluster.turn(f"lease of {target}", timeout) as came:
        if came and (session := _wait_for_device(cluster, target, deadline)):
            return session
    wanted = "device" if target is None else f"device that matches {str(target)!r:.200}"
    raise Timeout(f"no {wanted} came free in {timeout:g} s")


def _wait_for_device(
    cluster: Cluster, target: str | Target | None, deadline: float
) -> Session | None:
    ticket = uuid.uuid4().hex
    reserved_on: set[str] = set()
    pause = 0.01
    try:
        while True:
            reports = cluster.ask(cluster.workers(), Node.report, target, (), ticket)
            free = [
                (load, w, i) for w, report in reports.items() for i, load in report.free.items()
            ]
            if free:
                _, worker, index = min(free)
                reserved_on.add(worker)
                for access in cluster.ask([worker], Node.reserve, index, ticket).values():
                    with suppress(ResourceExhausted):  # Another took it first.
                        return access.connect()
            if (left := deadline - time.monotonic()) <= 0:
                return None
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)
    finally:
        with suppress(Unavailable):
            cluster.check_open()
            cluster.ask(reserved_on, Node.unreserve, ticket)
