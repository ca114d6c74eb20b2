from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from farcall_vm.devices import MemoryBudget, open_device
from farcall_vm.errors import InvalidArgument, ResourceExhausted
from farcall_vm.target.target import Target


@pytest.fixture
def new_device(kind):
    return lambda budget=None: open_device(Target(kind), 0, budget)


def test_memory_is_counted_until_the_last_view_dies(new_device):
    device = new_device()
    tensor = device.empty((10, 25), "float32")
    corner = tensor.T[2:].view(np.int32)[0]
    del tensor
    assert device.budget.used == 1000
    del corner
    assert (device.budget.used, device.budget.peak) == (0, 1000)
    device.budget.reset_peak()
    assert device.budget.peak == 0


def test_a_freed_block_is_reused_and_cleared(new_device):
    device = new_device()
    first = device.empty((1000,), "uint8")
    first[:] = 7
    address = device.address(first)
    assert device.address(device.empty((1000,), "uint8")) != address
    del first
    again = device.empty((990,), "uint8")
    assert device.address(again) == address
    assert not again.any()


@pytest.mark.parametrize("alignment", [0, 1, 64, 256, 4096, 48])
def test_alignment(new_device, alignment):
    device = new_device()
    data = device.allocate(100, alignment)
    assert data.size == 100
    assert device.address(data) % (alignment or 1) == 0


def test_devices_share_a_limit(new_device):
    budget = MemoryBudget(1000)
    held = new_device(budget).empty((600,), "uint8")
    with pytest.raises(ResourceExhausted, match=r"500 bytes: 600 are in use.*1,000"):
        new_device(budget).empty((500,), "uint8")
    assert budget.used == held.nbytes


@pytest.mark.parametrize("shape", [(2**62,), (2**40, 2**40)])
def test_an_impossible_size_is_refused_without_a_limit(new_device, shape):
    device = new_device()
    with pytest.raises(ResourceExhausted):
        device.empty(shape, "uint8")
    assert device.budget.used == 0


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((-1,), "int8"), ((1,) * 65, "int8"), ((0, 2**62, 8), "int8"), ((2,), "string")],
)
def test_bad_tensors_are_refused(new_device, shape, dtype):
    with pytest.raises(InvalidArgument):
        new_device().empty(shape, dtype)


def test_idle_blocks_stay_a_small_part_of_the_limit(new_device):
    device = new_device(MemoryBudget(1 << 20))
    for size in range(1000, 1_000_000, 7000):
        device.allocate(size)
        assert device.pool.idle_bytes <= 1 << 18


def test_cpu_devices_are_distinct():
    first, second = (open_device(Target("llvm"), index) for index in (0, 1))
    tensor = first.copy_in(np.arange(4))
    assert first.to_device(tensor) is tensor
    assert not second.holds(tensor[1:])
    moved = second.to_device(tensor)
    assert second.holds(moved) and not np.shares_memory(moved, tensor)
    assert moved.tolist() == [0, 1, 2, 3]
    assert second.holds(np.zeros(1))


def test_threads_never_get_the_same_block(new_device):
    device = new_device()

    def churn(mark):
        for _ in range(500):
            data = device.allocate(4096)
            data += mark
            if (data != mark).any():
                return False
        return True

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(churn, range(1, 5)))
    assert device.budget.used == 0
