import os
import runpy

import pytest
from hypothesis import HealthCheck, settings

import farcall
from tests.support.servers import PLUGIN, TRANSPORTS, Server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server():
    """Shared by all tests, with default settings, an HTTP port and tests/support/plugin.py."""
    with Server(http_port=0) as running:
        yield running


@pytest.fixture(params=TRANSPORTS)
def remote(request, server):
    """A session on the shared server, over each transport."""
    with server.connect(transport=request.param) as session:
        assert session.transport == request.param
        yield session


@pytest.fixture(params=["local", *TRANSPORTS])
def session(request):
    """Each kind of session."""
    if request.param == "local":
        runpy.run_path(PLUGIN)
        opened = farcall.local()
    else:
        server = request.getfixturevalue("server")
        opened = server.connect(transport=request.param)
    with opened:
        yield opened
