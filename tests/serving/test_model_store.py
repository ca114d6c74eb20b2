"""Published models on disk, across restarts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import farcall
from tests.support.served import adding
from tests.support.servers import Server, wait_until
from tests.support.workbench import holding

FROZEN = Path(__file__).with_name("frozen") / "version1.model"
X = np.zeros((1, 2), np.float32)


@pytest.mark.slow
def test_models_outlive_eviction_and_kill_9(tmp_path):
    weights = [np.full(100_000, value, np.float32) for value in range(4)]
    with Server(store=tmp_path, max_store_size="1MB") as server, server.connect() as session:
        session.publish("kept", adding(1))
        digest = session.publish("kept", holding(weights[1])).digest
        session.publish("removed", adding(1))
        session.remove_model("removed")
        for other in weights:
            session.load(holding(other + 10)).close()
        assert not (tmp_path / "blobs" / digest).exists()
        wait_until(lambda: len(list(tmp_path.glob("models/*/blobs-*"))) == 1)
        server.process.kill()
        server.process.wait()

        with Server(store=tmp_path, port=server.port):
            assert [(model.name, model.version) for model in session.models()] == [("kept", 2)]
            np.testing.assert_array_equal(session.model("kept")(weights[2]), weights[3])
            assert session.publish("kept", adding(1)).version == 3


@pytest.mark.slow
def test_by_default_models_are_data_and_not_cache(tmp_path, monkeypatch):

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = [sys.executable, "-m", "farcall_cli", "serve", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with farcall.connect(process.stdout.readline().split()[-1]) as session:
                session.publish("m", adding(1))
        finally:
            process.terminate()
    shutil.rmtree(tmp_path / "cache")
    assert (tmp_path / "data/farcall/models/m.model/model.json").exists()
    assert list(tmp_path.glob("data/farcall/models/m.model/blobs-*/*"))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The frozen sample, and copies of it that have come to harm."""
    root = tmp_path_factory.mktemp("store")

    def copy(name):
        return shutil.copytree(FROZEN, root / "models" / f"{name}.model")

    (copy("frozen") / "blobs-unfinished").mkdir()
    (copy("uncommitted") / "model.json").unlink()
    (copy("garbled") / "model.json").write_text("{")
    record = copy("newer") / "model.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    record = copy("edited") / "model.json"
    record.write_text(record.read_text(), "utf-8-sig", newline="\r\n")
    blob = next(copy("damaged").glob("blobs-*/*"))
    blob.write_bytes(blob.read_bytes()[:-1] + b"?")
    return root


@pytest.fixture(scope="module")
def restarted(store):
    with Server(store=store) as server, server.connect() as session:
        yield session


@pytest.mark.parametrize("name", ["frozen", "edited"])
def test_the_first_format_is_still_served(restarted, name):
    model = restarted.model(name, version=2)
    futures = [model.submit([[1, 2, 3]]), model.submit([[5]])]
    assert [future.result(10).tolist() for future in futures] == [[[2, 3, 4]], [[6]]]
    (info,) = (model for model in restarted.models() if model.name == name)
    assert (info.max_batch, info.error) == (2, None)


def test_what_a_crash_left_is_cleared_and_what_cannot_be_read_is_kept(restarted, store):
    assert not (store / "models/uncommitted.model").exists()
    assert not (store / "models/frozen.model/blobs-unfinished").exists()
    for name in ("garbled", "newer"):
        assert list(store.glob(f"models/{name}.model/blobs-*/*"))
        with pytest.raises(farcall.NotFound):
            restarted.model(name)(X)


def test_a_damaged_model_says_so_until_it_is_published_again(restarted):
    with pytest.raises(farcall.InvalidExecutable, match="damaged"):
        restarted.model("damaged")(X)
    assert "damaged" in restarted.models()[0].error
    assert restarted.publish("damaged", adding(7)).version == 3
    assert restarted.model("damaged")(X)[0, 0] == 7
