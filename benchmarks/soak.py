"""Many sessions make checked calls while workers are killed, links cut and calls cancelled."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import numpy as np
import psutil

import farcall
from benchmarks.harness import Figure, Report, main
from tests.support.relay import Relay
from tests.support.servers import TRANSPORTS, Server, wait_until
from tests.support.workbench import WORKBENCH

HANG_SECONDS = 300
# The front's allocator keeps some of what its busiest moment needed.
MEMORY_SLACK_MB = 64


class User:
    """Only a killed worker may fail a call, so a cut link must go unnoticed."""

    def __init__(self, session: farcall.Session, seed: int) -> None:
        self.session = session
        self.outcomes: Counter[str] = Counter()
        self._vm = session.load(WORKBENCH)
        self._chance = random.Random(seed)

    def work(self, calls: int) -> None:
        actions = {
            self._call: 60, self._large_call: 2, self._pipeline: 4, self._use_handles: 8,
            self._stream: 3, self._cancel: 4, self._time_out: 2,
        }  # fmt: skip
        while self.outcomes["right"] + self.outcomes["wrong"] < calls:
            (action,) = self._chance.choices(list(actions), list(actions.values()))
            try:
                action(np.arange(4) + self._chance.randrange(1 << 40))
            except farcall.Error as error:
                self.outcomes["lost with a worker" if "SIGKILL" in str(error) else repr(error)] += 1

    def _check(self, found: object, wanted: object) -> None:
        self.outcomes["right" if np.array_equal(found, wanted) else "wrong"] += 1

    def _call(self, x: np.ndarray) -> None:
        self._check(self._vm(x), x + 1)

    def _large_call(self, x: np.ndarray) -> None:
        self._call(np.arange(self._chance.randrange(300_000)) + x[0])

    def _pipeline(self, x: np.ndarray) -> None:
        """Counting on the server shows a call that ran twice, or not at all."""
        futures = [self._vm["test.count"].submit(str(x)) for _ in range(8)]
        for wanted, found in enumerate([future.result() for future in futures], 1):
            # A worker that dies between calls takes its count with it.
            if found == 1 and wanted > 1:
                return
            self._check(found, wanted)

    def _use_handles(self, x: np.ndarray) -> None:
        self._check(self._vm.options(keep=True)(self.session.put(x)).numpy(), x + 1)

    def _stream(self, x: np.ndarray) -> None:
        self._check(list(self._vm["generate"].stream(str(x), 100)), range(1, 101))

    def _cancel(self, x: np.ndarray) -> None:
        running, behind = self._vm["spin"].submit(), self._vm.submit(x)
        time.sleep(self._chance.random() / 500)
        self.outcomes["cancelled"] += running.cancel()
        self._check(behind.result(), x + 1)

    def _time_out(self, x: np.ndarray) -> None:
        with suppress(farcall.Timeout):
            self._vm["spin"].options(timeout=self._chance.random() / 200)()
        self.outcomes["timed out"] += 1


def _make_trouble(
    server: Server, relay: Relay, users: list[User], finished: threading.Event
) -> Counter[str]:
    chance, done = random.Random(0), Counter[str]()
    while not finished.wait(chance.random() / 4):
        kind = chance.choice(
            ["workers killed", "workers killed", "links cut", "links cut", "relay cuts"]
        )
        if kind == "workers killed":
            with suppress(psutil.NoSuchProcess, IndexError):
                chance.choice(server.descendants()[1:]).kill()
        elif kind == "relay cuts":
            relay.cut()
        else:
            connection = chance.choice(users).session._client.connection
            (chance.choice([connection._direct, None]) or connection._front).close_link()
        done[kind] += 1
    return done


def _resources(server: Server) -> dict[str, float]:
    front = psutil.Process(server.process.pid)
    processes = [front, *server.descendants()]
    return {
        "server processes": len(processes),
        "server descriptors": sum(process.num_fds() for process in processes),
        "client descriptors": psutil.Process().num_fds(),
        "MB in the server": sum(process.memory_info().rss for process in processes) / 1e6,
    }


def _settled_resources(server: Server) -> dict[str, float]:
    wait_until(lambda: not server.status().sessions and len(server.descendants()) == 1)
    time.sleep(1)
    return _resources(server)


def run(sessions: int = 30, calls: int = 50_000) -> Report:
    with Server() as server, Relay(server.address) as relay:
        with server.connect() as first:
            User(first, -1).work(50)
        before = _settled_resources(server)
        ways = (
            server.connect,
            *(partial(server.connect, transport=each) for each in TRANSPORTS),
            lambda: farcall.connect(relay.address),
        )
        users = [User(ways[n % len(ways)](), n) for n in range(sessions)]
        finished, start = threading.Event(), time.monotonic()
        with ThreadPoolExecutor(sessions + 1) as threads:
            trouble = threads.submit(_make_trouble, server, relay, users, finished)
            work = [threads.submit(user.work, -(-calls // sessions)) for user in users]
            done, hung = wait(work, HANG_SECONDS)
            finished.set()
            for user in users:
                user.outcomes["right"] += calls * bool(hung)  # so that it stops
                user.session.close()
        seconds = time.monotonic() - start
        for future in done:
            future.result()
        outcomes = sum((user.outcomes for user in users), trouble.result())
        after = _settled_resources(server)

    figures = [Figure("seconds", seconds), Figure("hung sessions", len(hung), at_most=0)]
    figures.append(Figure("right results", 0 if hung else outcomes.pop("right"), at_least=calls))
    figures.append(Figure("wrong results", outcomes.pop("wrong", 0), at_most=0))
    for name in (
        "workers killed",
        "links cut",
        "relay cuts",
        "cancelled",
        "timed out",
        "lost with a worker",
    ):
        figures.append(Figure(name, outcomes.pop(name, 0)))
    figures += [
        Figure(f"unexpected {error}", count, at_most=0) for error, count in outcomes.items()
    ]
    for name in before:
        slack = MEMORY_SLACK_MB if name.startswith("MB") else 0
        figures.append(
            Figure(f"more {name} than before", after[name] - before[name], at_most=slack)
        )
    return Report(f"Soak: {sessions} sessions", figures=figures)


if __name__ == "__main__":
    main(run)
