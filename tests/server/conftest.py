import grpc
import pytest

from tests.support.servers import TRANSPORTS, Server
from tests.support.workbench import WORKBENCH

MIB = 1 << 20


@pytest.fixture(scope="package")
def strict():
    """A server whose limits are easy to reach."""
    with Server(
        max_session_memory=256 * MIB,
        max_sessions=3,
        max_queued_calls=20,
        max_queued_bytes=100 * MIB,
        max_call_time=4,
        max_upload_size=8 * MIB,
        max_store_size=20 * MIB,
        max_instructions=1000,
        max_registers=100,
        max_call_depth=50,
        max_nesting=20,
        resume_grace=1,
        kill_grace=0.2,
        keepalive=0.25,
    ) as running:
        yield running


@pytest.fixture(params=TRANSPORTS)
def limited(request, strict):
    with strict.connect(transport=request.param) as session:
        yield session


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.fixture
def vm(remote):
    return remote.load(WORKBENCH)
