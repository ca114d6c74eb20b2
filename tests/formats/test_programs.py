import pytest

from farcall_vm.bytecode.instructions import OPCODES
from farcall_vm.errors import ExecutionError, InvalidExecutable
from farcall_vm.formats import messages
from farcall_vm.formats.fasm import assemble
from farcall_vm.loading import load
from tests.support.programs import FACTORIAL, PROGRAMS, calls
from tests.support.same_value import assert_same

each_program = pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)


def check_calls(path, call):
    for args, verb, outcome in calls(path):
        if verb == "gives":
            assert_same(call(*args), outcome)
        else:
            with pytest.raises(ExecutionError, match=outcome):
                call(*args)


@each_program
@pytest.mark.parametrize("suffix", [".fcx", ".fasm"])
def test_a_saved_program_gives_its_listed_results(path, suffix, tmp_path):
    original = load(path)
    original.save(tmp_path / f"saved{suffix}")
    exe = load(tmp_path / f"saved{suffix}")
    assert (exe.digest, exe.instructions) == (original.digest, original.instructions)
    check_calls(path, exe)


@each_program
def test_a_session_gives_the_listed_results(path, session):
    check_calls(path, session.load(path))


def test_a_session_refuses_bad_files_and_goes_on(session, tmp_path):
    load(FACTORIAL).save(path := tmp_path / "program.fcx")
    whole = path.read_bytes()
    for data, words in [
        (whole[:-1], "truncated"),
        (whole[:8] + b"\2" + whole[9:], "version 2, but this farcall reads version 1"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InvalidExecutable, match=words):
            session.load(path)
    with pytest.raises(InvalidExecutable, match=r"main, instruction 0 .* reads r1"):
        session.load(assemble("function main(x)\nRet r1"))
    assert session.load(FACTORIAL)(4) == 24


def test_a_server_refuses_a_newer_clients_executable(remote, monkeypatch):
    monkeypatch.setattr(messages, "FORMAT_VERSION", 2)
    with pytest.raises(InvalidExecutable, match="version 2, but this farcall reads version 1"):
        remote.load(load(FACTORIAL))


def test_the_programs_have_every_opcode():
    assert {item.op for path in PROGRAMS for item in load(path).instructions} == set(OPCODES)
