import json

import numpy as np
import onnx
import pytest

import farcall
from tests.support.commands import fails, succeeds
from tests.support.onnx_models import dense_layer, random_floats
from tests.support.programs import FACTORIAL
from tests.support.relay_files import relay_file

WEIGHT = random_floats(64, 32)


@pytest.fixture
def model(tmp_path):
    onnx.save(dense_layer(WEIGHT), tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def test_inspect_shows_signatures_and_sizes(model):
    shown = succeeds("inspect", model)
    assert "in  x: float32[N, 64]" in shown and "out y: float32[N, 32]" in shown
    assert "8.2 kB of weights" in shown
    shown = succeeds("inspect", FACTORIAL)
    assert "Packed functions: multiply, subtract" in shown and "8 instructions" in shown


def test_inspect_as_json(model):
    summary = json.loads(succeeds("inspect", model, "--json"))
    (main,) = summary["functions"]
    assert summary["digest"] == farcall.load(model).digest
    assert (main["weight_bytes"], main["inputs"][0]["shape"]) == (WEIGHT.nbytes, ["N", 64])


def test_the_code_assembles():
    assert farcall.assemble(succeeds("inspect", FACTORIAL, "--code"))(4) == 24


def test_a_compiled_file_runs_without_its_source(model):
    assert "dense.fcx" in succeeds("compile", model)
    model.unlink()
    x = random_floats(2, 64)
    result = farcall.load(model.with_suffix(".fcx"))(x)
    np.testing.assert_allclose(result, np.maximum(x @ WEIGHT, 0), atol=1e-4)


def test_compile_binds_a_relay_files_primitives(tmp_path):
    (tmp_path / "code.ro").write_bytes(relay_file())
    succeeds("compile", tmp_path / "code.ro", "--kernel", "fused_add=add")
    assert farcall.load(tmp_path / "code.fcx")(np.int32([1, 2])).tolist() == [11, 22]


def test_compile_refuses_what_no_server_would_load(tmp_path):
    (tmp_path / "bad.fasm").write_text("function main(x)\n Ret r1")
    assert "r1" in fails("compile", tmp_path / "bad.fasm")
    assert not (tmp_path / "bad.fcx").exists()


@pytest.mark.parametrize("name", ["run", "inspect", "compile"])
def test_a_bad_file_gives_one_line_that_names_it(name, model, tmp_path):
    farcall.load(model).save(tmp_path / "whole.fcx")
    (tmp_path / "short.fcx").write_bytes((tmp_path / "whole.fcx").read_bytes()[:-100])
    (tmp_path / "short.onnx").write_bytes(model.read_bytes()[:-100])
    (tmp_path / "foreign.png").write_bytes(b"\x89PNG\r\n")
    for file in ("short.fcx", "short.onnx", "foreign.png", "missing.onnx", "."):
        assert str(tmp_path / file) in fails(name, tmp_path / file)
