"""The commands, given a published model's name."""

import json
import time

import numpy as np
import pytest

import farcall
from tests.support.commands import fails, succeeds
from tests.support.served import adding, count_to, remove_models
from tests.support.servers import Server
from tests.support.workbench import holding


@pytest.fixture
def owner(server, monkeypatch, tmp_path):
    monkeypatch.setenv("FARCALL_SERVER", server.address)
    monkeypatch.chdir(tmp_path)
    with server.connect() as session:
        remove_models(session)
        session.publish("plus", adding(1), max_batch=8)
        yield session
        remove_models(session)


def test_run_calls_the_served_version_unless_a_file_has_the_name(owner, server, tmp_path):
    (tmp_path / "plus").mkdir()
    assert succeeds("run", "plus", "-i", "[[1]]").endswith("= [[2.]]\n")
    assert "float32[3, 1]" in succeeds("run", "plus", "--dim", "n=3")
    assert server.status().models[0].calls == 2
    owner.publish("count.v2", count_to)
    assert succeeds("run", "count.v2", "-i", "1").splitlines()[0] == "yielded.0: 0"
    adding(5).save(tmp_path / "count.v2")
    assert succeeds("run", "count.v2", "-i", "[[1]]").endswith("= [[6.]]\n")

    assert "no file pluss" in (line := fails("run", "pluss")) and "count.v2, plus" in line
    assert "has no function 'other'; it has shifted" in fails("run", "plus", "-f", "other")
    assert "its own --target" in fails("run", "plus", "--precision", "bfloat16")


def test_inspect_bench_and_profile(owner, server):
    lines = succeeds("inspect", "plus").splitlines()
    assert {"Version: 1; kept: 1", "  in  x: float32[n, k]"} < set(lines)
    assert json.loads(succeeds("inspect", "plus", "--json"))["options"]["max_batch"] == "8"
    assert "gives out no code" in fails("inspect", "plus", "--code")
    assert "shifted" in succeeds("profile", "plus")
    quick = "--duration=0.05", "--min-repeat-ms=1", "-c2", "--json"
    assert (
        2
        <= json.loads(succeeds("bench", "plus", *quick))["calls"]
        <= server.status().models[0].calls
    )


@pytest.mark.slow
def test_a_model_is_profiled_after_its_upload_was_evicted(tmp_path):
    with Server(store=tmp_path, max_store_size="1MB") as server, server.connect() as session:
        digest = session.publish("m", holding(np.ones(100_000, np.float32))).digest
        for value in range(2, 5):
            session.load(holding(np.full(100_000, value, np.float32))).close()
        assert not (tmp_path / "blobs" / digest).exists()
        assert "add" in succeeds("profile", "m", "-i", "1", "--server", server.address)


def test_rollback_and_status(owner):
    owner.publish("plus", holding(np.ones(500_000, np.float32)))
    (model,) = json.loads(brief := succeeds("status", "--json"))["models"]
    assert int(model["memory"]) > int(model["mappedMemory"]) > 2_000_000
    assert [kept["version"] for kept in model["kept"]] == ["1", "2"]
    assert abs(model["published"] - time.time()) < 600 and model["signature"] == "main(x)"
    full = succeeds("status", "--json", "--full")
    assert all(word in full and word not in brief for word in ("mattr", '"functions"'))

    assert succeeds("rollback", "plus") == "Serving plus, version 1\nChanged max_batch: None -> 8\n"
    text = succeeds("status")
    assert "plus: shifted(x: float32[n, k])" in text and "plus: also keeps version 2 (20" in text
    assert "mattr" not in text + repr(owner.targets) and "mattr" in succeeds("status", "--full")
    assert farcall.Target(str(owner.targets[0])) == owner.targets[0]
    assert "no version 7; it keeps 1, 2" in fails("rollback", "plus", "7")
