import pytest

import farcall
from farcall_vm.bytecode.instructions import OPCODES, InvokePacked
from farcall_vm.bytecode.verifier import verify
from farcall_vm.errors import ExecutionError, InvalidArgument
from farcall_vm.formats.fasm import assemble
from farcall_vm.loading import load
from tests.support import relay_corpus
from tests.support.relay_corpus import CASES, FOLDER, kernel_names, to_value
from tests.support.same_value import assert_same
from tests.support.servers import Server

ERRORS = {
    "fatal": (ExecutionError, "Fatal"),
    "arity": (InvalidArgument, "takes"),
    "kernel": (ExecutionError, "KernelRefusal"),
}


def read(name):
    return load(FOLDER / name / "code.ro", kernels=kernel_names(name))


@pytest.fixture(scope="module")
def corpus_server():
    with Server(plugin=relay_corpus.__file__) as running:
        yield running


@pytest.fixture(scope="module", params=["local", "remote"])
def corpus_session(request):
    is_local = request.param == "local"
    opened = farcall.local() if is_local else request.getfixturevalue("corpus_server").connect()
    with opened:
        yield opened


@pytest.mark.parametrize("name", CASES)
def test_every_run_gives_tvms_answer(name, corpus_session):
    call = corpus_session.load(read(name)).invoke
    assert CASES[name]["runs"]
    for run in CASES[name]["runs"]:
        inputs = [to_value(value) for value in run["inputs"]]
        if "error" in run:
            kind, words = ERRORS[run["error"]["kind"]]
            with pytest.raises(kind, match=words):
                call(run["function"], *inputs)
        else:
            found = call(run["function"], *inputs)
            assert_same(found, to_value(run["output"]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_every_field_is_read_as_tvm_describes_it(name):
    case, exe = CASES[name], load(FOLDER / name / "code.ro")
    verify(exe)
    for info, function in zip(exe.functions, case["functions"], strict=False):
        assert (info.name, list(info.param_names), info.register_file_size) == (
            function["name"],
            function["param_names"],
            function["register_file_size"],
        )
        code = exe.instructions[info.start_instr : info.end_instr]
        for instruction, described in zip(code, function["instructions"], strict=True):
            fields = dict(described)
            assert type(instruction).__name__ == fields.pop("op")
            if isinstance(instruction, InvokePacked):
                primitive = case["primitives"][fields.pop("packed_index")]
                assert exe.functions[instruction.packed_index].name == primitive["name"]
            for field, value in fields.items():
                found = getattr(instruction, "from_" if field == "from" else field)
                assert found == (tuple(value) if isinstance(value, list) else value)
    for constant, described in zip(exe.constants, case["constants"], strict=True):
        assert_same(constant.value, to_value(described))
        assert constant.device_index == described["device_index"]


@pytest.mark.parametrize("name", CASES)
def test_a_program_survives_both_of_our_formats(name, tmp_path):
    exe = read(name)
    exe.save(tmp_path / "code.fcx")
    assert load(tmp_path / "code.fcx").text() == exe.text()
    assert assemble(exe.text()).digest == exe.digest


def test_the_corpus_has_every_opcode():
    assert {item.op for name in CASES for item in read(name).instructions} == set(OPCODES)
