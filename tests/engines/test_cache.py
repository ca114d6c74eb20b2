import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

from farcall_vm.engines import cache
from farcall_vm.errors import InvalidExecutable, ResourceExhausted
from tests.support.onnx_models import ORT, dense_layer, parse, prepare, random_floats, run

WEIGHT, X = random_floats(512, 256), random_floats(2, 512, seed=1)


def load_and_check(folder, target=ORT, weight=WEIGHT):
    result = run(dense_layer(weight), X, target=target, cache_dir=folder)
    np.testing.assert_allclose(result, np.maximum(X @ weight, 0), atol=1e-3)


def test_a_second_load_restores_the_entry_and_marks_it_used(tmp_path, target, monkeypatch):
    load_and_check(tmp_path, target)
    entries = sorted(tmp_path.iterdir())
    assert len(entries) == (1 if target == ORT else 2)  # OpenVINO's check has one too.
    for entry in entries:
        os.utime(entry, (1, 1))
    monkeypatch.setattr(cache, "_build_entry", lambda *_: pytest.fail("prepared again"))
    load_and_check(tmp_path, target)
    assert sorted(tmp_path.iterdir()) == entries
    assert all(entry.stat().st_mtime > 1 for entry in entries)


def test_an_entry_outlives_a_load_that_lacks_memory(tmp_path, monkeypatch):
    load_and_check(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", Mock(side_effect=Exception("bad_alloc")))
    with pytest.raises(ResourceExhausted):
        load_and_check(tmp_path)
    assert sorted(tmp_path.rglob("*")) == files


def test_weights_engine_version_and_cpu_each_get_an_entry(tmp_path, monkeypatch):
    load_and_check(tmp_path)
    load_and_check(tmp_path, weight=-WEIGHT)
    monkeypatch.setattr(onnxruntime, "__version__", "99")
    load_and_check(tmp_path)
    monkeypatch.setattr(cache, "this_cpu", lambda: {"mcpu": "other"})
    load_and_check(tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


def flip_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_middle, os.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_entry_is_rebuilt(tmp_path, target, damage):
    load_and_check(tmp_path, target)
    for path in [path for path in tmp_path.glob("*/*") if path.stat().st_size]:
        damage(path)
        damaged = path.read_bytes() if path.exists() else None
        load_and_check(tmp_path, target)
        assert path.read_bytes() != damaged


def test_loads_without_the_cache_where_it_cannot_be_written(tmp_path, target):
    (tmp_path / "file").touch()
    load_and_check(tmp_path / "file" / "cache", target)


def test_racing_loads_leave_one_entry(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(load_and_check, [tmp_path] * 4))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_refused_model_leaves_nothing(tmp_path):
    model = parse("g (float[1] x) => (float[1] y) { y = Frobnicate(x, w) }", w=WEIGHT)
    with pytest.raises(InvalidExecutable, match="Frobnicate"):
        prepare(model, cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("copies", "entries"), [(2, 1), (40, 0)])
def test_a_graph_that_folding_blows_up_is_not_kept(tmp_path, copies, entries):
    graph = "g (float x) => (float[N, 256] y) { tiled = Tile(w, repeats) y = Mul(tiled, x) }"
    model = parse(graph, w=WEIGHT, repeats=np.array([copies, 1]))
    result = run(model, np.float32(-1), cache_dir=tmp_path)
    np.testing.assert_array_equal(result, -np.tile(WEIGHT, (copies, 1)))
    assert len(list(tmp_path.iterdir())) == entries


def test_a_restored_kernel_keeps_its_defaults_replaceable(tmp_path):
    graph = "g (float[512, 256] w) => (float[512, 256] y) { y = Neg(w) }"
    for _ in range(2):
        np.testing.assert_array_equal(
            run(parse(graph, w=WEIGHT), None, cache_dir=tmp_path), -WEIGHT
        )
        np.testing.assert_array_equal(
            run(parse(graph, w=WEIGHT), -WEIGHT, cache_dir=tmp_path), WEIGHT
        )
