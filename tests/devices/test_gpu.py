"""What is particular to a GPU."""

import numpy as np
import psutil
import pytest

import farcall
from farcall_vm.devices import idleness, open_device
from farcall_vm.importers.onnx_model import import_model
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.registry import find_packed
from tests.serving.test_joined_streams import LSTM, plain_lstm
from tests.serving.test_lockstep import wandering
from tests.support.crowds import Crowd, watch_lockstep
from tests.support.decoders import declared, decoder, greedy, greedy_alone
from tests.support.gpus import EMULATED, available, emulated_only, real_only
from tests.support.onnx_models import dense_layer, parse, random_floats
from tests.support.servers import wait_until
from tests.support.tvm_libraries import ADD_ONE, ADD_ONE_ON_GPU, library

pytestmark = pytest.mark.gpu

X = np.arange(6, dtype="float32").reshape(2, 3)

farcall.register_func(
    "test.sides",
    lambda *values: tuple("host" if type(v).__module__ == "numpy" else "gpu" for v in values),
    override=True,
)


def test_tensors_are_on_the_gpu_and_shapes_on_the_host(gpu_session):
    program = """
        packed test.sides
        packed prod
        packed divide
        packed zeros
        function main(x, handle)
            ShapeOf r0 -> r2
            Invoke prod, [r2] -> r3
            LoadConsti 2 -> r4
            Invoke divide, [r0, r4] -> r5
            Invoke zeros, [r2] -> r6
            Invoke test.sides, [r0, r1, r2, r3, r5, r6] -> r7
            AllocADT 0, [r7, r5] -> r8
            Ret r8
    """
    sides, halves = gpu_session.load(farcall.assemble(program))(X, gpu_session.put(X))
    assert sides == ("gpu", "gpu", "host", "host", "gpu", "gpu")
    np.testing.assert_array_equal(halves, X / 2)


def test_device_copy_moves_data_both_ways(gpu_session):
    program = """
        device d0 type=2
        device d1 type=1
        packed test.sides
        packed negative
        function main(x)
            DeviceCopy r0, d0, d1 -> r1
            Invoke negative, [r1] -> r2
            DeviceCopy r2, d1, d0 -> r3
            Invoke test.sides, [r0, r1, r2, r3] -> r4
            AllocADT 0, [r4, r3] -> r5
            Ret r5
    """
    sides, negated = gpu_session.load(farcall.assemble(program))(X)
    assert sides == ("gpu", "host", "host", "gpu")
    np.testing.assert_array_equal(negated, -X)


@pytest.mark.parametrize(("held", "run"), [("cuda", "llvm"), ("llvm", "cuda")])
def test_a_handle_from_the_other_side_is_read_but_never_an_output(gpu_session, held, run):
    program = "packed add\nfunction main(x, out)\n InvokePacked add, 1, [r0, r0, r1]\n Ret r1"
    vm, handle = gpu_session.load(farcall.assemble(program), run), gpu_session.put(X, held)
    np.testing.assert_array_equal(vm(handle, gpu_session.empty((2, 3), target=run)), 2 * X)
    with pytest.raises(farcall.ExecutionError, match="read-only"):
        vm(X, handle)


def test_two_gpus_take_turns(gpu_session):
    if [target.kind for target in gpu_session.targets].count("cuda") < 2:
        pytest.skip("there is only one GPU")

    @farcall.script
    def count(x):
        for _ in range(3):
            x = x + np.ones(3, np.float32)
            yield x

    handle = gpu_session.put(X, "cuda:1")
    streams = [gpu_session.load(count, name).stream(handle) for name in ("cuda:0", "cuda:1")]
    assert [(a[0, 0], b[0, 0]) for a, b in zip(*streams, strict=True)] == [(1, 1), (2, 2), (3, 3)]


def test_a_misaligned_tensor_is_refused(gpu_session):
    device = open_device(gpu_session.targets[0])
    with pytest.raises(farcall.ExecutionError, match="multiple of 4 bytes"):
        device.view(device.allocate(64), 2, (1,), np.dtype("float32"))


def test_a_cpu_library_does_not_run_in_a_gpus_place(gpu_session):
    with pytest.raises(farcall.InvalidExecutable, match="compiled for llvm"):
        gpu_session.load(library(ADD_ONE), "cuda")


@real_only
def test_a_tvm_kernel_fills_a_gpu_tensor():
    with farcall.local(available("cuda")) as session:
        vm, x = session.load(library(ADD_ONE_ON_GPU, "cuda")), random_floats(64)
        vm(x, out := session.empty(64))
        np.testing.assert_array_equal(out.numpy(), x + 1)
        with pytest.raises(farcall.InvalidArgument, match="writes to its argument"):
            vm(x, np.zeros_like(x))


def test_cupy_has_every_kernel(gpu_session):
    import cupy

    assert all(find_packed(name, cupy).trusted for name in LIBRARY)


def test_cupys_views_keep_their_base_and_stay_read_only(gpu_session):
    from farcall_vm.devices.access import frozen, is_writable
    from farcall_vm.devices.cuda import cupy

    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 64, None, 0), 0)
    data = cupy.ndarray((64,), "uint8", pointer)
    tensor = data[8:32].view("float32").reshape(2, 3).T
    guarded = frozen(tensor)
    assert tensor.base is data and guarded[1:].base is guarded.base
    assert (guarded.data.ptr, guarded.strides) == (4104, tensor.strides)
    assert is_writable(tensor) and not is_writable(guarded[1:].T)


class TestOnnx:
    """Beside the emulator, ONNX Runtime's CPU provider runs the same I/O binding."""

    @pytest.fixture
    def load(self, gpu_session, monkeypatch):
        if EMULATED:
            monkeypatch.setattr("farcall_vm.engines.ort.cuda.PROVIDER", "CPUExecutionProvider")
            monkeypatch.setattr("farcall_vm.engines.ort.cuda.MEMORY", "cpu")
            monkeypatch.setattr("farcall_vm.engines.ort.cuda.ARENA", "cpu")
        return lambda model, **options: gpu_session.load(import_model(model), **options)

    def test_float32_is_not_lowered(self, gpu_session, load):
        weight, x = random_floats(256, 256), random_floats(256, 256, seed=1)
        vm, exact = load(dense_layer(weight)), np.maximum(x.astype(float) @ weight, 0)
        # With TF32 the error is about a hundred times this.
        np.testing.assert_allclose(vm(gpu_session.put(x)), exact, atol=2e-4)
        np.testing.assert_allclose(load(dense_layer(weight), precision="tf32")(x), exact, atol=0.2)

    def test_a_result_outlives_later_runs_and_its_model(self, load):
        vm = load(dense_layer(np.eye(3, dtype="float32"))).options(keep=True)
        first = vm(X)
        second = vm(vm(X + 1))
        del vm
        assert (first.numpy().tolist(), second.numpy().tolist()) == (X.tolist(), (X + 1).tolist())

    def test_empty_strided_and_scalar_tensors(self, gpu_session, load):
        graph = "g (float[A, B] x, float k) => (float[A, B] y, int64[2] s) "
        model = import_model(parse(graph + "{ y = Mul(x, k) s = Shape(x) }"))

        @farcall.script
        def main(x):
            return model(x.T, np.float32(2))

        for x in (X, X[:0]):
            y, shape = gpu_session.load(main)(x)
            np.testing.assert_array_equal(y, 2 * x.T, strict=True)
            assert shape.tolist() == list(x.T.shape)

    @pytest.mark.parametrize(
        "graph", ["(float[2, 3] x) { }", "(float[2, 3] y) { y = Identity(x) }"]
    )
    def test_an_output_that_is_an_input_owns_its_memory(self, gpu_session, load, graph):
        vm = load(parse(f"g (float[2, 3] x) => {graph}")).options(keep=True)
        first, second = vm(X), vm(X + 1)
        assert (first.numpy().tolist(), second.numpy().tolist()) == (X.tolist(), (X + 1).tolist())

    @emulated_only
    def test_the_engines_arena_shrinks_when_idle(self, load, monkeypatch):
        monkeypatch.setattr(idleness, "IDLE_SECONDS", 0.1)
        graph = "g (int64[1] n, float[1] x) => (float[1] y) { t = Expand(x, n) y = ReduceMax(t) }"
        vm, process = load(parse(graph)), psutil.Process()
        assert vm(np.array([100 << 20]), np.float32([3])) == 3
        peak = process.memory_info().rss
        wait_until(lambda: process.memory_info().rss < peak - (300 << 20))
        assert vm(np.array([2]), np.float32([4])) == 4

    def test_a_decoders_steps_are_joined(self, gpu_session, load, monkeypatch):
        from farcall_vm.engines.ort.cuda import CudaKernel

        kind, crowd = "position_ids", Crowd(gpu_session, monkeypatch, CudaKernel)
        calls = [(np.arange(1, length), 9 - length) for length in (2, 3, 5)]
        crowd.publish(greedy(declared(kind), kind))
        alone = greedy_alone(decoder(kind).SerializeToString())
        assert crowd.values(calls) == [alone(*call) for call in calls]
        assert 3 in crowd.rows and crowd.error is None

    def test_streams_go_in_lockstep(self, gpu_session, load, monkeypatch):
        from farcall_vm.engines.ort.cuda import CudaKernel

        repeats = watch_lockstep(monkeypatch)
        crowd, calls = Crowd(gpu_session, monkeypatch, CudaKernel), [(0, 5), (1, 99), (2, 3)]
        crowd.publish(farcall.script(wandering(LSTM)))
        expected = [list(wandering(plain_lstm())(*call)) for call in calls]
        np.testing.assert_allclose(crowd.values(calls), expected, atol=1e-4)
        assert len(repeats) >= 8 and crowd.error is None

    def test_what_cannot_be_bound_is_refused(self, load):
        with pytest.raises(farcall.InvalidExecutable, match=r"not x: string"):
            load(parse("g (string[1] x) => (string[1] y) { y = Identity(x) }"))
        with pytest.raises(farcall.InvalidArgument, match="'float32' or 'tf32'"):
            load(dense_layer(X), precision="bfloat16")
        with pytest.raises(farcall.InvalidArgument, match="for cuda Targets"):
            load(dense_layer(X), target="llvm", precision="tf32")


@pytest.mark.slow
def test_the_benchmark_runs_and_its_contenders_agree(gpu_session):
    from benchmarks import cuda_matmul

    report = cuda_matmul.run(16, blocks=1, block_seconds=0.05, pause=0)
    assert [figure.name for figure in report.figures] == ["farcall / CuPy"]
