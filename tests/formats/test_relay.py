import numpy as np
import pytest

from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats.relay import read_relay
from farcall_vm.kernels.registry import register_func
from farcall_vm.loading import load
from tests.support.relay_files import LATE_BOUND, relay_file

X = np.int32([1, 2])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "code.ro").write_bytes(relay_file())
    return tmp_path / "code.ro"


def test_primitives_bind_to_the_kernels_given(path):
    larger = register_func("test.larger", lambda a, b, c: np.maximum(a, b, out=c), override=True)
    assert load(path, kernels={"fused_add": "add"})(X).tolist() == [11, 22]
    assert load(path, kernels={"fused_add": larger})(X).tolist() == [10, 20]


def test_other_primitives_keep_their_names(path):
    with pytest.raises(InvalidExecutable, match="registered as 'fused_add'"):
        load(path)(X)


@pytest.mark.parametrize(
    ("kernels", "words"),
    [
        ({"fused_ad": "add"}, "names 'fused_ad', but the primitives are: fused_add"),
        ({"fused_add": np.add}, "must be the name given to register_func"),
        (["add"], "kernels must map"),
    ],
)
def test_a_wrong_binding_is_refused(path, kernels, words):
    with pytest.raises(InvalidArgument, match=words):
        load(path, kernels=kernels)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (relay_file(version="0.12.0"), "from TVM '0.12.0', but farcall reads those of TVM 0.19"),
        (relay_file(constant=LATE_BOUND), "'const_0' is late-bound"),
        (relay_file([(21,)]), "no opcode has the number 21"),
        (relay_file([(0, 1)]), "too few operands"),
        (relay_file([(1, 0, 0)]), "Ret has too many operands"),
        (relay_file([(7, 0, -1, 1)]), "too few operands"),
        (relay_file([(4, 1, 0, 0)]), "primitive 1 is called, of only 1"),
        (relay_file()[:-1] + b"\1", "checksum"),
        (relay_file() + b"\0", "more bytes follow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused(data, words):
    with pytest.raises(InvalidExecutable, match=words):
        read_relay(memoryview(data))


def test_a_file_cut_anywhere_is_called_truncated():
    data = memoryview(relay_file())
    for size in range(len(data)):
        with pytest.raises(InvalidExecutable, match="truncated"):
            read_relay(data[:size])
