"""Files of each released format version keep their meaning."""

import math

import ml_dtypes
import numpy as np
import pytest

from farcall_vm.bytecode.instructions import OPCODES
from farcall_vm.loading import load
from farcall_vm.objects import ADT, ShapeTuple
from tests.support.machines import load as load_machine
from tests.support.programs import FROZEN
from tests.support.same_value import assert_same

ASSORTED = (
    *(None, True, -3, 2**64, 0.1, -math.inf, 1 - 2j, "größe\n", b"\0\xff", ShapeTuple((2, 3))),
    *(ADT(-5, ([1, 2], [1, 2])), {"key": 1.5}, np.array(["a", "b"], object)),
    *(np.array([1, -0.0], ml_dtypes.bfloat16), np.array([1, 2], np.uint16)),
)


@pytest.mark.parametrize("name", ["version1.fasm", "version1.fcx"])
def test_a_version_1_file_still_runs(name):
    exe = load(FROZEN / name)
    assert {item.op for item in exe.instructions} == set(OPCODES)
    assert_same(exe([-1, 2]), np.float32([[1], [3]]))
    assert_same(exe([-1, 2], scale=10), np.float32([[10], [12]]))
    assert_same(load_machine(exe, devices=2).invoke("assorted"), ASSORTED)
    assert set(exe.source_lines.values()) == {("model.py", 3, "y = relu(x) + scale")}


@pytest.mark.parametrize("suffix", ["fasm", "fcx"])
def test_a_version_1_scalar_is_not_an_array(suffix):
    values = load(FROZEN / f"version1-scalar.{suffix}")()
    assert [(type(value), value) for value in values] == [(np.float32, 1.5), (np.ndarray, 1.5)]


def test_version_1_weights_are_found():
    machine = load_machine(load(FROZEN / "version1.fcx"))
    assert_same(machine.invoke("weights"), np.arange(8200, dtype=np.int32) % 7)


def test_the_same_program_is_still_written_as_the_same_bytes(tmp_path):
    """Digests name uploads, so a change here would make every server's store miss."""
    load(FROZEN / "version1.fcx").save(tmp_path / "listing.fasm")
    load(tmp_path / "listing.fasm").save(tmp_path / "again.fcx")
    assert (tmp_path / "again.fcx").read_bytes() == (FROZEN / "version1.fcx").read_bytes()
