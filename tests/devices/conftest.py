import pytest

import farcall
from tests.support.gpus import GPUS, TARGETS, available


@pytest.fixture(params=TARGETS)
def kind(request):
    """Each kind of Target."""
    with available(request.param) as name:
        yield name


@pytest.fixture(scope="module", params=TARGETS)
def device_session(request):
    """A local session whose first Target is of each kind."""
    with available(request.param) as name, farcall.local([name, "llvm"]) as session:
        yield session


@pytest.fixture(scope="module", params=GPUS)
def gpu_session(request):
    with available(request.param), farcall.local(["cuda", "llvm"]) as session:
        yield session
