import random
from dataclasses import replace

import pytest

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode import register_use
from farcall_vm.bytecode.control_flow import find_control_flow
from farcall_vm.bytecode.dominators import Dominators
from farcall_vm.bytecode.executable import Executable, FuncKind, SourceLine, VMFuncInfo
from farcall_vm.bytecode.verifier import verify
from farcall_vm.errors import InvalidExecutable, ResourceExhausted
from farcall_vm.formats.fasm import assemble
from farcall_vm.limits import Limits
from tests.support import awkward_flow

HEAD = "packed add\nfunction two(a, b)\nRet r0\nfunction main(x)\n"


def program(code, registers=4, num_args=1):
    info = VMFuncInfo(FuncKind.VM_FUNC, "main", 0, len(code), num_args, registers)
    return Executable((info,), tuple(code))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Move r0 -> r1", r"main, instruction 0 \(Move\): runs past the function's end"),
        ("Ret r1", "reads r1, which is unwritten"),
        ("KillRegister r0; Ret r0", "reads r0, which is killed"),
        ("If r0, r0, 1, 2; Move r0 -> r1; Ret r1", "instruction 2.*r1, which is unwritten on some"),
        ("If r0, r0, 1, 2; KillRegister r0; Ret r0", "instruction 2.*r0, which is killed on some"),
        ("top: Move r0 -> r1; KillRegister r0; Goto top", "instruction 0.*r0, which is killed"),
        ("Goto 1", "pc_offset leads to instruction 1, but the function has 1"),
        ("Goto -1", "leads to instruction -1"),
        ("If r0, r0, 0, 1; Ret r0", "jumps by 0"),
        ("Ret r0; Goto 5", "leads to instruction 6"),
        ("LoadConst 0, d0 -> r1; Ret r1", "const_index is 0, but the executable has 0 constants"),
        ("DeviceCopy r0, d0, d1 -> r1; Ret r1", "is 1, but the executable has 1 virtual device"),
        ("Invoke 3, [] -> r1; Ret r1", "func_index is 3, but the executable has 3 functions"),
        ("Invoke -1, [] -> r1; Ret r1", "func_index is -1"),
        ("Invoke two, [r0] -> r1; Ret r1", "'two' takes 2 arguments, but is given 1"),
        ("AllocClosure two, [r0, r0, r0] -> r1; Ret r1", "but 3 are captured"),
        ("InvokePacked two, 1, [r0, r0]; Ret r0", "'two' is a VM function"),
        ("InvokePacked add, 2, [r0]; Ret r0", "output_size is 2, but arity is 1"),
        ("GetField r0, -1 -> r1; Ret r1", "field_index has -1"),
        ("AllocADT 2147483648, [] -> r1; Ret r1", "constructor_tag has 2147483648"),
        ("AllocTensor r0, r0, [-1], int8 -> r1; Ret r1", "shape has -1"),
        ("AllocTensor r0, r0, [4294967296, 4294967296], int8 -> r1; Ret r1", r"under 2\*\*63"),
        ("AllocTensor r0, r0, [1], string -> r1; Ret r1", "must be numeric"),
        ("AllocStorage r0, 48, int8, d0, [] -> r1; Ret r1", "power of two"),
        ("AllocStorage none, 64, int8, d0, [] -> r1; Ret r1", "needs a register"),
    ],
)
def test_a_faulty_instruction_is_named(body, message):
    exe = assemble(HEAD + body.replace(";", "\n"))
    with pytest.raises(InvalidExecutable, match=message):
        verify(exe)
    assert assemble(exe.text()).instructions == exe.instructions


@pytest.mark.parametrize(
    "body",
    [
        "Fatal; Ret r7",
        "Ret r0; Move r0 -> r1",
        "KillRegister r3; KillRegister r3; Ret r0",
        "Goto 0",
        "If r0, r0, 1, 3; Move r0 -> r1; Goto 2; LoadConsti 0 -> r1; Ret r1",
        "top: Move r0 -> r1; KillRegister r0; Move r1 -> r0; Goto top",
        "AllocStorage none, 64, int8, d0, [4] -> r1; Ret r1",
    ],
)
def test_odd_but_sound_code_is_accepted(body):
    assert verify(assemble(HEAD + body.replace(";", "\n"))).flows.keys() == {1, 2}


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (op.Move(9, 1), "from names r9, but the function has 4 registers"),
        (op.Move(0, -1), "dst names r-1"),
        (op.Move("r0", 1), "from must be an int"),
        (op.AllocADT(0, 5, 1), "must be a tuple of ints"),
        (op.AllocTensor(0, 0, (), "int8", 1), "must be a numpy dtype"),
    ],
)
def test_operands_made_in_python_are_checked(instruction, message):
    with pytest.raises(InvalidExecutable, match=message):
        verify(program([instruction, op.Ret(0)]))


GOOD = program([op.Move(0, 1), op.Ret(1)])


def with_main(**changes):
    return {"functions": (replace(GOOD.functions[0], **changes),)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"entry": "other"}, "the default entry is 'other'"),
        ({"functions": GOOD.functions * 2}, "2 functions are named 'main'"),
        ({"host_device_index": 1}, "the host is on device 1"),
        ({"param_device_indexes": {"main": (2,)}}, "a parameter of function 'main' is on device 2"),
        ({"param_device_indexes": {"main": (0, 0)}}, "2 parameter devices"),
        ({"source_lines": {2: SourceLine("a.py", 1)}}, "instruction 2 has a source line"),
        (with_main(end_instr=3), "instructions 0 to 3"),
        (with_main(start_instr=1), "must start at 0"),
        (with_main(end_instr=1), "from 1 on belong to no function"),
        (with_main(num_args=5), "takes 5 arguments, but has 4 registers"),
        (with_main(num_args=-2), "takes -2 arguments"),
        (with_main(param_names=("a", "b")), "2 parameter names"),
    ],
)
def test_tables_must_fit_together(changes, message):
    with pytest.raises(InvalidExecutable, match=message):
        verify(replace(GOOD, **changes))


def test_a_flaw_points_at_its_source_line():
    exe = assemble('function main()\nsource "model.py" 12\nRet r0')
    with pytest.raises(InvalidExecutable, match=r"from model\.py:12"):
        verify(exe)


def test_every_packed_name_must_resolve():
    exe = assemble("packed a\npacked b\npacked c\nfunction main(x)\nRet r0")
    with pytest.raises(InvalidExecutable, match="registered as 'a', 'c'; use"):
        verify(exe, is_packed=lambda name: name == "b")


@pytest.mark.parametrize("limits", [Limits(max_instructions=1), Limits(max_registers=3)])
def test_limits(limits):
    with pytest.raises(ResourceExhausted, match="but the limit is"):
        verify(GOOD, limits)


def random_code(rng):
    """Few reads, so that about half of the programs are sound."""
    size = rng.randrange(2, 16)
    code = [op.LoadConsti(0, register) for register in (2, 3) if rng.random() < 0.6]
    while (at := len(code)) < size:
        register = rng.choice((1, 2, 2, 3))
        first, second = (rng.choice([t for t in range(size + 1) if t != at]) - at for _ in "12")
        code += rng.choices(
            [
                op.LoadConsti(0, register),
                op.KillRegister(register),
                op.Move(register, 0),
                op.If(0, 0, 1, first),
                op.If(0, 0, first, second),
                op.Goto(first),
            ],
            [2, 2, 2, 3, 1, 1],
        )
    return [*code, op.Ret(0)]


def some_path_reads_an_empty_register(code):
    """Tries every state: a position, and which registers are full there."""
    pending, seen = [(0, frozenset({0, 1}))], set()
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        at, full = state
        instruction = code[at]
        if not full.issuperset(instruction.reads()):
            return True
        if isinstance(instruction, op.KillRegister):
            full -= {instruction.dst}
        elif hasattr(instruction, "dst"):
            full |= {instruction.dst}
        offsets = [1] if instruction.falls_through else instruction.jumps()
        pending += [(at + offset, full) for offset in offsets]
    return False


@pytest.mark.parametrize("group_size", [1, register_use.GROUP_SIZE])
def test_the_verdict_is_that_of_trying_every_path(group_size, monkeypatch):
    monkeypatch.setattr(register_use, "GROUP_SIZE", group_size)
    rng, refused = random.Random(group_size), 0
    for _ in range(2000):
        code = random_code(rng)
        if some_path_reads_an_empty_register(code):
            refused += 1
            with pytest.raises(InvalidExecutable, match="reads r"):
                verify(program(code, num_args=2))
        else:
            verify(program(code, num_args=2))
    assert 400 < refused < 1600


def test_a_dominator_is_a_block_whose_removal_cuts_another_off():
    rng = random.Random(0)
    for _ in range(500):
        code = random_code(rng)
        flow = find_control_flow(code, 0, len(code))
        dominators, blocks = Dominators(flow, flow.predecessors()), range(len(flow.blocks))
        for removed in blocks:
            reached = [0]
            for block in reached:
                if block != removed:
                    reached += set(flow.blocks[block].successors) - set(reached)
            found = {block for block in blocks if dominators.precedes(removed, block)}
            assert found == set(blocks) - set(reached)


@pytest.mark.parametrize("shape", awkward_flow.SHAPES)
def test_awkward_control_flow_takes_at_most_a_step_per_instruction(shape, monkeypatch):
    monkeypatch.setattr(register_use, "SPARE_STEPS", 0)
    monkeypatch.setattr(register_use, "STEPS_PER_INSTRUCTION", 1)
    assert verify(shape(6000)).flows[0].blocks


def test_work_past_the_linear_limit_is_refused(monkeypatch):
    monkeypatch.setattr(register_use, "SPARE_STEPS", 0)
    count = 200
    writes = [op.LoadConsti(0, register) for register in range(1, count)]
    rungs = [op.If(register, 0, 1, -1) for register in range(1, count)]
    arms = [op.If(0, 0, 1, count + 1), *writes, op.Goto(count), *writes]
    with pytest.raises(ResourceExhausted, match=r"main: .* split the function"):
        verify(program([*arms, op.Goto(1), *rungs, op.Ret(0)], count))
