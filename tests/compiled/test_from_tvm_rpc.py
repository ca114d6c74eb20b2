"""Runs both sides of docs/from-tvm-rpc.md, and compares what they get."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support.scripts import run_cell
from tests.support.servers import wait_until
from tests.support.tvm_libraries import ADD_ONE, import_tvm, library, runner_input

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

PAGE = Path(__file__).parents[2] / "docs" / "from-tvm-rpc.md"
MODEL = """
@I.ir_module
class Model:
    @R.function
    def main(x: R.Tensor((4, 2), "float32")):
        return (R.add(x, x), R.sum(x))
"""


@pytest.fixture(autouse=True)
def libraries(tmp_path, monkeypatch):
    shutil.copy(library(MODEL), tmp_path / "model.so")
    shutil.copy(library(ADD_ONE), tmp_path / "add_one.so")
    monkeypatch.chdir(tmp_path)


def run_side(other_side, addresses, names):
    """Runs the snippets not marked as the other side's, on the servers that the test started."""
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S):
        if not block.startswith(f"# {other_side}\n"):
            for shown, actual in addresses.items():
                block = block.replace(shown, actual)
            assert "localhost" not in block
            run_cell(block, names)
    np.testing.assert_array_equal(names["filled"], np.arange(1, 65))
    assert (names["y"].tolist(), names["total"].tolist()) == ([[2, 2]] * 4, 8)
    assert len(names["model_time"].results) == 3
    assert 0 < names["kernel_time"].median < 1


def check_runner(runner):
    result = runner.run([runner_input(ADD_ONE)])[0].result()
    assert result.error_msg is None
    assert 0 < float(result.run_secs[0]) < 1


def test_the_farcall_snippets(native_server):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        addresses = {
            "localhost:9090": native_server.address,
            "tcp://localhost:8786": cluster.scheduler_address,
        }
        names = {}
        try:
            run_side("TVM RPC", addresses, names)
            check_runner(names["runner"])
            check_runner(names["other_runner"])
        finally:
            for name in {"session", "pool"} & names.keys():
                names[name].close()


def test_the_tvm_rpc_snippets():
    import_tvm()
    pytest.importorskip("tornado", reason="TVM's tracker needs tornado")
    from tvm import rpc
    from tvm.rpc.tracker import Tracker

    with ExitStack() as stack:
        # TVM takes no port 0, but goes on to the first port that is free.
        where = {"host": "127.0.0.1", "port": 19100, "port_end": 19900, "silent": True}
        stack.callback((tracker := Tracker(**where)).terminate)
        stack.callback((server := rpc.Server(**where)).terminate)
        board = rpc.Server(**where, key="boards", tracker_addr=("127.0.0.1", tracker.port))
        stack.callback(board.terminate)
        wait_until(lambda: rpc.connect_tracker("127.0.0.1", tracker.port).summary()["server_info"])
        addresses = {
            '"localhost", 9091': f'"127.0.0.1", {server.port}',
            '"localhost", 9190': f'"127.0.0.1", {tracker.port}',
        }
        names = {}
        run_side("farcall", addresses, names)
        check_runner(names["runner"])
