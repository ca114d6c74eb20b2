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
        wait_until(lambda: not (tmp_path / "models/removed.model").exists())
        server.process.kill()
        server.process.wait()

        with Server(store=tmp_path, port=server.port):
            assert [(model.name, model.version) for model in session.models()] == [("kept", 2)]
            np.testing.assert_array_equal(session.model("kept")(weights[2]), weights[3])
            assert session.rollback("kept").version == 1 == session.model("kept")(X)[0, 0]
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

    shutil.copytree(FROZEN.with_name("released"), root / "models")
    shutil.copytree(FROZEN.with_name("version2.model"), root / "models/history.model")
    copy("frozen")
    (aside := copy("aside") / "model.json").rename(aside.with_suffix(".bak"))
    # As if an older copy of the record had been restored.
    shutil.copytree(next(FROZEN.glob("blobs-*")), copy("older") / "blobs-newer")
    (next(root.glob("models/older.model/blobs-7*")) / ("a" * 64)).write_text("a newer weight")
    # As a crash leaves them, after a first publish has begun and after a removal.
    record = copy("unfinished") / "model.json"
    (blob,) = record.parent.glob("blobs-*/*")
    contents = {"format": 2, "blobs": blob.parent.name, "versions": [], "disposable": [blob.name]}
    record.write_text(json.dumps(contents))
    (copy("straying") / "model.json").write_text(json.dumps(contents | {"disposable": ["../x"]}))
    (copy("garbled") / "model.json").write_text("{")
    record = copy("newer") / "model.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 3}))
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


def test_a_released_store_opens_whole_and_can_be_rolled_back_to(restarted):
    x = np.ones((1, 64), np.float32)
    assert restarted.model("dense", version=2)(x)[0, 0] == 66
    assert restarted.publish("dense", adding(1)).versions == (2, 3)
    assert restarted.rollback("dense").max_batch == 4
    assert restarted.model("dense", version=2)(x)[0, 0] == 66
    # The release let this one batch, and today's checks would not.
    assert restarted.model("thinned")(x).shape == (1, 7)
    assert "cannot be batched" in next(m.error for m in restarted.models() if m.name == "thinned")


def test_a_released_generator_whose_model_cannot_be_joined_serves_and_says_why(restarted):
    streams = [restarted.model("single").stream(X + n, 2) for n in (1, 3)]
    assert [[x[0, 0] for x in stream] for stream in streams] == [[2, 4], [6, 12]]
    (info,) = (model for model in restarted.models() if model.name == "single")
    assert info.max_batch == 4 and "has a free first axis" in info.error


def test_the_second_format_keeps_its_versions(restarted):
    x = np.ones((1, 64), np.float32)
    assert restarted.model("history", version=2)(x)[0, 0] == 66
    for version in (1, 3):
        assert restarted.rollback("history", version).versions == (1, 2, 3)
        assert restarted.model("history", version)(x)[0, 0] == 64 + version


def test_only_what_a_readable_record_gives_up_is_deleted(restarted, store):
    assert not (store / "models/unfinished.model").exists()
    for name in ("aside", "garbled", "newer", "straying"):
        with pytest.raises(farcall.NotFound):
            restarted.model(name)(X)
    for name in ("aside", "garbled", "newer", "straying", "older"):
        folder = store / f"models/{name}.model"
        before = {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        assert {path.read_bytes() for path in FROZEN.glob("blobs-*/*")} < before
        restarted.publish(name, adding(5))
        restarted.remove_model(name)
        wait_until(lambda folder=folder: not (folder / "model.json").exists())
        after = {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        assert after == before if name != "older" else len(after) == 2 and after < before


def test_a_damaged_model_says_so_until_it_is_published_again(restarted):
    with pytest.raises(farcall.InvalidExecutable, match="damaged"):
        restarted.model("damaged")(X)
    assert "damaged" in restarted.models()[0].error
    assert restarted.publish("damaged", adding(7)).version == 3
    assert restarted.model("damaged")(X)[0, 0] == 7


@pytest.mark.slow
def test_versions_share_their_weights_and_a_dropped_ones_go(tmp_path):
    def on_disk():
        return sum(path.stat().st_size for path in tmp_path.glob("models/m.model/blobs-*/*"))

    first, second = (holding(np.full(250_000, value, np.float32)) for value in (1, 2))
    with Server(store=tmp_path, keep_versions=2) as server, server.connect() as session:
        session.publish("m", first)
        assert session.publish("m", first, precision="float32").versions == (1, 2)
        assert on_disk() // 10**6 == 1 == server.status().models[0].mapped_memory // 10**6
        session.publish("m", second)
        assert on_disk() // 10**6 == 2
        with pytest.raises(farcall.NotFound, match="cuda"):
            session.publish("m", holding(np.zeros(250_000, np.float32)), target="cuda")
        session.publish("m", second)
        wait_until(lambda: sum(1 for _ in tmp_path.glob("models/m.model/blobs-*/*")) == 2)
        assert on_disk() // 10**6 == 1 and session.rollback("m").version == 3


@pytest.mark.slow
def test_a_damaged_version_is_not_rolled_back_to_until_it_is_mended(tmp_path):
    with Server(store=tmp_path) as server, server.connect() as session:
        digest = session.publish("m", adding(1)).digest
        session.publish("m", adding(2))
        (blob,) = tmp_path.glob(f"models/m.model/blobs-*/{digest}")
        blob.unlink()
        blob.write_text("damaged")
        with pytest.raises(farcall.InvalidExecutable, match="damaged"):
            session.rollback("m")
        assert session.model("m", version=2)(X)[0, 0] == 2
        session.publish("m", adding(1))
        assert session.rollback("m", 1).version == 1 == session.model("m")(X)[0, 0]
