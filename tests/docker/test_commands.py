"""`farcall docker`."""

import secrets
import time

import numpy as np
import pytest

import farcall
from farcall_vm.importers.onnx_model import import_model
from tests.support.commands import fails, succeeds
from tests.support.containers import MODEL, check_model, container_at, output_of
from tests.support.onnx_models import counting_loop

pytestmark = pytest.mark.docker


@pytest.fixture
def name(engine):
    name = f"test-{secrets.token_hex(4)}"
    yield name
    for container in engine.containers.list(all=True, filters={"name": name}):
        container.remove(force=True, v=True)
    for volume in engine.volumes.list(filters={"name": name}):
        volume.remove()


def up(image, name, *flags):
    words = succeeds("docker", "up", "--image", image, "--name", name, "--port", 0, *flags).split()
    variables = dict(word.split("=") for word in words[1:])
    return variables["FARCALL_SERVER"], variables["FARCALL_TOKEN"]


def test_a_server_comes_and_goes_and_its_store_stays(engine, image, name):
    address, token = up(image, name, "--cpus", 1, "--memory", "1g", "--", "--max-sessions", 1)
    with farcall.connect(address, token) as session:
        check_model(session.load(MODEL))
        with pytest.raises(farcall.ResourceExhausted):
            farcall.connect(address, token)
    assert [name, image, address] in [r.split()[:3] for r in succeeds("docker", "ls").splitlines()]
    assert "listening on" in succeeds("docker", "logs", "--name", name)
    assert "exists" in fails("docker", "up", "--image", image, "--name", name)

    succeeds("docker", "down", "--name", name)
    assert name not in succeeds("docker", "ls")
    address, new_token = up(image, name)
    assert new_token != token
    stored = output_of(container_at(engine, address), "ls", "/var/lib/farcall/store/blobs")
    assert set(stored.split()) == set(MODEL.blobs())

    succeeds("docker", "down", "--name", name, "--volume")
    assert engine.volumes.list(filters={"name": name}) == []


def test_sigterm_lets_a_call_finish(engine, image, name):
    address, token = up(image, name)
    container = container_at(engine, address)
    with farcall.connect(address, token) as session:
        count = session.load(import_model(counting_loop()))
        call = count.submit(np.int64(1_000_000), np.zeros(1, np.float32))
        time.sleep(0.2)
        assert not call.done()
        container.stop(timeout=60)
        assert call.result(1) == 1_000_000
    assert container.wait()["StatusCode"] == 0


def test_what_farcall_did_not_label_is_left_alone(engine, image, name):
    volume = engine.volumes.create(f"farcall-{name}")
    assert "not farcall's" in fails("docker", "up", "--image", image, "--name", name)
    stranger = engine.containers.create(image, name=f"farcall-{name}")
    assert name not in succeeds("docker", "ls")
    for command in (["down", "--volume"], ["logs"]):
        assert "no server named" in fails("docker", *command, "--name", name)
    assert engine.containers.get(stranger.id) and engine.volumes.get(volume.id)


def test_a_server_that_fails_to_start_is_removed(image, name):
    assert "--typo" in fails(
        "docker", "up", "--image", image, "--name", name, "--port", 0, "--", "--typo"
    )
    assert name not in succeeds("docker", "ls")
    assert "a name has" in fails("docker", "up", "--image", image, "--name", "../x")
