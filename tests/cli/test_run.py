import errno
import io
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest

import farcall
from tests.support.commands import command, fails, succeeds
from tests.support.hub import hub_file
from tests.support.onnx_models import parse, random_floats
from tests.support.programs import FACTORIAL

A, B = random_floats(2, 3, seed=1), random_floats(2, 3, seed=2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARCALL_SERVER", server.address)
    graph = """g (float[N, 3] a, float[N, 3] b) => (float[N, 3] file, float[N, 3] product) {
        file = Sub(a, b) product = Mul(a, b) }"""
    onnx.save(parse(graph), "pair.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B)
    return tmp_path


def echo(folder, *inputs):
    """A program that returns its inputs, under their own names."""
    names = ", ".join(text.partition(":")[0] for text in inputs)
    registers = ", ".join(f"r{at}" for at in range(len(inputs)))
    body = "Ret r0" if len(inputs) == 1 else f"AllocADT 0, [{registers}] -> r0\nRet r0"
    text = f"function main({names})\nsignature ({', '.join(inputs)}) -> ({names})\n{body}"
    (folder / "echo.fasm").write_text(text)
    return "echo.fasm"


def saved(*words):
    succeeds("run", *words, "--output", "out.npz")
    with np.load("out.npz") as archive:
        return dict(archive)


@pytest.mark.slow
def test_a_real_process_starts_its_own_server_and_leaves_nothing_behind(folder, monkeypatch):
    monkeypatch.delenv("FARCALL_SERVER")
    (folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
    words = [sys.executable, "-m", "farcall_cli", "run", FACTORIAL, "--input", "n=5"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("product: int64[] = 120\n", "")
    assert not list((folder / "tmp").glob("farcall*"))


@pytest.mark.parametrize(
    "inputs",
    [
        ["b=b.npy", "a=a.npy"],
        ["a.npy", "b.npy"],
        ["b.npy", "a=a.npy"],
        ["both.npz"],
        ["unnamed.npz"],
        ["a=both.npz", "b=~/b.npy"],
        ["lr=0.1.npy", "b=lr=0.2.npy"],
        ["a=swapped.npy", f"b={B.tolist()}"],
    ],
)
def test_each_way_to_give_inputs_has_the_same_result(inputs, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    np.savez_compressed("both.npz", b=B, a=A)
    np.savez("unnamed.npz", A, B)
    np.save("lr=0.1.npy", A)
    np.save("lr=0.2.npy", B)
    np.save("swapped.npy", np.asfortranarray(A.astype(">f4")))
    results = saved("pair.onnx", *(f"--input={text}" for text in inputs))
    assert list(results) == ["file", "product"]
    np.testing.assert_array_equal(results["file"], A - B, strict=True)
    np.testing.assert_array_equal(results["product"], A * B, strict=True)


def test_bfloat16_and_strings_pass_through_files(folder):
    halves = np.array([1, -0.0, np.inf], ml_dtypes.bfloat16)
    np.savez("in.npz", x=halves, s=np.array(["für", ""]))
    results = saved(echo(folder, "x: bfloat16[n]", "s: string[2]"), "-i", "in.npz")
    assert results["x"].tobytes() == halves.tobytes()
    assert results["s"].tolist() == ["für", ""]


def test_literals_may_be_json_or_python(folder):
    program = echo(folder, "a: bool[2]", "b: bool[2]", "c: float32[2]")
    results = saved(program, "-i", "[true, false]", "-i", "(False, True)", "-i", "[NaN, 1]")
    np.testing.assert_array_equal(list(results.values()), [[1, 0], [0, 1], [np.nan, 1]])


def test_nested_results_are_named_by_their_path():
    closures = FACTORIAL.with_stem("closures")
    results = saved(closures, "-i", "[10, 20]", "-f", "difference", "-i", "3")
    assert {name: v.tolist() for name, v in results.items()} == {"output": [7, 17]}
    np.save("v.npy", np.int32([10, 20]))
    results = saved(closures, "-i", "v.npy", "-i", "3")
    wanted = {"output.tag": 4, "output.0": [7, 17], "output.1": [4, 14]}
    assert {name: v.tolist() for name, v in results.items()} == wanted


def test_an_objects_fields_are_saved_by_name():
    farcall.script(lambda n: SimpleNamespace(twice=2 * n, ones=np.ones(n))).save("object.fcx")
    results = {name: v.tolist() for name, v in saved("object.fcx", "-i", "2").items()}
    assert results == {"output.twice": 4, "output.ones": [1, 1]}


@pytest.mark.slow
def test_a_long_linked_list_is_cut_short_and_not_saved(folder):
    links = "AllocADT 0, [r0, r1] -> r1\n" * 3000
    (folder / "list.fasm").write_text(f"function main(x, rest)\n{links}Ret r1")
    words = ["run", "list.fasm", "-i", "7", "-i", "None"]
    lines = succeeds(*words).splitlines()
    assert lines[0] == "output.0: 7" and lines[-1].endswith(".1: ...")
    assert "nested too deeply" in fails(*words, "-o", "out.npz")


def test_yielded_values_come_before_the_result(folder):
    text = "packed vm.yield\nfunction main(x, y)\nInvoke vm.yield, [r0] -> r2\nRet r1"
    (folder / "stream.fasm").write_text(text)
    assert succeeds("run", "stream.fasm", "-i", "'a'", "-i", "2") == "yielded.0: 'a'\noutput: 2\n"
    assert list(saved("stream.fasm", "-i", "1", "-i", "2")) == ["yielded.0", "output"]


def test_pipes_serve_for_files():
    source, sink = os.pipe(), os.pipe()
    with open(source[1], "wb") as pipe:
        np.save(buffer := io.BytesIO(), np.int64(4))
        pipe.write(buffer.getvalue())
    assert not succeeds("run", FACTORIAL, "-i", f"/dev/fd/{source[0]}", "-o", f"/dev/fd/{sink[1]}")
    assert np.load(io.BytesIO(os.read(sink[0], 4096)))["product"] == 24
    for descriptor in (source[0], *sink):
        os.close(descriptor)


def test_one_result_can_be_an_npy_file():
    succeeds("run", FACTORIAL, "-i", "4", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.int64(24), strict=True)


def test_random_inputs_follow_the_signature_and_the_seed(folder):
    program = echo(
        folder,
        "pixels: float16[batch, num_channels, 5, ?]",
        "ids: int64[batch, length]",
        'attention_mask: int32[batch, "past_length + 2"]',
        "position_ids: int64[batch, length]",
    )
    first = saved(program, "--dim", "batch=2", "--dim", "length=40")
    assert (first["pixels"].dtype, first["pixels"].shape) == ("float16", (2, 3, 5, 1))
    assert first["ids"].shape == (2, 40) and set(first["ids"].flat) == {0, 1}
    assert first["attention_mask"].tolist() == [[1, 1], [1, 1]]
    assert first["position_ids"].tolist() == [list(range(40))] * 2
    again = saved(program, "--shape", "ids=2x40")
    np.testing.assert_array_equal(again["pixels"], first["pixels"])
    other = saved(program, "--shape", "ids=2,40", "--seed", "1")
    assert (other["pixels"] != first["pixels"]).any()


def test_made_up_inputs_agree_with_given_ones_and_are_announced():
    outcome = command("run", "pair.onnx", "-i", "a=a.npy", "--random")
    assert outcome.status == 0 and outcome.err == "Random inputs:\n  b: float32[2, 3]\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-i a=a.npy", "missing: b"),
        ("-i c=a.npy", "no input 'c'; it takes a, b"),
        ("-i a=a.npy -i a=b.npy", "given twice"),
        ("-i a.npy -i a.npy -i a.npy", "takes 2 inputs (a, b), but 3 came"),
        ("-i a=double.npy -i b.npy", "must be float32[N, 3], but float64[2, 3] came"),
        ("-i a=[[1,2]] -i b.npy", "must be float32[N, 3], but float32[1, 2] came"),
        ("-i a=none.npy", "cannot read none.npy: No such file"),
        ("-i a=", "lacks its file"),
        ("-i a=.", "Is a directory"),
        ("-i a=pair.onnx", "not an .npy or .npz file"),
        ("-i a=empty.npy", "it is empty"),
        ("-i a=short.npy", "cannot read short.npy"),
        ("-i short.npz", "cannot read short.npz"),
        ("-i a=objects.npy", "pickled objects"),
        ("--dim M=2", "it may name N"),
        ("--dim N=-1", "a form such as batch=4"),
        ("--dim N=5 -i a=a.npy", "N is 5, but 2 in input 'a'"),
        ("--dim N=100000000000000000", "cannot make input 'a'"),
        ("-f other", "no function 'other'; it has main"),
        ("-i a.npy -i b.npy --target cuda", "llvm"),
        ("-i a.npy -i b.npy -o o.json", "saved as .npz or .npy, not as .json"),
        ("-i a.npy -i b.npy -o y.npy", "holds one array, but 2 came"),
        pytest.param(f"-o {'long' * 100}.npz", "File name too long", id="long name"),
        ("-o none/out.npz", "there is no folder none"),
        ("-i a.npy -i b.npy --plugin kernels", "for a private server"),
    ],
)
def test_a_mistake_gives_one_line(words, message, folder):
    np.save("double.npy", A.astype("float64"))
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.savez("short.npz", a=A, b=B)
    os.truncate("short.npz", 300)
    (folder / "short.npy").write_bytes((folder / "a.npy").read_bytes()[:-1])
    (folder / "empty.npy").touch()
    assert message in fails("run", "pair.onnx", *words.split())


def test_an_input_without_a_type_cannot_be_made_up():
    assert "--shape x=" in fails("run", FACTORIAL.with_stem("views"))
    assert saved(FACTORIAL.with_stem("views"), "--shape", "x=2")["output"].shape == (2, 2)


def test_inputs_without_names_go_by_position():
    words = ["-f", "multiply", "--shape", "0=2,1", "--shape", "1=3"]
    assert saved(FACTORIAL, *words)["output"].shape == (2, 3)


def test_an_unreachable_server_gives_one_line():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert address in fails("run", FACTORIAL, "--server", address)


def test_a_call_can_time_out():
    assert "within 0.05 s" in fails("run", FACTORIAL, "--input=-1", "--timeout", "0.05")


def test_a_full_disk_leaves_the_old_output(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (folder / "out.npz").write_text("old")
    before = set(folder.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in fails("run", FACTORIAL, "-i", "3", "-o", "out.npz")
    assert (folder / "out.npz").read_text() == "old" and set(folder.iterdir()) == before


@pytest.mark.hub
@pytest.mark.slow
def test_minilm_accepts_random_inputs():
    model = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    results = saved(model, "--dim", "batch_size=2", "--dim", "sequence_length=16")
    assert results["last_hidden_state"].shape == (2, 16, 384)
    assert np.isfinite(results["last_hidden_state"]).all()


@pytest.mark.parametrize("name", ["?", "None"])
def test_one_name_may_stand_for_sizes_that_differ(name):
    model = parse("g (float[N, 3, N, N] x) => (float[] y) { y = Neg(x) }")
    for axis in 0, 2, 3:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(model, "any.onnx")
    assert saved("any.onnx", "--shape", "x=1,3,4,8")["y"].shape == (1, 3, 4, 8)
