import pytest

from farcall_vm.bytecode.instructions import OPCODES
from farcall_vm.errors import ExecutionError
from farcall_vm.formats.loading import load
from tests.support.programs import PROGRAMS, calls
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


def test_the_programs_have_every_opcode():
    assert {item.op for path in PROGRAMS for item in load(path).instructions} == set(OPCODES)
