"""The model that the call and transfer benchmarks run, and the check of its result."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from farcall_vm.importers.onnx_model import import_model

_GRAPH = helper.make_graph(
    [helper.make_node("Add", ["x", "one"], ["y"])],
    "add_one",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n"])],
    [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n"])],
    [numpy_helper.from_array(np.float32(1), "one")],
)
ADD_ONE_MODEL = helper.make_model(_GRAPH, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
ADD_ONE = import_model(ADD_ONE_MODEL)


def checked(
    functions: Mapping[str, Callable[[np.ndarray], np.ndarray]], x: np.ndarray
) -> dict[str, Callable[[], object]]:
    """Each function, bound to `x`, once it has given the right answer. An echo adds nothing."""
    for name, function in functions.items():
        np.testing.assert_array_equal(
            function(x), x if "echo" in name else x + 1, name, strict=True
        )
    return {name: partial(function, x) for name, function in functions.items()}
