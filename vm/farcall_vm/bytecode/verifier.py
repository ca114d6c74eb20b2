"""The checks that an executable passes before a machine will run it."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from farcall_vm.bytecode.catching import find_catches
from farcall_vm.bytecode.control_flow import BasicBlock as BasicBlock
from farcall_vm.bytecode.control_flow import ControlFlow as ControlFlow
from farcall_vm.bytecode.control_flow import Flaw, find_control_flow
from farcall_vm.bytecode.executable import ANY_NUMBER, Executable, FuncKind, VMFuncInfo
from farcall_vm.bytecode.operand_checks import check_operands, plural
from farcall_vm.bytecode.register_use import WorkLimit, check_register_use
from farcall_vm.errors import InvalidExecutable, ResourceExhausted
from farcall_vm.limits import DEFAULT_LIMITS, Limits

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class VerifiedExecutable:
    executable: Executable
    flows: Mapping[int, ControlFlow]  # of each VM function, by its index in the table
    catches: Mapping[int, int]  # by instruction: the `vm.catch` that gives its error


def verify(
    exe: Executable,
    limits: Limits = DEFAULT_LIMITS,
    is_packed: Callable[[str], bool] | None = None,
) -> VerifiedExecutable:
    """Prove that indexes are in range, jumps land, arities agree and reads follow writes.

    With `is_packed`, every packed function must exist as well. What depends on values stays
    open: their kinds, sizes and offsets, the arity of closure calls, and termination.
    """
    check_size(len(exe.instructions), len(exe.functions), limits)
    check_layout(exe)
    for info in exe.functions:
        _check_function(exe, info, limits)
    if (count := sum(max(info.num_args, 0) for info in exe.functions)) > limits.max_registers:
        raise ResourceExhausted(
            f"the functions have {count} parameters in all, but the limit is {limits.max_registers}"
        )
    work = WorkLimit(len(exe.instructions))
    catches: dict[int, int] = {}
    flows = {
        index: _verify_code(exe, info, work, catches)
        for index, info in enumerate(exe.functions)
        if info.kind == FuncKind.VM_FUNC
    }
    if is_packed is not None:
        _check_packed(exe, is_packed)
    return VerifiedExecutable(exe, flows, catches)


def check_size(instructions: int, functions: int, limits: Limits) -> None:
    for count, noun in ((instructions, "instructions"), (functions, "functions")):
        if count > limits.max_instructions:
            raise ResourceExhausted(
                f"the executable has {count} {noun}, but the limit is {limits.max_instructions}"
            )


def check_layout(exe: Executable) -> None:
    """Check that the tables and ranges fit together, without looking at any instruction."""
    _check_tables(exe)
    _check_ranges(exe)


def _check_tables(exe: Executable) -> None:
    names = Counter(info.name for info in exe.functions)
    for name, count in names.items():
        if not name:
            raise InvalidExecutable("a function has no name")
        if count > 1:
            raise InvalidExecutable(f"{count} functions are named {name!r}")
    if exe.entry not in names:
        raise InvalidExecutable(
            f"the default entry is {exe.entry!r}, but no function has that name"
        )
    for name in (*exe.kernels, *exe.signatures, *exe.param_device_indexes):
        if name not in names:
            raise InvalidExecutable(f"{name!r} is described, but is not in the function table")
    _check_device(exe, exe.host_device_index, "the host")
    for index, constant in enumerate(exe.constants):
        _check_device(exe, constant.device_index, f"constant {index}")
    for position in exe.source_lines:
        if not 0 <= position < len(exe.instructions):
            raise InvalidExecutable(f"instruction {position} has a source line, but does not exist")


def _check_device(exe: Executable, index: int, what: str) -> None:
    if not 0 <= index < len(exe.virtual_devices):
        raise InvalidExecutable(
            f"{what} is on device {index}, but the executable has "
            f"{plural(len(exe.virtual_devices), 'virtual device')}"
        )


def _check_function(exe: Executable, info: VMFuncInfo, limits: Limits) -> None:
    where = f"function {info.name!r}"
    if info.kind not in tuple(FuncKind):
        raise InvalidExecutable(f"{where} has the unknown kind {info.kind}")
    if (info.name in exe.kernels) != (info.kind == FuncKind.VM_TIR_FUNC):
        raise InvalidExecutable(
            f"{where} needs a compiled kernel exactly if it is a VM TIR function"
        )
    if info.num_args < 0 and (info.kind == FuncKind.VM_FUNC or info.num_args != ANY_NUMBER):
        raise InvalidExecutable(f"{where} takes {info.num_args} arguments")
    if info.kind == FuncKind.VM_FUNC and info.register_file_size < info.num_args:
        raise InvalidExecutable(
            f"{where} takes {plural(info.num_args, 'argument')}, "
            f"but has {plural(info.register_file_size, 'register')}"
        )
    if info.register_file_size > limits.max_registers:
        raise ResourceExhausted(
            f"{where} has {info.register_file_size} registers, "
            f"but the limit is {limits.max_registers}"
        )

    devices = exe.param_device_indexes.get(info.name, ())
    signature = exe.signatures.get(info.name)
    counts = {
        "parameter name": len(info.param_names) or None,
        "parameter device": len(devices) or None,
        "signature input": len(signature.inputs) if signature else None,
    }
    for noun, count in counts.items():
        if count is not None and count != max(info.num_args, 0):
            raise InvalidExecutable(
                f"{where} has {plural(count, noun)}, but num_args is {info.num_args}"
            )
    for device in devices:
        _check_device(exe, device, f"a parameter of {where}")


def _check_ranges(exe: Executable) -> None:
    """Each instruction belongs to exactly one VM function."""
    position = 0
    bodies = (info for info in exe.functions if info.kind == FuncKind.VM_FUNC)
    for info in sorted(bodies, key=lambda info: info.start_instr):
        if info.start_instr == info.end_instr:
            raise InvalidExecutable(f"function {info.name!r} has no instructions")
        if not position == info.start_instr < info.end_instr <= len(exe.instructions):
            raise InvalidExecutable(
                f"function {info.name!r} has instructions {info.start_instr} to {info.end_instr}, "
                f"but the next range must start at {position} and end by {len(exe.instructions)}"
            )
        position = info.end_instr
    if position != len(exe.instructions):
        raise InvalidExecutable(f"the instructions from {position} on belong to no function")


def _verify_code(
    exe: Executable, info: VMFuncInfo, work: WorkLimit, catches: dict[int, int]
) -> ControlFlow:
    try:
        check_operands(exe, info)
        flow = find_control_flow(exe.instructions, info.start_instr, info.end_instr)
        check_register_use(exe.instructions, flow, info.num_args, work)
        catches.update(find_catches(exe, flow))
    except Flaw as flaw:
        name = type(exe.instructions[flaw.position]).__name__
        where = f"{info.name}, instruction {flaw.position - info.start_instr} ({name})"
        if (source := exe.source_lines.get(flaw.position)) is not None:
            where += f", from {source.file}:{source.line}"
        raise InvalidExecutable(f"{where}: {flaw}") from None
    except ResourceExhausted as error:
        raise ResourceExhausted(f"{info.name}: {error}") from None
    return flow


def _check_packed(exe: Executable, is_packed: Callable[[str], bool]) -> None:
    packed = (info.name for info in exe.functions if info.kind == FuncKind.PACKED_FUNC)
    if missing := [name for name in packed if not is_packed(name)]:
        shown = ", ".join(map(repr, missing[:_NAMES_SHOWN]))
        if len(missing) > _NAMES_SHOWN:
            shown += f" and {len(missing) - _NAMES_SHOWN} more"
        raise InvalidExecutable(
            f"no packed function is registered as {shown}; "
            "use farcall.register_func, in a server's --plugin module for remote sessions"
        )
