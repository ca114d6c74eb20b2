"""Programs that TVM 0.19 compiled and ran. Importing this registers their kernels, as a plugin.

Each kernel is written from the corpus's description, and uses nothing of farcall's library.
"""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np

from farcall_vm.kernels.registry import register_func
from farcall_vm.objects import ADT

FOLDER = Path(__file__).resolve().parents[1] / "formats" / "recorded"
CASES = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*/case.json"))
}


class KernelRefusal(Exception):
    pass


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _reduction(reduce):
    return lambda x, axis, keepdims: reduce(x, axis and tuple(axis), keepdims=keepdims)


def _broadcast_shape(*shapes):
    try:
        return np.broadcast_shapes(*(tuple(shape) if shape.ndim else () for shape in shapes))
    except ValueError as error:
        raise KernelRefusal(error) from None


def _concatenated_shape(*shapes, axis):
    result = shapes[0].copy()
    result[axis] = sum(shape[axis] for shape in shapes)
    return result


def _reshaped_shape(shape, newshape):
    return [shape.prod() // -math.prod(newshape) if size == -1 else size for size in newshape]


_PLAIN = ("add", "subtract", "multiply", "negative", "equal", "less", "greater", "tanh")
_OPERATORS = {
    **{name: getattr(np, name) for name in (*_PLAIN, "take", "transpose", "split")},
    "divide": _divide,
    "cast": lambda x, dtype: x.astype(dtype),
    "sum": _reduction(np.sum),
    "prod": _reduction(np.prod),
    "arange": lambda *limits, **attributes: np.arange(*limits),
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "shape_of": np.shape,
    "nn.dense": lambda x, w: x @ w.T,
    "nn.bias_add": lambda x, b, axis: x + b,
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.softmax": _softmax,
    "shape_func:add": _broadcast_shape,
    "shape_func:multiply": _broadcast_shape,
    "shape_func:concatenate": _concatenated_shape,
    "shape_func:reshape": _reshaped_shape,
    "shape_func:arange": lambda start, stop, step: [math.ceil((stop - start) / step)],
}


def _run_kernel(primitive, *tensors):
    for tensor, wanted in zip(tensors, primitive["inputs"] + primitive["outputs"], strict=True):
        sizes = zip(wanted["shape"], tensor.shape, strict=False)
        if (tensor.dtype, tensor.ndim) != (wanted["dtype"], len(wanted["shape"])) or any(
            size not in (None, found) for size, found in sizes
        ):
            raise KernelRefusal(f"wanted {wanted}, got {tensor.dtype}{tensor.shape}")
    attributes, count = dict(primitive["kernel"]), len(primitive["inputs"])
    operator = _OPERATORS[attributes.pop("op")]
    operands = [tensors[index] for index in attributes.pop("operands", range(count))]
    result, outputs = operator(*operands, **attributes), tensors[count:]
    for output, part in zip(outputs, result if operator is np.split else [result], strict=True):
        output[...] = part


def kernel_names(name):
    return {item["name"]: f"{name}.{item['name']}" for item in CASES[name]["primitives"]}


def to_value(described):
    if "fields" not in described:
        return np.array(described["data"], described["dtype"]).reshape(described["shape"])
    fields = tuple(map(to_value, described["fields"]))
    return ADT(described["tag"], fields) if described["tag"] else fields


for _name, _case in CASES.items():
    for _primitive in _case["primitives"]:
        register_func(
            kernel_names(_name)[_primitive["name"]], partial(_run_kernel, _primitive), override=True
        )
