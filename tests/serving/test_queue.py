"""A model's queue, on a clock that the test moves."""

import itertools
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

import farcall
from farcall_protos.v1.models_pb2 import Batching
from farcall_protos.v1.session_pb2 import Request
from farcall_server.models import lines
from farcall_session.models.model_queue import ModelQueue, Waiting
from farcall_session.models.run_times import RunTimes, kind_of


class Simulation:
    """A worker whose run of so many rows takes `cost(rows)` seconds, and cannot be stopped."""

    def __init__(self, cost, max_batch=0):
        self.now, self.cost, self.max_batch = 0.0, cost, max_batch
        self.times, self.answered, self.refused = RunTimes(), [], []
        self.queue = ModelQueue(
            Batching(max_batch=max_batch),
            self.times,
            lambda: self.now,
            lambda call, _: self.refused.append((call, self.now - call.arrived)),
        )

    def run(self, arrivals):
        """Each arrival is a time, a client and a timeout."""
        arrivals = sorted(arrivals, reverse=True)
        while arrivals or self.queue.length:
            if not self.queue.length:
                self.now = max(self.now, arrivals[-1][0])
            while arrivals and arrivals[-1][0] <= self.now:
                at, client, timeout = arrivals.pop()
                key = "same" if self.max_batch else None
                self.queue.add(Waiting(None, client, "main", 100, at, timeout, key, 1))
            if calls := self.queue.take():
                self.now += (seconds := self.cost(len(calls)))
                self.times.record(kind_of("main", 100 * len(calls)), seconds)
                self.answered += [c for c in calls if self.now <= c.arrived + c.timeout]
        return self


def poisson(rate, seconds, clients, timeout):
    draw = random.Random(0)
    times = itertools.accumulate(draw.expovariate(rate) for _ in range(int(rate * seconds)))
    return [(at, draw.randrange(clients), timeout) for at in times]


@pytest.mark.parametrize("overload", [2, 10])
@pytest.mark.parametrize(
    ("cost", "max_batch", "capacity", "timeout", "clients"),
    [
        (lambda rows, draw: 0.02, 0, 50, 1, 1),
        (lambda rows, draw: 0.02, 0, 50, 0.1, 1000),
        (lambda rows, draw: draw.expovariate(50), 0, 50, 1, 4),
        (lambda rows, draw: 0.09 + 0.01 * rows, 7, 7 / 0.16, 1, 4),
    ],
)
def test_an_overloaded_model_answers_at_its_capacity(
    overload, cost, max_batch, capacity, timeout, clients
):
    draw = random.Random(1)
    done = Simulation(lambda rows: cost(rows, draw), max_batch)
    done.run(poisson(overload * capacity, 6, clients, timeout))
    assert len(done.answered) > 0.88 * capacity * done.now
    waits = sorted(seconds for _, seconds in done.refused)
    assert waits[len(waits) // 2] < timeout / 2


@pytest.mark.parametrize("overload", [2, 10])
def test_few_calls_are_run_only_to_be_late_when_the_speed_swings(overload):
    spent = []

    def cost(rows):
        spent.append(rows)
        return (0.02 + 0.005 * rows) * (2 if done.now % 1.5 > 0.75 else 1)

    done = Simulation(cost, 16)
    done.run(poisson(overload * 160, 8, 4, 1))
    assert len(done.answered) > 0.95 * sum(spent) and sum(spent) > 15 * len(spent)


def test_a_burst_is_answered_as_far_as_its_timeout_reaches():
    done = Simulation(lambda rows: 0.02).run([(0, 0, math.inf)] * 2)
    done.run(poisson(500, 2, 1, 1) + [(10, 0, 2)] * 400)
    assert sum(call.arrived == 10 for call in done.answered) > 0.8 * 2 / 0.02


def test_below_its_capacity_nothing_is_refused_even_after_runs_that_hung():
    costs = itertools.chain([0.02] * 10, [60] * 3, itertools.repeat(0.02))
    done = Simulation(lambda rows: next(costs)).run([(0, 0, math.inf)] * 13)
    done.run([(done.now + at, client, timeout) for at, client, timeout in poisson(35, 10, 3, 1)])
    assert (len(done.answered), done.refused) == (13 + 350, [])


def test_a_model_that_has_become_quick_is_believed_again():
    costs = itertools.chain([5] * 16, itertools.repeat(0.001))
    done = Simulation(lambda rows: next(costs)).run([(0, 0, math.inf)] * 16)
    done.run([(100 + burst, 0, 1) for burst in range(20) for _ in range(10)])
    assert done.refused and max(call.arrived for call, _ in done.refused) < 110


@pytest.mark.parametrize("max_batch", [0, 4])
def test_a_modest_client_loses_nothing_to_a_flood(max_batch):
    modest = [(at / 10, 1, 1) for at in range(30)]
    done = Simulation(lambda rows: 0.02, max_batch).run(poisson(1000, 3, 1, 1) + modest)
    answered = Counter(call.client for call in done.answered)
    assert answered[1] == 30 and answered[0] < 1000


def test_clients_alternate_and_each_keeps_its_order():
    arrivals = [(at / 1e6, at // 4, math.inf) for at in range(10)]
    done = Simulation(lambda rows: 1)
    done.now = 1
    order = [round(call.arrived * 1e6) for call in done.run(arrivals).answered]
    assert order == [0, 4, 8, 1, 5, 9, 2, 6, 3, 7]


def test_the_front_repeats_a_refusal_only_for_calls_that_are_no_better_placed(monkeypatch):
    def call(client=1, function="f", size=1000, timeout=1):
        return Request(call={"function": function}, payload={"size": size}), client, timeout or 0

    def is_refused(request):
        try:
            front.check(*request)
        except farcall.Timeout:
            return True
        return False

    front, clock = lines.Lines(), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(lines, "time", clock)
    for client in (1, 1, 1, 2, 2, 2):
        front.enter(client)
    front.note_refusal(*call())
    front.leave(1)
    assert is_refused(call()) and is_refused(call(timeout=0.5))
    better = call(2), call(function="g"), call(size=10), call(timeout=2), call(timeout=None)
    assert not any(map(is_refused, better))
    front.leave(1)
    assert not is_refused(call())
    front.enter(1)
    assert is_refused(call())
    for client in (2, 2, 2):
        front.leave(client)
    assert not is_refused(call())
    front.enter(2)
    assert is_refused(call())
    clock.monotonic = lambda: 0.6
    assert not is_refused(call())
