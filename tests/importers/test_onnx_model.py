import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from farcall_vm.engines.graphs.structure import external_range, set_external_range
from farcall_vm.errors import InvalidExecutable, NotFound
from farcall_vm.importers.onnx_model import import_model, import_onnx
from tests.support.onnx_models import dense_layer, external, parse, random_floats, run

WEIGHT, X = random_floats(64, 32), random_floats(3, 64, seed=1)


def save_split(model, folder):
    path = folder / "model.onnx"
    onnx.save(
        model,
        path,
        save_as_external_data=True,
        location="data",
        size_threshold=0,
        convert_attribute=True,
    )
    return path


def assert_is_the_layer(exe):
    np.testing.assert_allclose(run(exe, X), np.maximum(X @ WEIGHT, 0), atol=1e-4)


def test_the_graph_is_main_with_its_signature():
    graph = """g (float[2] b, float[batch, ?, 2] x, optional(int64) n, seq(string[1]) words)
               => (float[batch, ?, 2] y, bool has) { y = Add(x, b) has = OptionalHasElement(n) }"""
    exe = import_model(parse(graph, b=np.ones(2, "f")))
    assert (exe.entry, exe.functions[0].param_names) == ("main", ("x", "n", "words", "b"))
    assert str(exe.signatures["main"]) == (
        "(x: float32[batch, ?, 2], n: optional int64[] = None, words: sequence of string, "
        "b: float32[2] = None) -> (y: float32[batch, ?, 2], has: bool[])"
    )


def test_the_weights_of_an_old_model_are_not_inputs():
    graph = (
        "g (float[64, 32] w, float[3, 64] x) => (float[3, 32] y) { h = MatMul(x, w) y = Relu(h) }"
    )
    assert_is_the_layer(import_model(parse(graph, '"" : 8', ir_version=3, w=WEIGHT)))


def test_weights_leave_the_graph_for_aligned_places():
    weights = {f"w{n}": random_floats(size, seed=n) for n, size in enumerate([301, 2**20, 777, 5])}
    graph = "g () => (float[N] y) { y = Concat <axis = 0> (w0, w1, w2, w3) }"
    exe = import_model(parse(graph, **weights))
    kernel = exe.kernels["main"]
    tensors = onnx.load_from_string(bytes(kernel.code.data)).graph.initializer
    assert [external_range(tensor) for tensor in tensors[:3]] == [
        ("farcall-weights-0", 0, 1204),
        ("farcall-weights-1", 0, 2**22),
        ("farcall-weights-0", 1216, 3108),
    ]
    assert kernel.code.size < 500
    np.testing.assert_array_equal(run(exe), np.concatenate(list(weights.values())))


def test_every_way_to_store_weights_gives_the_same_executable(tmp_path):
    typed = dense_layer(WEIGHT)
    typed.graph.initializer[0].CopyFrom(
        helper.make_tensor("w", TensorProto.FLOAT, [64, 32], WEIGHT)
    )
    split = import_onnx(save_split(dense_layer(WEIGHT), tmp_path))
    assert split.digest == import_model(typed).digest == import_model(dense_layer(WEIGHT)).digest
    assert_is_the_layer(split)


def test_follows_links_as_in_the_hubs_cache(tmp_path):
    save_split(dense_layer(WEIGHT), tmp_path)
    (tmp_path / "snapshot").mkdir()
    for number, name in enumerate(["model.onnx", "data"]):
        (tmp_path / name).rename(tmp_path / f"blob{number}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blob{number}")
    assert_is_the_layer(import_onnx(tmp_path / "snapshot" / "model.onnx"))


@pytest.mark.parametrize("size", [3, 2**16])
def test_external_data_in_subgraphs_and_attributes(tmp_path, size):
    a, b, c = (random_floats(size, seed=seed) for seed in range(3))
    model = parse("""g (bool first) => (float[N] y) {
        c = Constant <value = float {0}> ()
        chosen = If(first) <then_branch = t () => (float[N] u) { u = Neg(weight_0) },
                            else_branch = e () => (float[N] v) { v = Neg(weight_0) }>
        y = Add(chosen, c)
    }""")
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(c))
    for branch, weight in zip(model.graph.node[1].attribute, (a, b), strict=True):
        branch.g.initializer.append(numpy_helper.from_array(weight, "weight_0"))
    exe = import_onnx(save_split(model, tmp_path))
    assert exe.kernels["main"].code.size < 1000
    np.testing.assert_array_equal(run(exe, np.True_), c - a)
    np.testing.assert_array_equal(run(exe, np.False_), c - b)


def lookup_in_file(folder, location, offset, count):
    model = parse("g (int64[N] at) => (float[N] y) { y = Gather(w, at) }")
    tensor = model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[count])
    set_external_range(tensor, location, offset, 4 * count)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("offset", "count"), [(3, 2**20), (4, 2**29 + 1)], ids=["unaligned", "past 2 GiB"]
)
def test_large_weights_are_mapped_where_they_lie(tmp_path, offset, count):
    with (tmp_path / "data").open("wb") as file:
        file.seek(offset + 4 * (count - 1))
        file.write(np.float32(7).tobytes())
    exe = import_onnx(lookup_in_file(tmp_path, "data", offset, count))
    assert run(exe, np.array([0, count - 1])).tolist() == [0, 7]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("absent", "absent: there is no such file"),
        ("short", "short is truncated.*ends at byte 16, but the file has 15"),
        ("../outside", "not inside the model's folder"),
        ("..\\outside", "not inside the model's folder"),
        ("{top}/outside", "not inside the model's folder"),
    ],
)
def test_bad_external_data_is_named(tmp_path, location, message):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "short").write_bytes(bytes(15))
    (tmp_path / "outside").write_bytes(bytes(16))
    with pytest.raises(InvalidExecutable, match=message):
        import_onnx(lookup_in_file(folder, location.format(top=tmp_path), 0, 4))


def test_missing_foreign_and_truncated_files_are_named(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(NotFound, match=r"model\.onnx"):
        import_onnx(path)
    whole = dense_layer(WEIGHT[:2, :2]).SerializeToString()
    for data in [b"<html>", *(whole[:end] for end in range(len(whole)))]:
        path.write_bytes(data)
        with pytest.raises(InvalidExecutable, match=r"model\.onnx: not .*ONNX model"):
            import_onnx(path)


@pytest.mark.parametrize("location", ["w:0", "dense/kernel:0"])
def test_a_colon_in_a_weights_name_is_no_drive(tmp_path, location):
    model = parse("g () => (float[4] y) { y = Neg(w) }")
    model.graph.initializer.append(external(location))
    (tmp_path / "dense").mkdir()
    (tmp_path / location).write_bytes(np.arange(4, dtype="f").tobytes())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert run(import_onnx(tmp_path / "m.onnx")).tolist() == [0, -1, -2, -3]
    with pytest.raises(InvalidExecutable, match="a model in memory has no folder"):
        import_model(model)
