"""Calls of other executables, which are linked in once however often they are called."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType

from farcall_vm.bytecode.executable import Executable, FuncKind, VMFuncInfo
from farcall_vm.bytecode.signature import NO_DEFAULT, Signature, ValueSpec, bind
from farcall_vm.dtypes import dtype_name
from farcall_vm.errors import InvalidArgument
from farcall_vm.script.arguments import dict_of
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Operand


def waiting_source(callee: object) -> tuple[FunctionType, Mapping[str, ValueSpec]] | None:
    """The function and inputs of a script that is not compiled yet, and so cannot be linked."""
    return vars(callee).get("_waiting")


def is_linked(callee: object) -> bool:
    return isinstance(callee, Executable) and not waiting_source(callee)


def link_as(body: Body, callee: object, spelling: str) -> None:
    """Name a model after the variable that holds it: `models['a']` becomes `models.a`."""
    if isinstance(callee, Executable) and is_linked(callee):
        body.program.builder.link(callee, ".".join(re.findall(r"\w+", spelling)))


def entry_of(body: Body, executable: Executable) -> tuple[VMFuncInfo, Sequence[ValueSpec]]:
    info = executable.functions[executable.function_indexes[executable.entry]]
    if info.num_args < 0:
        body.refuse(f"{info.name} does not say how many arguments it takes, so it takes no *tuple")
    signature, builder = executable.signatures.get(info.name), body.program.builder
    info = replace(info, name=builder.name_of(builder.link(executable)))
    if signature:
        return info, signature.inputs
    names = info.param_names or [f"arg{position}" for position in range(info.num_args)]
    return info, tuple(map(ValueSpec, names))


def accepted(body: Body, function: str, spec: ValueSpec, operand: Operand) -> Operand:
    if spec.kind != "tensor":
        return operand
    dtype = None if spec.dtype is None else dtype_name(spec.dtype)
    optional = spec.optional or spec.default is None
    declared = map(Known, (function, spec.name, dtype, spec.shape, optional))
    return body.kernel("op.accept", operand, *declared)


def call(
    body: Body, executable: Executable, args: Sequence[Operand], keywords: Mapping[str, Operand]
) -> int:
    """Call the default entry, with the conversions and copies that calling it from Python makes."""
    index = body.program.builder.link(executable)
    if executable.functions[executable.function_indexes[executable.entry]].num_args < 0:
        if keywords:
            body.refuse(f"{executable.entry} takes its arguments by position only")
        return body.produce("linked", args, index)
    info, specs = entry_of(body, executable)
    open_specs = [
        ValueSpec(s.name, default=Known(s.default, s.name) if s.has_default else NO_DEFAULT)
        for s in specs
    ]
    try:
        operands = bind(info, Signature(tuple(open_specs)), args, keywords)
    except InvalidArgument as error:
        body.refuse(str(error))
    if info.kind is not FuncKind.VM_FUNC:  # A compiled kernel checks its own arguments.
        return body.produce("linked", operands, index)
    operands = [
        dict_of(body, each) if type(each) is dict else accepted(body, info.name, spec, each)
        for spec, each in zip(specs, operands, strict=True)
    ]
    result = body.produce("linked", operands, index)
    result = body.kernel("op.detach", result, body.produce("tuple", operands))
    body.emit("own", [result], (False, False), dst=result)
    return result


def accept_inputs(body: Body) -> None:
    for register, spec in enumerate(body.function.signature.inputs):
        body.move(accepted(body, body.function.name, spec, register), register)


def check_dimensions(body: Body) -> None:
    """A signature checks fixed sizes. Dimensions that share a name are compared here."""
    places: dict[str, list[tuple[int, str, int]]] = {}
    for register, spec in enumerate(body.function.signature.inputs):
        for axis, size in enumerate(spec.shape or ()):
            if isinstance(size, str):
                places.setdefault(size, []).append((register, spec.name, axis))
    for dimension, found in places.items():
        if len(found) > 1:
            tensors = body.produce("tuple", [register for register, _, _ in found])
            axes = Known(tuple(place[1:] for place in found))
            body.kernel("op.check_dimension", Known(dimension), tensors, axes)
