"""Libraries that cannot run, may not run, or bring their worker down."""

import platform
import struct
import subprocess
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import farcall
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel
from farcall_vm.importers.tvm_library import import_library
from tests.support.tvm_libraries import ADD_ONE, ADD_ONE_ON_GPU, KERNELS, MODEL, library


@pytest.fixture
def written(tmp_path):
    def write(data, name="library.so"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture
def from_c(tmp_path):
    library(ADD_ONE)  # skips where there is no TVM, which needs a C compiler too

    def compile_c(source, *flags):
        command = ["cc", "-x", "c", "-", "-fPIC", *(flags or ["-shared"]), "-o", tmp_path / "c.so"]
        subprocess.run(command, input=source.encode(), check=True)
        return tmp_path / "c.so"

    return compile_c


def test_the_importer_finds_functions_and_their_types():
    kernels, model = farcall.load(library(KERNELS)), farcall.load(library(MODEL))
    assert {name: str(signature) for name, signature in kernels.signatures.items()} == {
        "add": "(A: float32[n], B: float32[n], C: float32[n])",
        "address": "(A: float32[n])",
        "crash": "()",
        "double_wide": "(A: float32[64], B: float32[64])",
        "hang": "()",
        "scale_in_place": "(A: float32[n], k)",
        "split": "(A: int32[n], odd: bool[n], total: int32[])",
        "successor": "(a)",
    }
    assert {name: str(signature) for name, signature in model.signatures.items()} == {
        "main": "(x: float32[n, 2])",
        "ones": "(shape)",
        "pair_sum": "(pair)",
        "same": "(x)",
        "twice": "(x: bfloat16[n])",
        "weights": "()",
    }


@pytest.mark.parametrize("name", ["saved.fcx", "saved.fasm"])
def test_a_saved_library_runs(tmp_path, name):
    farcall.load(library(MODEL)).save(tmp_path / name)
    assert farcall.load(tmp_path / name)(np.float32([[0, 1]]))[0].tolist() == [[4, 5, 6]]


@pytest.mark.slow
def test_a_client_needs_no_tvm_and_never_maps_the_library(native_server):
    code = """if True:
        import sys
        sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
        import farcall
        print(farcall.connect(sys.argv[1]).load(sys.argv[2])([[1, 0]])[0].tolist())
        print([line for line in open("/proc/self/maps") if "library" in line.split("/")[-1]])
        try:
            farcall.local().load(sys.argv[2])
        except farcall.Unavailable as error:
            print("extra 'tvm'" in str(error))
    """
    command = [sys.executable, "-c", code, native_server.address, library(MODEL)]
    assert subprocess.check_output(command, text=True) == "[[1.0, 2.0, 3.0]]\n[]\nTrue\n"


def test_native_code_needs_the_flag_and_does_not_start_without_it(remote, from_c, tmp_path):
    mark = tmp_path / "loaded"
    path = from_c(
        "#include <stdio.h>\nint __tvm_ffi_f(void) { return 0; }\n"
        f'__attribute__((constructor)) void mark(void) {{ fclose(fopen("{mark}", "w")); }}'
    )
    with pytest.raises(farcall.PermissionDenied, match="--allow-native"):
        remote.load(path)
    assert not mark.exists()
    assert farcall.load(path)() is None
    assert mark.exists()


def test_the_workers_template_has_tvm_but_one_thread_and_no_pytorch(native_server):
    (template,) = psutil.Process(native_server.process.pid).children()
    with native_server.connect():  # OpenBLAS ends its threads at the first fork.
        assert template.num_threads() == 1
    mapped = " ".join(region.path for region in template.memory_maps())
    assert "libtvm_runtime" in mapped
    assert "libtorch" not in mapped


def test_another_architecture_is_imported_but_does_not_load(session, written):
    other, number = ("x86_64", 62) if platform.machine() == "aarch64" else ("aarch64", 183)
    data = bytearray(library(ADD_ONE).read_bytes())
    struct.pack_into("<H", data, 18, number)
    executable = farcall.load(written(data))
    with pytest.raises(farcall.InvalidExecutable, match=f"for the {other} .*{platform.machine()}"):
        session.load(executable)


def test_a_gpu_library_does_not_load_on_the_cpu(session):
    with pytest.raises(farcall.InvalidExecutable, match="compiled for cuda"):
        session.load(library(ADD_ONE_ON_GPU, "cuda"))


def test_other_tvm_versions(session, written, from_c):
    version = struct.pack("<Q", 4) + b"0.14"
    newer = library(MODEL).read_bytes().replace(version, version[:-2] + b"99")
    with pytest.raises(farcall.InvalidExecutable, match=r"another TVM version.*0\.99.*0\.14"):
        session.load(written(newer))
    with pytest.raises(farcall.InvalidExecutable, match="before tvm-ffi"):
        session.load(from_c('const char __tvm_main__[] = "f"; int f(void) { return 0; }'))
    with pytest.raises(farcall.InvalidExecutable, match=r"another TVM version.*TVMNewerCall"):
        session.load(from_c("int TVMNewerCall(); int __tvm_ffi_f() { return TVMNewerCall(); }"))


def test_files_that_are_not_tvm_libraries(written, from_c):
    with pytest.raises(farcall.InvalidExecutable, match="no functions that TVM compiled"):
        farcall.load(from_c("int f(void) { return 0; }"))
    with pytest.raises(farcall.InvalidExecutable, match="not a shared library"):
        farcall.load(from_c("int __tvm_ffi_f(void) { return 0; }", "-c"))
    with pytest.raises(farcall.InvalidExecutable, match="not a Linux shared library"):
        farcall.load(written(b"\xcf\xfa\xed\xfe" + bytes(100)))


def test_every_truncation_is_named(written):
    data = library(MODEL).read_bytes()
    for size in (4, 63, 64, *range(100, len(data), 997), len(data) - 1):
        with pytest.raises(farcall.InvalidExecutable, match=r"library\.so.*truncated"):
            farcall.load(written(data[:size]))


@pytest.mark.parametrize(
    ("size", "symbol", "message"), [(9000, "add_one", "truncated"), (None, "g", "no function 'g'")]
)
def test_the_worker_checks_a_library_for_itself(session, size, symbol, message):
    builder = farcall.Builder()
    code = Blob(library(ADD_ONE).read_bytes()[:size])
    builder.add_kernel("main", CompiledKernel("tvm", code, symbol=symbol), None)
    with pytest.raises(farcall.InvalidExecutable, match=message):
        session.load(builder.build())


@pytest.mark.slow
def test_damage_is_never_an_internal_error():
    original = library(MODEL).read_bytes()
    modules = original.index(b"relax.VMExecutable")
    # The headers and symbols, the Relax function table, and the section table.
    places = [*range(1500), *range(modules - 60, modules + 600), *range(-2300, 0)]

    @settings(max_examples=100)
    @given(st.lists(st.tuples(st.sampled_from(places), st.integers(0, 255)), max_size=30))
    def check(edits):
        data = bytearray(original)
        for place, byte in edits:
            data[place] = byte
        try:
            assert import_library(memoryview(data)).kernels
        except farcall.InvalidExecutable:
            assert data != original

    check()


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [("crash", farcall.Unavailable, "SIGSEGV"), ("hang", farcall.Timeout, None)],
)
def test_a_bad_kernel_costs_only_its_worker(native_server, name, error, message):
    with native_server.connect() as session, native_server.connect() as neighbour:
        vm, kept = session.load(library(KERNELS)), neighbour.put(np.float32([7]))
        with pytest.raises(error, match=message):
            vm[name].options(timeout=0.3 if name == "hang" else 60)()
        assert kept.numpy().tolist() == [7]
        assert vm["successor"](1) == 2
