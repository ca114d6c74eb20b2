"""The three kinds of function, and calls between them."""

import numpy as np

from farcall_vm.context import CallContext
from farcall_vm.importers.onnx_model import import_model
from tests.support.machines import load, plus, run
from tests.support.onnx_models import dense_layer, random_floats

WEIGHT, X = random_floats(4, 3), random_floats(2, 4, seed=1)
DENSE = np.maximum(X @ WEIGHT, 0)


def test_bytecode_calls_a_packed_function():
    assert run(plus, np.arange(4), np.arange(4)).tolist() == [0, 2, 4, 6]


def test_a_compiled_kernel_is_an_entry():
    model = import_model(dense_layer(WEIGHT))
    np.testing.assert_allclose(load(model).invoke("", [], {"x": X}), DENSE, rtol=1e-5)
    np.testing.assert_allclose(model(X), DENSE, rtol=1e-5)


def test_a_profile_has_the_kernel_and_its_operators():
    machine, spans = load(import_model(dense_layer(WEIGHT))), []
    with machine.profiling():
        machine.invoke("main", [X], {}, CallContext(spans.append))
    assert {span.kind for span in spans} == {"kernel", "operator"}
