"""Reads the names and types given to `script(outputs=...)`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.results import result_forms
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.errors import InvalidArgument
from farcall_vm.script.inputs import read_spec

Outputs: TypeAlias = str | Sequence[str] | Mapping[str, Any]


def read_outputs(function: str, outputs: Outputs | None) -> list[ValueSpec]:
    if outputs is None:
        return []
    names = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(names, list | tuple | Mapping) or not all(
        isinstance(name, str) and name for name in names
    ):
        raise InvalidArgument(
            f"outputs is a list of names, or a dict of names and types, not {outputs!r:.200}"
        )
    if len(set(names)) < len(names):
        raise InvalidArgument(f"{function}: outputs has a name twice: {outputs!r:.200}")
    specs = []
    for name in names:
        declared = names[name] if isinstance(names, Mapping) else None
        try:
            specs.append(ValueSpec(name) if declared is None else read_spec(name, declared))
        except InvalidArgument as error:
            raise InvalidArgument(f"{function}: the output {name!r}: {error}") from None
    return specs


def with_outputs(executable: Executable, outputs: Sequence[ValueSpec]) -> Executable:
    if not outputs:
        return executable
    entry = executable.entry
    for form in result_forms(executable):
        if form is not None and len(form) != len(outputs):
            raise InvalidArgument(
                f"outputs names {len(outputs)} ({', '.join(spec.name for spec in outputs)}), "
                f"but {entry} gives {len(form)}"
            )
    signature = replace(executable.signatures[entry], outputs=tuple(outputs))
    return replace(executable, signatures={**executable.signatures, entry: signature})
