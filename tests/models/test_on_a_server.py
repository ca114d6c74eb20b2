"""What the engines promise, seen from outside a real server."""

import json
import os

import numpy as np
import psutil
import pytest
from onnx import TensorProto, helper

import farcall
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import (
    OPENVINO,
    counting_loop,
    dense_layer,
    external,
    parse,
    random_floats,
)
from tests.support.relay import Relay
from tests.support.servers import Server

WEIGHT, X = random_floats(1024, 256), random_floats(2, 1024, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("server")
    np.arange(4, dtype="f").tofile(made / "secret")
    return made


@pytest.fixture(scope="module")
def confined(folder):
    """A server on at most two cores, working in `folder`, with an unsafe setting for ORT."""
    cores = os.sched_getaffinity(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
        os.sched_setaffinity(0, sorted(cores)[:2])
        try:
            server = Server(store=folder / "store")
        finally:
            os.sched_setaffinity(0, cores)
    with server:
        yield server


def as_uploaded(model):
    """The model as it is, without the importer's own checks."""
    builder = farcall.Builder()
    builder.add_kernel("main", CompiledKernel("onnx", Blob(model.SerializeToString()), ()), [])
    return builder.build()


def directly(tensor):
    model = parse("g () => (float[4] y) { y = Identity(w) }")
    model.graph.initializer.append(tensor)
    return model


def in_a_subgraph(tensor):
    model = parse(
        """g () => (float[4] y) { y = If(yes) <
            then_branch = t () => (float[4] u) { u = Identity(w) },
            else_branch = e () => (float[4] v) { v = Identity(zeros) }
        > }""",
        yes=np.array(True),
        zeros=np.zeros(4, "f"),
    )
    model.graph.node[0].attribute[0].g.initializer.append(tensor)
    return model


def in_an_attribute(tensor):
    model = parse("g () => (float[4] y) { y = Constant <value = float {0}> () }")
    model.graph.node[0].attribute[0].t.CopyFrom(tensor)
    return model


def in_a_function(tensor):
    model = parse("g () => (float[4] y) { y = own.Read() }", '"" : 21, "own" : 1')
    nodes = in_an_attribute(tensor).graph.node
    model.functions.append(
        helper.make_function("own", "Read", [], ["y"], nodes, model.opset_import)
    )
    return model


@pytest.mark.parametrize("place", [directly, in_a_subgraph, in_an_attribute, in_a_function])
def test_a_graph_cannot_read_the_servers_files(confined, folder, place):
    with confined.connect() as session:
        for location in ("secret", f"../{folder.name}/secret", str(folder / "secret")):
            with pytest.raises(farcall.InvalidExecutable, match="external data"):
                session.load(as_uploaded(place(external(location))))
        honest = helper.make_tensor("w", TensorProto.FLOAT, [4], [5, 6, 7, 8])
        assert session.load(as_uploaded(place(honest)))().tolist() == [5, 6, 7, 8]


def test_a_graph_cannot_make_the_server_write_a_file(confined, folder):
    model = parse("g () => (float[1] y) { y = Neg(w) }", w=np.ones(1, "f"))
    config = {"session_options": {"enable_profiling": 1}}
    model.metadata_props.add(key="ort_config", value=json.dumps(config))
    with confined.connect() as session:
        assert session.load(as_uploaded(model))() == [-1]
    assert sorted(path.name for path in folder.iterdir()) == ["secret", "store"]


@pytest.mark.parametrize("asked", ["llvm", "llvm -num-cores=1"])
def test_threads_follow_the_cores_that_the_server_may_use(confined, asked):
    others = set(confined.descendants())
    with confined.connect() as session:
        cores = 1 if "num-cores" in asked else min(2, len(os.sched_getaffinity(0)))
        first = session.load(import_model(dense_layer(WEIGHT[:, :1])), asked)
        workers = set(confined.descendants()) - others
        before = sum(map(psutil.Process.num_threads, workers))
        models = [import_model(dense_layer(WEIGHT[:, :n])) for n in range(2, 12)]
        machines = [first, *(session.load(model, asked) for model in models)]
        assert [vm(X).shape[1] for vm in machines] == list(range(1, 12))
        assert before > 0
        assert sum(map(psutil.Process.num_threads, workers)) - before == 10 * (cores - 1)


def test_a_timeout_stops_a_graph_and_the_session_keeps_its_tensors(session):
    vm, kept = session.load(import_model(counting_loop())), session.put(np.ones(1, "f"))
    with pytest.raises(farcall.Timeout):
        vm["main"].options(timeout=0.05)(2**62, kept)
    assert vm(2, kept) == [3]


@pytest.mark.parametrize("target", ["llvm", OPENVINO])
def test_a_second_load_sends_no_weights_and_prepares_nothing(confined, folder, target):
    if target == OPENVINO:
        pytest.importorskip("openvino")
    exe = import_model(dense_layer(WEIGHT + len(target)))

    def load():
        with Relay(confined.address) as relay, farcall.connect(relay.address) as session:
            result = session.load(exe, target)(X)
            files = {path: path.stat() for path in folder.glob("store/prepared-kernels/*/*")}
            return result, relay.bytes["up"], {p: s.st_mtime_ns for p, s in files.items()}

    (first, first_sent, prepared), (second, second_sent, prepared_after) = load(), load()
    np.testing.assert_array_equal(first, second)
    assert first_sent > WEIGHT.nbytes > 50 * second_sent
    assert prepared and prepared == prepared_after
