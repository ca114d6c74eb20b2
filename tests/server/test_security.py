"""Tokens, TLS and the rule for binding beyond loopback."""

import grpc
import psutil
import pytest
import trustme

import farcall
from farcall.transport.channels import SERVICE, Credentials
from farcall_server.rpc.security import check_exposure
from farcall_server.settings import Settings
from farcall_session.auth import read_token
from tests.support.servers import Server, is_healthy
from tests.support.workbench import WORKBENCH

TOKEN = "s3cret-Token"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    stranger = trustme.CA()
    parts = {"ca": authority.cert_pem, "stranger-ca": stranger.cert_pem}
    for name, issued in {
        "server": authority.issue_cert("localhost"),
        "client": authority.issue_cert("client.test"),
        "stranger": stranger.issue_cert("client.test"),
    }.items():
        parts |= {name: issued.cert_chain_pems[0], f"{name}-key": issued.private_key_pem}
    for name, blob in parts.items():
        blob.write_to_path(folder / name)
    return {name: folder / name for name in parts}


@pytest.fixture(scope="module")
def guarded(pem):
    with Server(TOKEN, tls_cert=pem["server"], tls_key=pem["server-key"]) as running:
        running.address = f"localhost:{running.port}"
        yield running


@pytest.mark.parametrize("shared_memory", [False, True])
def test_tls_with_a_token(guarded, pem, shared_memory):
    with guarded.connect(tls=farcall.TLS(pem["ca"]), shared_memory=shared_memory) as session:
        assert session.transport == ("unix" if shared_memory else "grpc")
        vm = session.load(WORKBENCH)
        with pytest.raises(farcall.Timeout):
            vm["spin"].options(timeout=0.05)()
        assert TOKEN not in repr(session) + str(psutil.Process(vm["test.pid"]()).environ())
    assert TOKEN not in str(psutil.Process(guarded.process.pid).cmdline())


def test_a_server_with_tls_has_no_port_without_it(guarded, pem):
    sockets = psutil.Process(guarded.process.pid).net_connections("tcp")
    assert {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN} == {guarded.port}
    with pytest.raises(farcall.Unavailable, match="not encrypted"):
        guarded.connect(tls=farcall.TLS(pem["ca"]), transport="tcp")


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN.lower()])
def test_every_method_but_health_wants_the_token(guarded, pem, token):
    tls = farcall.TLS(pem["ca"].read_bytes())
    with pytest.raises(farcall.PermissionDenied, match="token"):
        farcall.connect(guarded.address, token, tls)
    credentials = Credentials(token, tls)
    assert is_healthy(guarded.address, credentials)
    paths = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods]
    paths.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    with credentials.open_channel(guarded.address) as channel:
        for path in paths:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(path)(b"", metadata=credentials.metadata, timeout=10)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_server_that_cannot_be_trusted(guarded, server, pem):
    for address, tls in [
        (guarded.address, None),
        (guarded.address, True),
        (guarded.address, farcall.TLS(pem["stranger-ca"])),
        (f"127.0.0.1:{guarded.port}", farcall.TLS(pem["ca"])),  # not the certificate's name
        (server.address, farcall.TLS(pem["ca"])),
    ]:
        with pytest.raises(farcall.Unavailable, match="TLS"):
            farcall.connect(address, TOKEN, tls)


def test_mutual_tls(pem):
    flags = {"tls_cert": pem["server"], "tls_key": pem["server-key"], "tls_client_ca": pem["ca"]}
    with Server(**flags) as server:
        address = f"localhost:{server.port}"
        with farcall.connect(
            address, tls=farcall.TLS(pem["ca"], pem["client"], pem["client-key"])
        ) as session:
            assert session.load(WORKBENCH)(1) == 2
        for identity in ((), (pem["stranger"], pem["stranger-key"])):
            with pytest.raises(farcall.Unavailable):
                farcall.connect(address, tls=farcall.TLS(pem["ca"], *identity))


def test_bad_tls_settings(server, pem):
    for tls in (
        farcall.TLS(cert=pem["client"]),
        farcall.TLS(pem["ca"] / "absent"),
        farcall.TLS(b"junk"),
        "yes",
    ):
        with pytest.raises(farcall.InvalidArgument):
            server.connect(tls=tls)
    with pytest.raises(farcall.InvalidArgument, match="for TLS"):
        farcall.launch(tls_cert=pem["server"], tls_key=pem["client-key"])


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_binding_beyond_loopback_needs_a_guard_or_consent(host, pem):
    with pytest.raises(farcall.InvalidArgument, match="--insecure"):
        check_exposure(Settings(host=host, tls_cert=pem["server"]))
    for way in ({"token": TOKEN}, {"tls_client_ca": pem["ca"]}, {"insecure": True}):
        check_exposure(Settings(host=host, **way))


def test_token_files_as_people_save_them(tmp_path):
    path = tmp_path / "token"
    for data in (b"abc", b"abc\n", b"\xef\xbb\xbfabc\r\n", b"\n  abc \t\n\n"):
        path.write_bytes(data)
        assert read_token(path) == "abc"
    for data in (b"", b"\n", b"abc\ndef", "abc".encode("utf-16"), "abç".encode()):
        path.write_bytes(data)
        with pytest.raises(farcall.InvalidArgument, match="one line of printable ASCII"):
            read_token(path)
