import ml_dtypes
import numpy as np
import pytest

from farcall_vm.errors import InvalidArgument
from farcall_vm.importers.dlpack import from_dlpack

VALUES = np.array([[1, -2, 0.5], [4, 0, -8]], "f")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Foreign:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


def test_any_producer_is_read_in_place():
    array = from_dlpack(Foreign(VALUES.T))
    np.testing.assert_array_equal(array, VALUES.T, strict=True)
    assert np.shares_memory(array, VALUES)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "bool"])
@pytest.mark.slow
def test_torch_tensors_keep_their_type_in_any_layout(torch, name):
    tensor = torch.tensor(VALUES, requires_grad=True).to(getattr(torch, name))
    expected = VALUES.astype(getattr(ml_dtypes, name, name))
    for ours, theirs in [
        (tensor.T, expected.T),
        (tensor[0, 1], expected[0, 1]),
        (tensor[:0], expected[:0]),
    ]:
        np.testing.assert_array_equal(from_dlpack(ours), theirs, strict=True)


@pytest.mark.slow
def test_a_lazy_conjugate_is_resolved(torch):
    assert from_dlpack(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]


@pytest.mark.slow
def test_tensors_without_dense_values_are_refused(torch):
    for tensor, cause in [
        (torch.eye(2).to_sparse(), "Sparse"),
        (torch.eye(2, device="meta"), "meta"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            from_dlpack(tensor)
