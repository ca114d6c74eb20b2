"""ONNX's own node test cases, and what ONNX Runtime makes of them in this process."""

import ctypes
import importlib
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node
from onnxruntime import OrtValue

from tests.support.onnx_models import in_process


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return node.collect_testcases(None)


def find_case(module, name):
    """One case, without the seconds that it takes to make them all."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node.__name__}.{module}")
    return next(case for case in node._NodeTestCases if case.name == f"test_{name}")


def check_case(case, run):
    """`run` takes the inputs by name, and gives a list of outputs."""
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = run(dict(zip(names, _plain(list(inputs)), strict=True)))
        _assert_close(results, _plain(list(outputs)), case)


def engine_passes(case):
    try:
        session = in_process(case.model.SerializeToString(), threads=1)
        check_case(case, lambda feed: _run_in_process(session, feed))
    except Exception:
        return False
    return True


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None else np.asarray(value)


def _assert_close(actual, expected, case):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            _assert_close(*pair, case)
    elif expected.dtype.kind in "OU":
        assert (actual.shape, actual.tolist()) == (expected.shape, expected.tolist())
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        rtol = case.rtol
        if expected.dtype.isbuiltin == 2:
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
            actual, expected = actual.astype("f"), expected.astype("f")
        np.testing.assert_allclose(actual, expected, rtol, case.atol)


def _run_in_process(session, feed):
    """Types that numpy lacks go in and out as ONNX's own packed bytes."""
    types = [value.type for value in (*session.get_inputs(), *session.get_outputs())]
    if not any(mark in name for name in types for mark in ("bfloat", "8e", "4e", "int4", "int2")):
        return session.run(None, {name: v for name, v in feed.items() if v is not None})
    values = {name: _to_ort_value(array) for name, array in feed.items()}
    return [_from_ort_value(value) for value in session.run_with_ort_values(None, values)]


def _to_ort_value(array):
    tensor = numpy_helper.from_array(array)
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    assert value.tensor_size_in_bytes() == len(tensor.raw_data)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _from_ort_value(value):
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data)
    return numpy_helper.to_array(tensor)
