"""Repeated calls whose results are too large for a frame, and small enough for a layout."""

import numpy as np
import pytest

import farcall
from farcall.transport.pending import Repeated

SIDE = 100  # A matrix of 80 kB.


@farcall.script
def results(x, twice):
    first = np.full((SIDE, SIDE), x[0]) + np.arange(SIDE)
    return first, x + 1, first if twice else first.T, 2.5


@pytest.fixture(scope="module")
def server():
    with farcall.launch() as owner:
        yield owner


@pytest.fixture(params=["unix", "tcp"])
def machine(server, request):
    with farcall.connect(server.address, server.token, transport=request.param) as session:
        yield session.load(results)


def check(found, number, twice):
    expected = results.__wrapped__(np.array([float(number)]), twice)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert (found[0] is found[2]) == bool(twice)
    assert found[0].flags.writeable


def test_each_result_stays_the_callers_own(machine, monkeypatch):
    kept, keep = [], Repeated.keep
    monkeypatch.setattr(Repeated, "keep", lambda *args: kept.append(keep(*args)))
    found = [machine(np.array([float(n)]), 0) for n in range(30)]
    futures = [machine.submit(np.array([float(n)]), 0) for n in range(30, 200)]
    for number, each in enumerate(found + [future.result() for future in futures]):
        check(each, number, 0)
    assert len(kept) > 150


@pytest.mark.parametrize("first", [0, 1])
def test_a_tensor_returned_twice_shares_no_layout_with_two_tensors(machine, first):
    for number in range(24):
        twice = (number // 8 + first) % 2
        check(machine(np.array([float(number)]), twice), number, twice)
