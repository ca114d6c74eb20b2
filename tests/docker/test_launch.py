"""The image, through `farcall.launch`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import farcall
from farcall_vm.target.detect import usable_cores
from tests.support.containers import MODEL, check_model, container_at, output_of
from tests.support.onnx_models import parse
from tests.support.servers import CAN_CONFINE, wait_until

pytestmark = pytest.mark.docker
ECHO = farcall.assemble("function main(x)\n Ret r0")


@pytest.fixture(scope="module")
def limited(image):
    with farcall.launch(docker=image, cpus=1, memory="1g", max_sessions=3) as session:
        yield session


@pytest.fixture
def container(engine, limited):
    return container_at(engine, limited.address)


def inventory(engine):
    containers = engine.containers.list(all=True, ignore_removed=True)
    return {item.id for item in (*containers, *engine.volumes.list())}


def worker_threads_added(session, container):
    """By loading and running a model. An engine's first thread is the caller's own."""
    session.load(ECHO)(1)
    (worker,) = json.loads(output_of(container, "farcall", "status", "--json"))["sessions"]
    listing = "ls", f"/proc/{worker['workerPid']}/task"
    before = len(output_of(container, *listing).split())
    machine = session.load(MODEL)
    check_model(machine)
    return len(output_of(container, *listing).split()) - before


def test_one_cpu_gives_one_engine_thread(engine, image, limited, container):
    assert limited.targets[0].get_attr("num-cores") == 1
    assert worker_threads_added(limited, container) == 0
    if usable_cores() > 1:
        with farcall.launch(docker=image, cpus=2) as wider:
            assert worker_threads_added(wider, container_at(engine, wider.address)) == 1


def test_a_model_runs_over_a_direct_link(limited):
    assert limited.transport == "tcp"
    check_model(limited.load(MODEL))


def test_the_default_dev_shm_does_not_limit_tensors(limited, container):
    assert output_of(container, "df", "--output=size", "-m", "/dev/shm").split()[1] == "64"
    x = np.arange(25_000_000, dtype=np.float32)
    assert np.array_equal(limited.load(ECHO)(x), x)


def test_the_memory_limit_gives_an_error_and_spares_the_server(limited):
    with pytest.raises(farcall.ResourceExhausted):
        limited.empty(900 << 20, "uint8")
    check_model(limited.load(MODEL))


def test_the_token_is_needed(limited):
    with pytest.raises(farcall.PermissionDenied):
        farcall.connect(limited.address)


def test_the_container_has_no_root_compiler_or_writable_code(container):
    assert output_of(container, "id", "-u") == "10001"
    assert output_of(container, "sh", "-c", "command -v cc gcc g++ clang || echo none") == "none"
    assert b"Read-only" in container.exec_run(["touch", "/opt/farcall/x"], user="root").output
    assert output_of(container, "grep", "CapBnd", "/proc/self/status").endswith("\t" + "0" * 16)


def test_its_workers_are_confined(container):
    level = json.loads(output_of(container, "farcall", "status", "--json"))["sandbox"]["level"]
    assert level == "full" or not CAN_CONFINE


def test_closing_leaves_nothing(engine, image):
    before = inventory(engine)
    with farcall.launch(docker=image):
        assert inventory(engine) > before
    assert inventory(engine) == before


def test_a_killed_client_leaves_nothing(engine, image):
    before = inventory(engine)
    code = "import farcall, sys; s = farcall.launch(docker=sys.argv[1]); print(s.address); input()"
    command = [sys.executable, "-uc", code, image]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert container_at(engine, client.stdout.readline().decode().strip())
        client.kill()
    wait_until(lambda: inventory(engine) == before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"docker": "farcall-absent"}, farcall.NotFound, "no image 'farcall-absent'"),
        ({"no_such_flag": 1}, farcall.Unavailable, "container ended: .*--no-such-flag"),
        ({"cpus": 4000}, farcall.Unavailable, "Docker refused: .*CPUs"),
        ({"cpus": 0}, farcall.InvalidArgument, "cpus is a number"),
        ({"memory": "lots"}, farcall.InvalidArgument, "memory is a size"),
        ({"gpus": "some"}, farcall.InvalidArgument, "gpus is a count"),
    ],
)
def test_a_failed_start_is_one_line_and_leaves_nothing(engine, image, options, error, message):
    before = inventory(engine)
    with pytest.raises(error, match=message) as failure:
        farcall.launch(**{"docker": image, **options})
    assert "\n" not in str(failure.value)
    assert inventory(engine) == before


def test_the_image_has_the_locale_that_text_models_ask_for(limited):
    graph = """g (string[1] x) => (string[1] y) {
        y = StringNormalizer <case_change_action = "LOWER"> (x) }"""
    assert limited.load(parse(graph))(["GRÜN"]).tolist() == ["grün"]
