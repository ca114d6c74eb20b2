"""A server for aarch64, used from this machine."""

import os
import platform
import sys

import numpy as np
import pytest

import farcall
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import dense_layer, random_floats
from tests.support.scripts import assert_same
from tests.support.servers import TRANSPORTS, Server
from tests.support.tvm_libraries import KERNELS, MODEL, import_tvm, library, parse

PYTHON = os.environ.get("FARCALL_ARM_PYTHON")
pytestmark = [
    pytest.mark.arm,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not PYTHON, reason="FARCALL_ARM_PYTHON is not set"),
]


@pytest.fixture(scope="module")
def board():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", PYTHON)
        running = Server(allow_native=True, sandbox="auto")  # QEMU has no Landlock or seccomp.
    with running:
        yield running


@pytest.fixture(params=TRANSPORTS)
def session(request, board):
    with board.connect(transport=request.param) as opened:
        yield opened


def cross_compiled(source, target, path):
    tvm = import_tvm()
    config = {key: target.export()[key] for key in ("kind", "mtriple", "mattr")}
    compiled = tvm.compile(parse(source), tvm.target.Target(config))
    compiled.export_library(str(path), cc="aarch64-linux-gnu-g++")
    return path


def test_the_target_is_arms(session):
    (target,) = session.targets
    assert target.get_attr("mtriple") == "aarch64-linux-gnu"
    assert "+neon" in target.get_attr("mattr")


def test_an_onnx_model(session):
    weight, x = random_floats(64, 64), random_floats(8, 64, seed=1)
    found = session.load(import_model(dense_layer(weight)))(x)
    np.testing.assert_allclose(found, np.maximum(x.astype(float) @ weight, 0), atol=1e-4)


def test_a_script_with_a_hot_loop(session):
    @farcall.script
    def main(x, rounds):
        total, counts = 0, np.zeros(len(x), np.int64)
        for i in range(rounds):
            total = (total * 31 + i) % 1_000_003
            counts[total % len(x)] += x[i % len(x)]
        return total, np.cumsum(counts)

    x = np.arange(16)
    assert_same(session.load(main)(x, 50_000), main.__wrapped__(x, 50_000))


def test_an_endless_script_is_stopped(session):
    @farcall.script
    def spin(n):
        while n > 0:
            n = n % 7 + 1

    vm, kept = session.load(spin), session.put(np.arange(3))
    with pytest.raises(farcall.Timeout):
        vm.options(timeout=2)(1)
    assert kept.numpy().tolist() == [0, 1, 2]


def test_kernels_that_tvm_cross_compiled(session, tmp_path):
    vm = session.load(cross_compiled(KERNELS, session.targets[0], tmp_path / "kernels.so"))
    x, out = random_floats(64), session.empty(64)
    vm["add"](x, x + 1, out)
    np.testing.assert_array_equal(out.numpy(), x + (x + 1))
    assert vm.time_evaluator("double_wide", number=2, repeat=2)(x, out).min > 0
    np.testing.assert_array_equal(out.numpy(), 2 * x)


def test_a_model_that_tvm_cross_compiled(session, tmp_path):
    vm = session.load(cross_compiled(MODEL, session.targets[0], tmp_path / "model.so"))
    assert vm(np.float32([[1, 1], [0, 2]]))[0].tolist() == [[5, 7, 9], [8, 10, 12]]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is no x86")
def test_an_x86_library_is_refused_by_name(session):
    with pytest.raises(farcall.Error, match=r"x86_64.*aarch64"):
        session.load(library(KERNELS))
