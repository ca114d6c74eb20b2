"""Native code as a client sees it: switching it off, profiles and timeouts."""

import re

import numpy as np
import pytest

import farcall
from tests.support.servers import Server


@farcall.script
def two_loops(v):
    for i in range(1, len(v)):
        v[i] += v[i - 1]
    for _ in range(3):
        v = np.sort(v)
    return v


FIRST = two_loops.__wrapped__.__code__.co_firstlineno + 2


def rows(vm, kind):
    return [row for row in vm.profile("two_loops", np.ones(50)).rows if row.kind == kind]


def test_a_profile_shows_what_ran_natively_and_why_the_rest_did_not(session):
    vm = session.load(two_loops)
    assert [row.name for row in rows(vm, "native")] == [f"two_loops, lines {FIRST}-{FIRST + 1}"]
    (row,) = rows(vm, "uncompiled")
    lines = f"lines {FIRST + 2}-{FIRST + 3}"
    assert row.name == f"two_loops, {lines}: numpy.sort is not compiled (line {FIRST + 3})"
    assert row.calls == 3
    profile = vm.profile("two_loops", np.ones(50))
    assert re.search("(?s)native.*uncompiled.*is not compiled", str(profile))
    np.testing.assert_array_equal(profile.result, np.arange(1, 51))


def test_a_load_can_do_without_native_code(session):
    assert rows(session.load(two_loops), "native")
    assert not rows(session.load(two_loops, jit=False), "native")


@pytest.mark.slow
def test_a_server_can_do_without_native_code():
    with Server(jit=False) as server, server.connect() as session:
        assert not rows(session.load(two_loops), "native")


@farcall.script
def spin(n):
    while n:
        n = n % 7 + 1
    return n


@pytest.mark.slow
def test_a_session_outlives_a_native_loop_that_times_out(session):
    vm, kept = session.load(spin), session.put(np.ones(2))
    with pytest.raises(farcall.Timeout):
        vm.options(timeout=0.5)(1)
    assert vm(0) == 0
    assert kept.numpy().tolist() == [1, 1]
