import numpy as np
import pytest

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import VirtualDevice
from farcall_vm.bytecode.instructions import Goto, If
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats.fasm import assemble
from farcall_vm.loading import load
from tests.support.programs import FACTORIAL, FROZEN


def test_labels_become_distances_in_both_directions():
    builder = Builder()
    f = builder.function("count_down", ["n"])
    top, done = f.label(), f.label()
    f.place(top)
    f.branch(0, f.integer(np.int64(0)), done, None)
    f.call("subtract", [0, f.constant(1)], dst=0)
    f.goto(top)
    f.place(done)
    f.ret(0)
    exe = builder.build()
    assert (exe.instructions[1], exe.instructions[4]) == (If(0, 1, 4, 1), Goto(-4))
    assert (exe.entry, exe(np.int64(3))) == ("count_down", 0)
    assert builder.build() == exe


def test_a_function_may_be_called_before_it_is_defined():
    builder = Builder()
    main = builder.function("main", ["x"])
    called = main.invoke("pair", [0])
    pair = builder.function("pair", ["x"])
    pair.ret(pair.adt([0, 0]))
    main.ret(called)
    assert builder.build()(5) == (5, 5)


def test_a_constant_is_a_snapshot_and_is_stored_once():
    builder = Builder()
    f = builder.function("main")
    small, large = np.zeros(3), np.zeros(9000)
    indexes = [builder.constant(value) for value in (small, large, large.copy(), 0, 0.0, False, 0)]
    f.ret(f.adt([f.constant(small), f.constant(large)]))
    small[0] = large[0] = 1
    assert indexes == [0, 1, 1, 2, 3, 4, 2]
    assert [array.any() for array in builder.build()()] == [False, False]


def test_linked_executables_keep_their_own_functions_constants_and_devices():
    builder = Builder()
    f = builder.function("main", ["n"])
    twenty = f.constant(np.float32(20))
    column = f.invoke(
        builder.link(load(FROZEN / "version1.fcx")), [f.constant(np.float32([-1, 2])), twenty]
    )
    assert builder.link(load(FACTORIAL)) == builder.link(load(FACTORIAL))
    f.ret(f.adt([f.invoke(builder.link(load(FACTORIAL)), [0]), column]))
    exe = builder.build()
    assert [info.name for info in exe.functions if "main" in info.name] == [
        "main",
        "main.1",
        "main.2",
    ]
    assert len(exe.virtual_devices) == 2
    product, column = exe(np.int64(4))
    assert (product, column.tolist()) == (24, [[20], [22]])


def test_a_linked_device_gets_a_new_index():
    builder = Builder([VirtualDevice(1, 7)])
    exe = builder.build(builder.link(load(FACTORIAL)))
    assert exe.virtual_devices == (VirtualDevice(1, 7), VirtualDevice())
    assert (exe.constants[0].device_index, exe.param_device_indexes) == (1, {"main": (1,)})
    assert exe(4) == 24


def test_a_faulty_executable_is_not_linked():
    with pytest.raises(InvalidExecutable, match="reads r0"):
        Builder().link(assemble("function main()\nRet r0"))


def place_twice(builder, f):
    f.place(label := f.label())
    f.place(label)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda builder, f: f.goto(f.label()), "a label that is not placed"),
        (lambda builder, f: f.place(builder.function("other").label()), "function that made it"),
        (place_twice, "placed once"),
        (lambda builder, f: f.invoke("absent", []), "'absent' is used but never defined"),
        (lambda builder, f: f.invoke(9, []), "9 is no name, nor an index"),
        (lambda builder, f: f.emit("Ret r0"), "takes an Instruction, not str"),
        (lambda builder, f: f.constant(object()), "type object cannot be"),
        (lambda builder, f: builder.function("main"), "'main' is already defined"),
        (lambda builder, f: builder.packed("main"), "'main' is already defined"),
        (lambda builder, f: builder.function("other", "input"), r"such as \['input'\]"),
        (lambda builder, f: builder.build("absent"), "cannot be the entry"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    builder = Builder()
    with pytest.raises(InvalidArgument, match=words):
        mistake(builder, builder.function("main"))
        builder.build()


def test_a_signature_in_text_names_checks_and_fills_in_the_parameters():
    builder = Builder()
    f = builder.function("scale", signature="(x: float32[n], k = 2) -> (y: float32[n])")
    f.ret(f.call("multiply", f.params))
    scale = builder.build()
    assert scale([1, 2]).tolist() == [2, 4]
    assert scale(k=3, x=[1]).dtype == np.float32
    with pytest.raises(InvalidArgument, match=r"'x' must be float32\[n\]"):
        scale(np.zeros(2))


@pytest.mark.parametrize(
    ("signature", "problem"),
    [
        ("(x: float33)", "column 5: .* is not a dtype"),
        ("(x) junk", "expected the end of the signature"),
        ("(y)", r"param_names is \('x',\), but the signature has \('y',\)"),
    ],
)
def test_a_bad_signature_is_refused(signature, problem):
    with pytest.raises(InvalidArgument, match=problem):
        Builder().function("main", ["x"], signature)
