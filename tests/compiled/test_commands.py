import json

import numpy as np
import pytest

from tests.support.commands import succeeds
from tests.support.tvm_libraries import KERNELS, MODEL, library


@pytest.fixture(autouse=True)
def chosen_server(native_server, monkeypatch):
    monkeypatch.setenv("FARCALL_SERVER", native_server.address)


def test_run_gives_a_kernels_tensors_after_the_call(tmp_path):
    succeeds("run", library(KERNELS), "-f", "add", "--dim", "n=5", "-o", tmp_path / "out.npz")
    a, b, c = np.load(tmp_path / "out.npz").values()
    np.testing.assert_array_equal(c, a + b)


def test_bench_calls_a_kernel_from_several_sessions():
    words = ["-f", "add", "-c", "2", "--duration", "0.1", "--min-repeat-ms", "0", "--json"]
    assert json.loads(succeeds("bench", library(KERNELS), *words))["calls"] >= 2


def test_a_relax_function_gives_its_result():
    assert "output.0: float32[3, 3]" in succeeds("run", library(MODEL), "--shape", "x=3,2")


def test_run_shows_the_number_that_a_kernel_returns():
    assert succeeds("run", library(KERNELS), "-f", "successor", "-i", "41") == "output: 42\n"
