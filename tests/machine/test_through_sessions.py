"""The machine's promises as a user meets them, locally and through a server."""

import re
from pathlib import Path

import numpy as np
import pytest

import farcall
from tests.support.machines import across_devices

INCREMENT = """
packed add
function main(x, out)
  LoadConsti 1 -> r2
  InvokePacked add, 1, [r0, r2, r1]
  Ret r1
"""
LENGTH = """
packed op.sub
packed op.add
const zero = 0
const one = 1
function main(n)
  LoadConst zero, d0 -> r1
  If r0, r1, bottom, deeper
bottom:
  Ret r1
deeper:
  LoadConst one, d0 -> r1
  Invoke op.sub, [r0, r1] -> r0
  Invoke main, [r0] -> r0
  Invoke op.add, [r0, r1] -> r0
  Ret r0
"""


def test_only_a_remote_tensor_can_be_an_output(session):
    vm, x = session.load(farcall.assemble(INCREMENT)), np.zeros(2, int)
    with pytest.raises(farcall.ExecutionError, match=r"output 0 of add, .* is read-only"):
        vm(x, x)
    assert not x.any()

    out = session.empty((2,), "int64")
    first = vm["main"].options(keep=True)(x, out)
    second = vm(out, out)
    assert vm(out, out).tolist() == out.numpy().tolist() == [3, 3]
    assert (first.numpy().tolist(), second.tolist()) == ([1, 1], [2, 2])


def test_deep_recursion_and_a_failure_at_depth(session):
    vm = session.load(farcall.assemble(LENGTH))
    with pytest.raises(farcall.ExecutionError, match=r"main, instruction 1 \(If\)"):
        vm("text")
    assert vm(100_000) == 100_000


@pytest.mark.parametrize(
    "start", [farcall.local, pytest.param(farcall.launch, marks=pytest.mark.slow)]
)
def test_two_cpu_devices_are_distinct(start):
    with start(target=["llvm", "llvm"]) as session:
        devices = ["llvm:0", "llvm:1"]
        vm = session.load(across_devices().build(), target=devices)
        assert vm(np.arange(4))[1].tolist() == [0, 2, 4, 6]
        with pytest.raises(farcall.ExecutionError, match="the source must be on llvm:1"):
            session.load(across_devices(source=1).build(), target=devices)(np.arange(4))


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "machine.md").read_text(encoding="utf-8")
    (example,) = re.findall("```python\n(.*?)```", page, re.DOTALL)
    exec(example, names := {})
    assert names["copy"].tolist() == [0, 1, 2]


APPEND_TO_DEFAULT = """
packed op.bind
packed op.append
const nothing = ()
function main(x)
  LoadConst nothing, d0 -> r1
  AllocClosure append, [r0] -> r2
  Invoke op.bind, [r2, r1, r1, r1] -> r2
  InvokeClosure r2, [] -> r2
  Ret r2
function append(x, state)
  signature (x, state = ([0],))
  GetField r1, 0 -> r1
  Invoke op.append, [r1, r0] -> r0
  Ret r1
"""


def test_a_default_carries_nothing_from_one_call_to_the_next(session):
    vm = session.load(farcall.assemble(APPEND_TO_DEFAULT))
    assert [vm(1), vm(2)] == [[0, 1], [0, 2]]


@pytest.mark.slow
def test_a_load_that_runs_out_of_time_stops_and_leaves_the_worker_alive():
    builder = farcall.Builder()
    f = builder.function("main", ["x"])
    for _ in range(150_000):
        f.call("add", [0, 0], dst=0)
    f.ret(0)
    with farcall.launch(max_call_time=0.5, kill_grace=1) as session:
        kept = session.put(np.arange(3))
        with pytest.raises(farcall.Timeout):
            session.load(builder.build())
        assert kept.numpy().tolist() == [0, 1, 2]
