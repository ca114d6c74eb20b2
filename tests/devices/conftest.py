import pytest

import farcall
from tests.support.gpus import TARGETS, available


@pytest.fixture(params=TARGETS)
def kind(request):
    """Each kind of Target."""
    return available(request.param)


@pytest.fixture(scope="module", params=TARGETS)
def device_session(request):
    """A local session whose first Target is of each kind."""
    with farcall.local([available(request.param), "llvm"]) as session:
        yield session


@pytest.fixture(scope="module")
def gpu_session():
    with farcall.local([available("cuda"), "llvm"]) as session:
        yield session
