import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import (
    CompiledKernel,
    Executable,
    FuncKind,
    SourceLine,
    VirtualDevice,
    VMFuncInfo,
)
from farcall_vm.bytecode.signature import NO_DEFAULT, Signature, ValueSpec
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats.fasm import assemble
from farcall_vm.loading import load
from farcall_vm.objects import ADT, ShapeTuple
from farcall_vm.target.target import Target
from tests.support.programs import FROZEN, literal
from tests.support.same_value import assert_same

SAMPLE = (FROZEN / "version1.fasm").read_text(encoding="utf-8")
DTYPES = ["bool", "int8", "uint64", "int64", "float16", "float32", "float64", "complex64"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]


@st.composite
def tensors(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, draw(st.binary(min_size=size, max_size=size)))


keys = st.integers() | st.text() | st.binary()
shapes = st.lists(st.integers(0, 9)).map(ShapeTuple)
strings = st.lists(st.text()).map(lambda items: np.array(items, object))
scalars = st.none() | st.booleans() | st.floats() | st.complex_numbers()
values = st.recursive(
    tensors() | keys | shapes | strings | scalars,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(keys, inner)
        | st.builds(ADT, st.integers(1, 2**31 - 1), st.lists(inner))
    ),
    max_leaves=8,
)
names = st.text(min_size=1) | st.sampled_from(["r0", "none", "function", "L0", "Ret", "any", "inf"])
specs = st.builds(
    ValueSpec,
    names | st.just(""),
    st.sampled_from(["any", "tensor", "sequence", "map"]),
    st.sampled_from([None, "string", *DTYPES]),
    st.none() | st.lists(st.none() | st.integers(0, 9) | names, max_size=3),
    st.booleans(),
    st.just(NO_DEFAULT) | values,
)


def returning(value):
    builder = Builder()
    f = builder.function("main")
    f.ret(f.constant(value))
    return builder.build()


def round_trip(exe):
    again = assemble(exe.text())
    assert again.digest == exe.digest
    assert again.text() == exe.text()
    return again


@settings(max_examples=50)
@given(values)
@pytest.mark.slow
def test_a_constant_keeps_every_bit(value):
    assert_same(round_trip(returning(value)).constants[0].value, value)


@given(names, st.lists(specs, max_size=2), st.lists(specs, max_size=1), st.text())
def test_any_name_signature_and_source_line_survive(name, inputs, outputs, text):
    builder = Builder([VirtualDevice(memory_scope=text)])
    signature = Signature(tuple(inputs), tuple(outputs))
    f = builder.function(name, [spec.name for spec in inputs], signature)
    f.source = SourceLine(text, 7, text)
    f.ret(f.invoke(name, f.params))
    exe = builder.build()
    assert round_trip(exe).entry == name
    assert exe.text().replace("\n", "").isprintable()


def test_unusual_tables_survive():
    kernel = CompiledKernel("tvm", Blob(b"code"), (Blob(b"w" * 999), Blob(b"")), "sym bol")
    target = Target("cuda -arch=sm_80", host="llvm")
    exe = Executable(
        (
            VMFuncInfo(FuncKind.VM_FUNC, "late", 1, 2, 2, 9),
            VMFuncInfo(FuncKind.VM_FUNC, "early", 0, 1, 0, 0),
            VMFuncInfo(FuncKind.PACKED_FUNC, "counted", 3, 4, 1, 5, ("a",)),
            VMFuncInfo(FuncKind.PACKED_FUNC, "nullary", num_args=0),
            VMFuncInfo(FuncKind.VM_TIR_FUNC, "k"),
        ),
        (op.Fatal(), op.Ret(1)),
        kernels={"k": kernel},
        entry="k",
        virtual_devices=(VirtualDevice(2, -1, "texture", target), VirtualDevice(1)),
        host_device_index=1,
    )
    again = round_trip(exe)
    assert (again.functions, again.virtual_devices) == (exe.functions, exe.virtual_devices)


def test_deep_and_shared_values_cost_only_their_size():
    deep = doubled = ()
    for index in range(3000):
        deep, doubled = ADT(1, (index, deep)), (doubled, doubled)
    exe = returning((deep, doubled))
    assert len(exe.text()) < 200_000
    assert_same(round_trip(exe).constants[0].value[0], deep)


def test_large_values_survive():
    weights = np.arange(20_000, dtype=np.float32)
    value = (weights, weights, weights + 1, 7**9000, np.array(["x" * 40_000], object))
    assert_same(round_trip(returning(value)).constants[0].value, value)


def test_a_listing_without_data_is_short_and_says_why_it_cannot_be_assembled():
    listing = returning(np.zeros(20_000, np.float32)).text(data=False)
    assert "const c0 = float32[20000] omitted 80000 bytes\n" in listing
    with pytest.raises(InvalidExecutable, match="printed without its data"):
        assemble(listing)


def test_code_outside_every_function_is_not_dropped_silently():
    exe = returning(1)
    with pytest.raises(InvalidExecutable, match="belong to no function"):
        replace(exe, instructions=(*exe.instructions, op.Fatal())).text()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("float32[2] (0.1, -inf)", np.float32([0.1, -np.inf])),
        ("uint64[2] (1, 18446744073709551615)", np.array([1, 2**64 - 1], np.uint64)),
        ("bool[1, 2] (true, 0)", np.array([[True, False]])),
        ("(+1, 1_000, .5, 1E-3, -0x1f, 007)", (1, 1000, 0.5, 0.001, -31, 7)),
        ('"a # b\\u00e9"', "a # bé"),
        ("(1)", (1,)),
    ],
)
def test_literals(text, value):
    assert_same(literal(text), value)


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("    ", "\t").replace(", ", ",\t"),
        lambda text: text.replace("    ", "\xa0"),
        lambda text: text.replace("\n", "  \n\n \t\n"),
        lambda text: text.replace("\n", ' # it\'s "é" (\n# Ret r0\n'),
        lambda text: text.replace(", ", ",").replace(" -> ", "->").replace(":\n", ": "),
        lambda text: text.replace("version 1\nentry main\n", "").rstrip(),
    ],
)
def test_the_way_a_file_is_typed_changes_nothing(retype, tmp_path):
    text = retype(SAMPLE)
    assert text != SAMPLE
    (tmp_path / "typed.fasm").write_bytes(text.encode())
    assert load(tmp_path / "typed.fasm") == assemble(text) == assemble(SAMPLE)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("^Mvoe r0 -> r1", "did you mean 'Move'?"),
        ("^ret r0", "did you mean 'Ret'?"),
        ("Move r0^, r1", "expected '->' and Move's dst, but found ','"),
        ("Move ^x -> r1", "expected a register such as r0, but found 'x'"),
        ("Ret^", "found the end of the line"),
        ("Ret r0^, r1", "expected the end of the line"),
        ("Ret r0 ^; comment", "unexpected ';'"),
        ("Goto ^nowhere", "no label is named 'nowhere'"),
        ("here:\n^here: Ret r0", "'here' is given twice"),
        ("Invoke ^add, [r0] -> r1", "needs a line `packed NAME`"),
        ("Invoke main, [r0\n^Ret r0", "inside the '[' at line 3, column 14"),
        ("LoadConst ^c9, d0 -> r1", "no constant is named 'c9'"),
        ("LoadConsti ^1.5 -> r1", "expected an integer"),
        ("LoadConsti ^9223372036854775808 -> r1", "does not fit in 64 bits"),
        ("AllocTensor r0, r0, [], ^float -> r1", "'float' is not a dtype"),
        ("function f() registers=2\nRet ^r2", "past the function's registers=2"),
        ("function f() ^size=2", "expected an option (args, registers"),
        ("function ^main()", "'main' is given twice"),
        ("function ^empty()", "has no instructions"),
        ("packed p\n^Ret r0", "must follow a line `function"),
        ("entry ^mian", "did you mean 'main'?"),
        ("^version 2", "format version 2, but this farcall reads version 1"),
        ("device ^d1", "expected 'd0'"),
        ('device d0 target=^"nope"', "nope"),
        ("kernel ^k(x) format=onnx", "needs format= and code="),
        ("kernel k(x) format=onnx code=^b", "no blob is named 'b'"),
        ('blob b = base64 ^"*"', "base64"),
        ("const c = ^int8[2] (1, 2, 3)", "has 2 elements, but 3 came"),
        ("const c = ^int8[1] (300)", "int8 cannot hold 300"),
        ("const c = ^int8[1] (1.5)", "int8 cannot hold 1.5"),
        ("const c = ^float16[1] (1e9)", "float16 cannot hold"),
        ("const c = ^int8[1] ((1))", "one flat list"),
        ('const c = ^int32[2] base64 "AA=="', "takes 8 bytes, but 1 came"),
        ("const c = ^1e999", "too large"),
        ("const c = ^1.2.3", "expected a number"),
        ('const c = ^"open', "no closing quote"),
        ('const c = "C:^\\dir"', "unknown escape"),
        ('const c = ^"\\ud800"', "not valid Unicode"),
        ("const c = {^(1): 2}", "key is a number or a string"),
        ("const c = " + "(" * 64 + "^" + "(" * 9000, "deeper than 64"),
        ("let v = 1\nconst a = v\nconst b = ^v", "'v' is no value"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_gives_its_line_and_column(text, words, newline):
    text = f"function main(x)\n\tFatal\n{text}\n"
    before = text[: text.index("^")].split("\n")
    where = f"line {len(before)}, column {len(before[-1]) + 1}: "
    with pytest.raises(InvalidExecutable, match=f"^{where}.*{re.escape(words)}"):
        assemble(text.replace("^", "").replace("\n", newline))


def test_text_without_a_function_is_refused():
    with pytest.raises(InvalidExecutable, match="line 2, column 1: expected a line `function"):
        assemble("# nothing\n")
    with pytest.raises(InvalidArgument, match="takes a str, not bytes"):
        assemble(SAMPLE.encode())


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("latin-1", 12)])
def test_another_encoding_is_refused_with_the_remedy(encoding, line, tmp_path):
    (tmp_path / "a.fasm").write_text(SAMPLE, encoding=encoding)
    with pytest.raises(InvalidExecutable, match=rf"a\.fasm: line {line}, .* not UTF-8; save it"):
        load(tmp_path / "a.fasm")
