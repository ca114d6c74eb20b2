"""What can be said of containers where there is no engine."""

import sys

import pytest

import farcall
from farcall.containers import Resources
from tests.support.commands import fails


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    pytest.importorskip("docker", reason="needs the docker extra")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")


def test_a_missing_engine_is_one_line():
    line = "no Docker engine answers (No such file or directory); start one, or set DOCKER_HOST"
    with pytest.raises(farcall.Unavailable) as failure:
        farcall.launch(docker=True)
    assert str(failure.value) == line
    assert line in fails("docker", "ls")


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "docker", None)
    with pytest.raises(farcall.Unavailable, match="docker extra"):
        farcall.launch(docker=True)


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(farcall.InvalidArgument, match="need docker=True"):
        farcall.launch(cpus=1)
    with pytest.raises(farcall.InvalidArgument, match="its own store"):
        farcall.launch(docker=True, store="models")


@pytest.mark.parametrize(
    ("gpus", "count", "devices"), [(2, 2, []), ("all", -1, []), ("device=0,2", 0, ["0", "2"])]
)
def test_gpus_are_requested_as_docker_run_does(gpus, count, devices):
    (request,) = Resources(gpus=gpus).as_options()["device_requests"]
    assert (request["Count"], request["DeviceIDs"]) == (count, devices)
    assert request["Capabilities"] == [["gpu"]]


@pytest.mark.parametrize("limit", [{"cpus": "2"}, {"cpus": 0}, {"memory": ""}])
def test_a_limit_of_the_wrong_kind_is_named(limit):
    with pytest.raises(farcall.InvalidArgument, match=f"{next(iter(limit))} is a"):
        Resources(**limit).as_options()
