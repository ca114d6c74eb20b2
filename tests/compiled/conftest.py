import pytest

import farcall
from tests.support.servers import Server
from tests.support.tvm_libraries import KERNELS, MODEL, import_tvm, library


@pytest.fixture(scope="package")
def native_server():
    import_tvm()
    with Server(allow_native=True, kill_grace=0.2) as running:
        yield running


@pytest.fixture(
    params=["local", "unix", *(pytest.param(t, marks=pytest.mark.slow) for t in ("grpc", "tcp"))]
)
def session(request):
    """Each kind of session, where native code may run."""
    if request.param == "local":
        opened = farcall.local()
    else:
        server = request.getfixturevalue("native_server")
        opened = server.connect(transport=request.param)
    with opened:
        yield opened


@pytest.fixture
def kernels(session):
    return session.load(library(KERNELS))


@pytest.fixture
def model(session):
    return session.load(library(MODEL))
