"""Users on every transport make checked calls, while processes are killed or frozen and links cut.

Set CALLS for another number of them.
"""

import gc
import multiprocessing
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import psutil

import farcall
from benchmarks import soak_users
from benchmarks.harness import Figure, Report, main
from benchmarks.soak_users import LOST, MODELS, SessionUser, User
from tests.support.relay import Relay
from tests.support.servers import TRANSPORTS, Server, wait_until

HANG_SECONDS = 120
# The front's allocator keeps some of what its busiest moment needed.
MEMORY_SLACK_MB = 64
WAYS = (*TRANSPORTS, "auto", "relay", "replicas", "KServe", "HTTP", "unix", "tcp")
# The front's log would have a line for each of them.
_SERVER = {"http_port": 0, "keep_warm": 2, "log_level": "error"}
_PROGRESS_STEP = 50_000
_COUNTED = ("streams", "large calls", "cancelled", "timed out", "links cut", "relay cuts", LOST)
_TROUBLES = {
    "workers killed": 40, "workers frozen for good": 6, "workers paused": 10, "front paused": 2,
    "template frozen": 1, "template killed": 0.3, "models replaced": 4,
}  # fmt: skip

_right = None  # the count that all client processes share


def _share(right: object) -> None:
    global _right
    _right = right


def _new_user(way: str, seed: int, address: str, relay: Relay, http_port: int) -> User:
    if way == "HTTP":
        return soak_users.HttpUser(way, seed, http_port)
    if way == "KServe":
        return soak_users.KServeUser(way, seed, address)
    if way == "replicas":
        return soak_users.ReplicaUser(way, seed, relay.address)
    address, transport = (relay.address, "auto") if way == "relay" else (address, way)
    return SessionUser(way, seed, farcall.connect(address, transport=transport, timeout=60))


def _use(number: int, address: str, http_port: int, calls: int, start: object) -> Counter[str]:
    """One client process: a user for each way, whose links it cuts until all the calls are made."""
    # gRPC, and the barrier's proxy, keep the descriptors of their first use.
    farcall.connect(address).close()
    assert not start.broken
    before, done, chance = _descriptors(), Counter[str](), random.Random(number)

    def work(user: User) -> None:
        while _right.value < calls or not user.outcomes["right"]:
            right = user.outcomes["right"]
            try:
                user.act()
            except Exception as error:
                user.outcomes[f"unexpected {error!r}"] += 1
            with _right.get_lock():
                _right.value += user.outcomes["right"] - right

    with Relay(address) as relay:
        seeds = enumerate(WAYS, number * len(WAYS))
        users = [_new_user(way, seed, address, relay, http_port) for seed, way in seeds]
        threads = {user: threading.Thread(target=work, args=[user], daemon=True) for user in users}
        start.wait()
        for thread in threads.values():
            thread.start()
        sessions = [user.session for user in users if isinstance(user, SessionUser)]
        while any(
            thread.is_alive() and time.monotonic() - user.busy_since < HANG_SECONDS
            for user, thread in threads.items()
        ):
            time.sleep(chance.random())
            if chance.random() < 1 / 3:
                relay.cut()
                done["relay cuts"] += 1
            else:
                connection = chance.choice(sessions)._client.connection
                (chance.choice([connection._direct, None]) or connection._front).close_link()
                done["links cut"] += 1
        for user, thread in threads.items():
            done += user.outcomes + Counter({user.way: user.outcomes["right"]})
            done["hung"] += thread.is_alive()
            user.close()
    users = threads = sessions = user = connection = None
    done["client descriptors"] = _descriptors(before) - before
    return done


def _descriptors(expected: int = 1 << 30) -> int:
    """gRPC and the relay close theirs on other threads, a little later."""
    for _ in range(20):
        time.sleep(1)
        gc.collect()
        if (count := psutil.Process().num_fds()) <= expected:
            break
    return count


def _make_trouble(
    server: Server, owner: farcall.Session, is_over: Callable[[], bool]
) -> Counter[str]:
    chance, done, frozen = random.Random(0), Counter[str](), []
    front = psutil.Process(server.process.pid)

    def pause(process: psutil.Process) -> None:
        process.suspend()
        time.sleep(chance.random() / 4)
        process.resume()

    def replace(name: str) -> None:
        try:
            owner.publish(name, MODELS[name][0], **MODELS[name][1])
        except farcall.Error as error:
            done[LOST if "the worker was killed" in str(error) else f"unexpected {error!r}"] += 1

    with ThreadPoolExecutor(1) as publisher:
        while not is_over():
            time.sleep(chance.random() / 2)
            (kind,) = chance.choices(list(_TROUBLES), list(_TROUBLES.values()))
            with suppress(psutil.NoSuchProcess, IndexError):
                template = front.children()[0]
                victim = template if "template" in kind else chance.choice(template.children())
                if "killed" in kind:
                    victim.kill()
                elif "frozen" in kind:
                    victim.suspend()
                    frozen.append(victim)
                elif "paused" in kind:
                    pause(front if "front" in kind else victim)
                else:
                    publisher.submit(replace, chance.choice(list(MODELS)))
                done[kind] += 1
    wait_until(lambda: not any(map(_is_stopped, frozen)), HANG_SECONDS)
    return done


def _is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() == psutil.STATUS_STOPPED
    return False


def _settled_resources(server: Server) -> dict[str, float]:
    wait_until(
        lambda: not server.status().sessions and len(server.descendants()) == 1 + len(MODELS), 60
    )
    time.sleep(1)
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    return {
        "server processes": len(processes),
        "server descriptors": sum(process.num_fds() for process in processes),
        "MB in the server": sum(process.memory_info().rss for process in processes) / 1e6,
    }


def run(clients: int = 3, calls: int = int(os.environ.get("CALLS", 100_000))) -> Report:
    context = multiprocessing.get_context("spawn")
    right = context.Value("q")
    with (
        Server(**_SERVER) as server,
        context.Manager() as manager,
        ProcessPoolExecutor(clients, context, _share, [right]) as pool,
    ):
        place = server.address, server.describe().http_port
        with server.connect() as owner:
            for name, (script, options) in MODELS.items():
                owner.publish(name, script, **options)
        pool.submit(_use, -1, *place, 2000, manager.Barrier(1)).result()
        before, right.value = _settled_resources(server), 0
        start = manager.Barrier(clients + 1)
        work = [pool.submit(_use, number, *place, calls, start) for number in range(clients)]
        with server.connect() as owner:
            start.wait(HANG_SECONDS)
            began, shown = time.monotonic(), 0

            def is_over() -> bool:
                nonlocal shown
                if right.value >= shown + _PROGRESS_STEP:
                    shown += _PROGRESS_STEP
                    print(f"{shown:,} right after {time.monotonic() - began:.0f} s", flush=True)
                return all(each.done() for each in work)

            outcomes = _make_trouble(server, owner, is_over)
        seconds = time.monotonic() - began
        for each in work:
            outcomes.update(each.result())
        after = _settled_resources(server)

    figures = [
        Figure("seconds", seconds),
        Figure("hung users", outcomes["hung"], at_most=0),
        Figure("right results", outcomes["right"], at_least=calls),
        Figure("wrong results", outcomes["wrong"], at_most=0),
        *(Figure(f"right, by {way}", outcomes[way], at_least=1) for way in dict.fromkeys(WAYS)),
        *(Figure(name, outcomes[name]) for name in (*_TROUBLES, *_COUNTED)),
        *(Figure(name, n, at_most=0) for name, n in outcomes.items() if "unexpected" in name),
        Figure("more client descriptors than before", outcomes["client descriptors"], at_most=0),
    ]
    for name in before:
        slack = MEMORY_SLACK_MB if name.startswith("MB") else 0
        figures.append(
            Figure(f"more {name} than before", after[name] - before[name], at_most=slack)
        )
    return Report(f"Soak: {clients * len(WAYS)} users", figures=figures)


if __name__ == "__main__":
    main(run)
