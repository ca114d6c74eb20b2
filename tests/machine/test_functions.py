"""The three kinds of function, and calls between them."""

import re
import sys
import weakref
from collections import Counter

import numpy as np
import pytest

from farcall_vm import engines
from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import SourceLine, VirtualDevice
from farcall_vm.context import CallContext
from farcall_vm.errors import ExecutionError, InvalidArgument, InvalidExecutable, NotFound
from farcall_vm.importers.onnx_model import import_model
from farcall_vm.kernels.registry import register_func
from farcall_vm.machine.translation import program
from tests.support.machines import (
    DirectAdd,
    countdown,
    declare_direct_add,
    load,
    machine_of,
    plus,
    run,
    tensor,
)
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


def around_dense(body):
    builder = Builder()
    dense = builder.link(import_model(dense_layer(WEIGHT)))
    f = builder.function("outer", ["x"])
    f.ret(body(f, dense, 0))
    return load(builder)


def filled(f, dense, x):
    f.fill(dense, [x], [out := tensor(f, (2, 3), dtype=X.dtype)])
    return out


@pytest.mark.parametrize(
    "body",
    [
        lambda f, dense, x: f.invoke(dense, [x]),
        lambda f, dense, x: f.invoke_closure(f.closure(dense), [x]),
        filled,
    ],
)
def test_bytecode_calls_a_compiled_kernel(body):
    machine = around_dense(body)
    with pytest.raises(InvalidArgument, match=r"^outer, instruction .* must be float32\[N, 4\]"):
        machine.invoke("", [X.astype(float)])
    np.testing.assert_allclose(machine.invoke("", [X]), DENSE, rtol=1e-5)


def test_a_direct_kernel_shares_each_tensor_once(monkeypatch):
    kernel, builder = DirectAdd(), Builder()
    monkeypatch.setattr(engines, "prepare", lambda *_: kernel)
    add, f = declare_direct_add(builder), builder.function("main", ["x", "out"])
    total = 0
    for _ in range(10):
        total = plus(f, total, 0, add)
    f.fill(add, [total, 0], [1])
    f.ret(0)
    machine, x = load(builder), np.arange(4)
    out = machine.device.empty((4,), int)
    machine.invoke("", [x, out])
    assert out.tolist() == [0, 12, 24, 36]
    assert (kernel.direct, kernel.checked, kernel.shared) == (10, 1, 3)
    machine.invoke("", [x, out])
    assert kernel.shared == 4  # the scratch views are kept
    out.setflags(write=False)
    with pytest.raises(ExecutionError, match="is read-only"):
        machine.invoke("", [x, out])


def test_a_profile_nests_kernels_in_functions():
    spans = []
    assert load(countdown()).invoke("", [2], {}, CallContext(spans.append)) == 2
    assert Counter(span.name for span in spans) == {"main": 3, "test.sub": 2, "test.add": 2}
    assert all(spans[-1].start_ns <= s.start_ns <= s.end_ns <= spans[-1].end_ns for s in spans)


def subtracter():
    """`main(a)` gives a closure that takes b from a."""
    builder = Builder()
    minus, main = builder.function("minus", ["a", "b"]), builder.function("main", ["a"])
    minus.ret(minus.call("op.sub", [0, 1]))
    main.ret(main.closure("minus", [0]))
    apply = builder.function("apply", ["function", "x"])
    apply.ret(apply.invoke_closure(0, [1]))
    wrong = builder.function("wrong", ["function"])
    wrong.ret(wrong.invoke_closure(0, []))
    return load(builder)


def test_a_closure_outlives_its_call_and_puts_captured_values_first():
    machine = subtracter()
    closure = machine.invoke("main", [10])
    assert machine.invoke(closure, [3]) == 7
    assert machine.invoke(closure, [], {"b": 4}) == 6
    assert machine.invoke("apply", [closure, 1]) == 9


def test_a_closure_keeps_its_machine_alive():
    closure = subtracter().invoke("main", [10])
    assert closure.machine.invoke(closure, [3]) == 7


def test_a_closure_is_checked_when_it_is_called():
    machine = subtracter()
    closure = machine.invoke("main", [10])
    with pytest.raises(ExecutionError, match="minus takes 2 arguments, but its closure captured 1"):
        machine.invoke("wrong", [closure])
    with pytest.raises(InvalidArgument, match=r"minus takes 1 argument \(b\), but 2 came"):
        machine.invoke(closure, [1, 2])
    for call in (closure, [1]), ("apply", [closure, 1]):
        with pytest.raises(InvalidArgument, match="another loaded executable"):
            subtracter().invoke(*call)


def test_wrong_names_and_counts_are_refused():
    machine = subtracter()
    with pytest.raises(NotFound, match="no function 'mian'; it has minus, main, apply, wrong"):
        machine.invoke("mian")
    with pytest.raises(InvalidArgument, match=r"minus takes 2 arguments .* missing: b"):
        machine.invoke("minus", [1])
    with pytest.raises(InvalidExecutable, match="registered as 'nowhere'"):
        run(lambda f: f.call("nowhere", []))


def test_a_long_chain_of_distinct_functions_does_not_use_pythons_stack():
    builder, length = Builder(), sys.getrecursionlimit() + 100
    for index in range(length):
        f = builder.function(f"f{index}", ["x"])
        f.ret(f.invoke(f"f{index + 1}", [0]) if index + 1 < length else 0)
    assert load(builder).invoke("f0", [5]) == 5


def test_a_plugin_may_call_the_machine_again():
    def inner(x, out):
        out[...] = machine.invoke("", [x - 1]) if x[0] else 0

    def body(f, x):
        doubled = plus(f, x, x)  # must survive the same code's run inside the plugin
        f.fill("test.again", [x], [below := tensor(f)])
        return plus(f, doubled, below)

    register_func("test.again", inner, override=True)
    machine = machine_of(body, 1)
    assert machine.invoke("", [np.full(4, 3)]).tolist() == [12] * 4


def test_calling_an_executable_uses_the_latest_plugin_and_keeps_nothing():
    builder = Builder()
    f = builder.function("main")
    f.ret(f.call("test.version", []))
    executable = builder.build()
    for version in 1, 2:
        register_func("test.version", lambda version=version: version, override=True)
        assert executable() == version
    reference = weakref.ref(executable)
    del executable
    assert reference() is None


def test_no_text_of_an_executable_reaches_the_generated_source(monkeypatch):
    sources, text = [], "marker'\"\n):#{0}"

    def spy(source, *args):
        sources.append(source)
        return compile(source, *args)

    monkeypatch.setattr(program, "compile", spy, raising=False)
    register_func("marker()", lambda x: x, override=True)
    builder = Builder([VirtualDevice(memory_scope=text)])
    callee, f = builder.function(text, [text]), builder.function("main")
    callee.ret(callee.call("marker()", [0]))
    f.source = SourceLine(text, 1, text)
    f.ret(f.invoke_closure(f.closure(text), [f.invoke(text, [f.constant(text)])]))
    assert load(builder).invoke() == text
    assert len(sources) == 2
    assert not re.search(r"marker|['\"]", "".join(sources))


def test_an_error_that_cannot_be_printed_still_names_its_place():
    builder = Builder()
    f = builder.function("main")
    f.ret(f.call("op.getitem", [f.constant({1: 2}), f.constant(10**5000)]))
    with pytest.raises(ExecutionError, match=r"instruction 2 .*: KeyError"):
        load(builder).invoke()
