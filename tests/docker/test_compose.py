"""compose.yaml and its TLS override."""

import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

import pytest
import trustme

import farcall
from tests.support.containers import MODEL, check_model

pytestmark = pytest.mark.docker
ROOT = Path(__file__).parents[2]


class Project:
    def __init__(self, image):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        self.files = ["compose.yaml"]
        self.variables = {
            "COMPOSE_PROJECT_NAME": f"farcall-test-{secrets.token_hex(4)}",
            "FARCALL_IMAGE": image,
            "FARCALL_PORT": str(port),
        }

    def __call__(self, *words):
        outside = {k: v for k, v in os.environ.items() if not k.startswith("FARCALL_")}
        files = [f"--file={ROOT / name}" for name in self.files]
        command = ["docker", "compose", f"--env-file={os.devnull}", *files, *words]
        done = subprocess.run(command, env=outside | self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def up(self):
        self("up", "--wait", "--wait-timeout=120")
        assert self("ps", "--format={{.Health}}") == "healthy"

    def kept_token(self):
        return self("exec", "farcall", "cat", "/var/lib/farcall/token")


@pytest.fixture
def compose(image):
    project = Project(image)
    yield project
    project("down", "--volumes")


def test_up_alone_gives_a_server_whose_data_outlives_its_container(compose, engine):
    # A name that no image has yet, so that compose builds it.
    built = compose.variables["FARCALL_IMAGE"] = compose.variables["COMPOSE_PROJECT_NAME"]
    with socket.create_server(("127.0.0.1", 0)) as spare:
        compose.variables["FARCALL_DIRECT_PORT"] = str(spare.getsockname()[1])
    compose.up()
    token = compose.kept_token()
    with pytest.raises(farcall.PermissionDenied):
        farcall.connect(compose.address)
    with farcall.connect(compose.address, token) as session:
        check_model(session.load(MODEL))
        assert session.transport == "tcp"
        session.publish("dense", MODEL)
    assert token not in compose("logs")
    limits = engine.containers.get(compose("ps", "--quiet")).attrs["HostConfig"]
    assert (limits["ReadonlyRootfs"], limits["CapDrop"], limits["Memory"]) == (
        True,
        ["ALL"],
        8 << 30,
    )
    assert [binding["HostIp"] for binding in limits["PortBindings"]["9090/tcp"]] == ["127.0.0.1"]

    compose("down")
    compose.up()
    with farcall.connect(compose.address, token) as session:
        check_model(session.model("dense"))
    engine.images.remove(built, force=True, noprune=True)


def test_the_token_may_be_a_variable(compose):
    compose.variables["FARCALL_TOKEN"] = token = "a $token; with 'marks'"
    compose.up()
    # Only FARCALL_PORT has been moved, so the direct port is not published where clients dial it.
    with farcall.connect(compose.address, token) as session:
        assert session.transport == "grpc"


def test_mutual_tls_stays_healthy(compose, tmp_path):
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")
    ca = authority.cert_pem.bytes()
    for variable, content in {
        "FARCALL_TLS_CERT": server.cert_chain_pems[0].bytes(),
        "FARCALL_TLS_KEY": server.private_key_pem.bytes(),
        "FARCALL_TLS_CLIENT_CA": ca,
        "FARCALL_TOKEN_FILE": b"from a secret\r\n",
    }.items():
        (path := tmp_path / variable).write_bytes(content)
        path.chmod(0o644)
        compose.variables[variable] = str(path)
    compose.files.append("compose.tls.yaml")
    (port,) = json.loads(compose("config", "--format=json"))["services"]["farcall"]["ports"]
    assert port["host_ip"] == "0.0.0.0"

    compose.variables["FARCALL_BIND"] = "127.0.0.1"
    compose.up()
    known = farcall.TLS(ca, client.cert_chain_pems[0].bytes(), client.private_key_pem.bytes())
    with farcall.connect(compose.address, "from a secret", known) as session:
        check_model(session.load(MODEL))
    for tls in (None, farcall.TLS(ca)):
        with pytest.raises(farcall.Unavailable):
            farcall.connect(compose.address, "from a secret", tls)

    del compose.variables["FARCALL_TLS_CLIENT_CA"]
    compose.up()
    farcall.connect(compose.address, "from a secret", farcall.TLS(ca)).close()


def test_the_gpu_profile_reserves_a_gpu(compose):
    assert compose("config", "--services") == "farcall"
    service = json.loads(compose("--profile=gpu", "config", "--format=json"))["services"][
        "farcall-gpu"
    ]
    (device,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert device == {"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}
