"""Sessions through a forward proxy, nginx, and a gRPC proxy that limits pings."""

import math
import re
import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import farcall
from tests.support.proxies import GrpcProxy, nginx, tinyproxy
from tests.support.servers import wait_until
from tests.support.workbench import WORKBENCH, holding

MANUAL = (Path(__file__).parents[2] / "docs/deploy.md").read_text()
# Loopback, in a spelling that FARCALL_PROXY does not spare.
FAR = "127.1"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy", "FARCALL_PROXY", "FARCALL_KEEPALIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def proxy(server, tmp_path):
    with tinyproxy(tmp_path, server.port) as address:
        yield f"http://ann:pw@{address}"


@pytest.fixture
def tunnels(proxy, tmp_path):
    return lambda: set(re.findall(r"CONNECT (\S+):\d+", (tmp_path / "log").read_text()))


def work_in(session):
    """An upload, large tensors, a handle, a stream and a cancel."""
    assert session.transport == "grpc"
    weights = np.random.default_rng().random(1 << 20)
    np.testing.assert_array_equal(session.load(holding(weights))(weights), 2 * weights)
    vm = session.load(WORKBENCH)
    kept = session.put(weights)
    assert len(list(vm["generate"].stream("proxied", 40))) == 40
    with pytest.raises(farcall.Timeout):
        vm["spin"].options(timeout=0.05)()
    np.testing.assert_array_equal(vm["echo"](kept), weights)


def test_a_session_through_a_forward_proxy(server, proxy, tunnels, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", None)  # The proxy looks the name up.
    with farcall.connect(f"localhost:{server.port}", proxy=proxy) as session:
        work_in(session)
    assert tunnels() == {"localhost"}


def test_the_variable_serves_sessions_and_replicas(server, proxy, tunnels, monkeypatch, tmp_path):
    monkeypatch.setenv("FARCALL_PROXY", proxy)
    address = f"{FAR}:{server.port}"
    with farcall.replicas(address) as replicas:
        assert replicas.load(WORKBENCH)["echo"](3) == 3
    assert tunnels() == {FAR}
    with farcall.connect(address) as session:
        assert session.transport == "grpc"
    with farcall.connect(address, proxy="") as session:
        assert session.shares_memory
    with pytest.raises(farcall.InvalidArgument, match="one address"):
        farcall.replicas([address, address])


def test_no_proxy_is_used_unasked(server, proxy, tunnels, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy)
    farcall.connect(f"{FAR}:{server.port}").close()
    monkeypatch.setenv("FARCALL_PROXY", proxy)
    farcall.connect(server.address).close()
    farcall.connect(f"localhost:{server.port}").close()
    monkeypatch.setenv("no_proxy", server.address.split(":")[0])
    farcall.connect(server.address, proxy=proxy).close()
    assert tunnels() == set()


def test_a_proxy_that_refuses_is_named_without_its_password(server, proxy):
    with pytest.raises(
        farcall.Unavailable, match=r"proxy returned response code 40[17]$"
    ) as caught:
        farcall.connect(server.address, proxy=proxy.replace("pw", "hush"), timeout=0.5)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    "proxy", ["socks5://ann:hush@127.0.0.1:1", "https://127.0.0.1", "127.0.0.1:x", "http://", 3]
)
def test_a_proxy_that_grpc_would_skip_is_refused(server, proxy):
    with pytest.raises(farcall.InvalidArgument, match="proxy is a URL") as caught:
        server.connect(proxy=proxy)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("seconds", [0, -1, math.nan, True, "often"])
def test_a_bad_keepalive_is_refused(server, seconds, monkeypatch):
    with pytest.raises(farcall.InvalidArgument, match=r"^keepalive is the seconds"):
        server.connect(keepalive=seconds)
    monkeypatch.setenv("FARCALL_KEEPALIVE", str(seconds))
    with pytest.raises(farcall.InvalidArgument, match=r"^FARCALL_KEEPALIVE is the seconds"):
        server.connect()


def manuals_location(server):
    (location,) = re.findall(r"```nginx\n(.*?)```", MANUAL, re.S)
    return location.replace("10.0.0.5:9090", server.address)


def test_a_session_through_nginx(server, tmp_path):
    with nginx(tmp_path, manuals_location(server)) as address, farcall.connect(address) as session:
        work_in(session)


@pytest.mark.slow
def test_a_session_outlives_the_streams_that_nginx_ends(server, tmp_path):
    location = manuals_location(server).replace("1d", "300ms")
    with nginx(tmp_path, location) as address, farcall.connect(address) as session:
        kept = session.put(np.arange(3))
        vm = session.load(WORKBENCH)
        assert vm["test.sleep"](1.0) == 1.0
        assert (tmp_path / "log").read_text().count("/Session ") > 1
        assert vm["echo"](kept).tolist() == [0, 1, 2]


def test_nginxs_limit_on_sizes_is_named(server, tmp_path):
    location = f"location / {{ grpc_pass {server.address}; }}"
    large = np.random.default_rng().random(1 << 19)
    with nginx(tmp_path, location) as address, farcall.connect(address, timeout=1) as session:
        with pytest.raises(farcall.ResourceExhausted, match="proxy"):
            session.load(holding(large))
        with pytest.raises(farcall.ResourceExhausted, match="proxy"):
            session.load(WORKBENCH)["echo"].options(timeout=5)(large)


@pytest.mark.slow
def test_pings_can_be_slowed_for_a_grpc_proxy(server, monkeypatch):
    monkeypatch.setenv("FARCALL_KEEPALIVE", "0.1")
    with (
        closing(GrpcProxy(server.address)) as strict,
        closing(GrpcProxy(server.address)) as spared,
        farcall.connect(spared.address, keepalive=math.inf) as quiet,
        farcall.connect(strict.address) as eager,
    ):
        wait_until(lambda: strict.methods.count("Session") > 1)
        assert spared.methods.count("Session") == 1
        assert eager.load(WORKBENCH)["echo"](1) == quiet.load(WORKBENCH)["echo"](1) == 1
