"""Listing GPUs, and saying why there is none."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import farcall
from farcall_vm.importers.onnx_model import import_model
from tests.support.commands import succeeds
from tests.support.gpus import HAS_CUPY, emulated_only, why_no_gpu
from tests.support.onnx_models import dense_layer
from tests.support.servers import Server

NEGATE = "packed negative\nfunction main(x)\n Invoke negative, [r0] -> r1\n Ret r1"


def test_without_a_gpu_nothing_runs_on_the_cpu_instead():
    if not why_no_gpu():
        pytest.skip("there is a GPU")
    message = "no CUDA GPU can be used" if HAS_CUPY else "needs CuPy.*extra 'cuda'"
    with pytest.raises(farcall.Unavailable, match=message):
        farcall.local("cuda")


@emulated_only
def test_a_server_does_not_start_without_the_gpu_it_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(farcall.Error, match="no CUDA GPU can be used"):
        farcall.launch(target="cuda")
    with farcall.launch() as session:
        assert [target.kind for target in session.targets] == ["llvm"]


@emulated_only
def test_the_drivers_reason_is_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(farcall.Unavailable, match="no CUDA GPU can be used: cudaErrorNoDevice"):
        farcall.local("cuda")


@emulated_only
def test_a_server_lists_each_gpu_and_its_workers_can_use_them():
    """The emulator fails in a process that was forked after it was first used."""
    with Server() as server, server.connect() as session:
        assert [(target.kind, target.get_attr("arch")) for target in session.targets] == [
            ("llvm", None),
            ("cuda", "sm_80"),
            ("cuda", "sm_90"),
        ]
        vm = session.load(farcall.assemble(NEGATE), "cuda -arch=sm_90")
        assert vm(session.put(np.int32([1]), "cuda:1")).tolist() == [-1]
        x = np.arange(20_000_000, dtype="int32")
        np.testing.assert_array_equal(session.put(x, "cuda:1").numpy(), x)
        with pytest.raises(farcall.NotFound, match=r"cuda:1 \(Emulated 1, sm_90\)"):
            session.put(1, "cuda:2")


@pytest.mark.parametrize("target", ["cuda:1", "cuda -arch=sm_90", "llvm:0 -num-cores=1"])
@emulated_only
def test_a_command_chooses_one_device_of_its_private_server(target, tmp_path):
    (tmp_path / "negate.fasm").write_text(NEGATE)
    words = ["-i", "1", "--duration", "0.01", "--min-repeat-ms", "0", "--json", "--target", target]
    report = json.loads(succeeds("bench", tmp_path / "negate.fasm", *words))
    chosen = farcall.Target(report["target"])
    assert chosen.get_attr("arch") == "sm_90" or chosen.get_attr("num-cores") == 1


@emulated_only
def test_listing_gpus_leaves_cuda_out_of_the_process():
    code = "import farcall, sys; print(len(farcall.local('cuda').targets), 'cupy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2 False\n"


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        (["cuda", "cuda"], farcall.InvalidArgument, "once.*CUDA_VISIBLE_DEVICES"),
        ("cuda:1", farcall.InvalidArgument, "no index.*CUDA_VISIBLE_DEVICES"),
        ("cuda -arch=sm_90", farcall.NotFound, "cuda:0.*needs the sm_90.*sm_80"),
    ],
)
@emulated_only
def test_a_list_of_targets_that_cannot_be_offered(targets, error, message):
    with pytest.raises(error, match=message):
        farcall.local(targets)


@pytest.mark.filterwarnings("ignore:Specified provider")
@emulated_only
def test_onnx_runtime_must_have_and_start_its_cuda_provider(monkeypatch):
    model = import_model(dense_layer(np.eye(2, dtype="float32")))
    with farcall.local("cuda") as session:
        monkeypatch.setattr(onnxruntime, "get_available_providers", list)
        with pytest.raises(farcall.Unavailable, match=r"no CUDA provider.*onnxruntime-gpu"):
            session.load(model)
        # Listed, but failing to start: ONNX Runtime itself then goes on with the CPU.
        listed = ["CUDAExecutionProvider"]
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
        with pytest.raises(farcall.Unavailable, match="could not start its CUDA provider"):
            session.load(model)


@emulated_only
def test_a_pool_has_a_server_for_each_gpu(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    with farcall.Pool(target="cuda") as pool:
        assert [target.get_attr("arch") for target in pool.targets] == ["sm_90", "sm_80"]
        with pool.lease("cuda:1") as session:
            assert [target.get_attr("arch") for target in session.targets] == ["sm_80"]
