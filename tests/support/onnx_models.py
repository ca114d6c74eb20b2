"""Small ONNX models, and a way to run their kernels on an engine."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

from farcall_vm import engines
from farcall_vm.context import CallContext
from farcall_vm.devices import open_device
from farcall_vm.devices.budget import MemoryBudget
from farcall_vm.engines.base import EngineOptions
from farcall_vm.importers.onnx_model import import_model
from farcall_vm.target.target import Target

ORT = "llvm -num-cores=2"
OPENVINO = "llvm -num-cores=2 -libs=openvino"


def parse(graph, opsets='"" : 21', ir_version=10, **weights):
    """A model from ONNX's text form, with `weights` as further initializers."""
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]> {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def random_floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense_layer(weight):
    rows, columns = weight.shape
    graph = f"g (float[N, {rows}] x) => (float[N, {columns}] y) {{ h = MatMul(x, w) y = Relu(h) }}"
    return parse(graph, w=weight)


def counting_loop():
    """Adds one to x, n times."""
    return parse("""
        g (int64 n, float[1] x) => (float[1] y) {
            y = Loop(n, , x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] sum) {
                on = Identity(go)
                one = Constant <value = float[1] {1}> ()
                sum = Add(a, one)
            }>
        }""")


def external(location, *more, dims=(4,)):
    """A tensor named w, whose 16 bytes are said to lie at `location`."""
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, data_location=1)
    for key, value in [("location", location), ("length", "16"), *more]:
        tensor.external_data.add(key=key, value=value)
    return tensor


def prepare_kernel(kernel, info, target=ORT, **options):
    device = open_device(Target(target), 0, MemoryBudget(None))
    return engines.prepare(kernel, info, device, EngineOptions(**options))


def prepare(source, target=ORT, **options):
    """The prepared kernel of a model or of an imported executable."""
    exe = import_model(source) if isinstance(source, onnx.ModelProto) else source
    return prepare_kernel(exe.kernels["main"], exe.functions[0], target, **options)


def run(source, *args, **settings):
    return prepare(source, **settings).call(args, CallContext())


def in_process(model, threads=2):
    """ONNX Runtime as its own users open it, for a path or a serialised model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
