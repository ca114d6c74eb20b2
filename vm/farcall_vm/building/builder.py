"""Making an executable from Python, and linking others into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from farcall_vm.building.function_builder import FunctionBuilder as FunctionBuilder
from farcall_vm.building.function_builder import Label as Label
from farcall_vm.bytecode.constants import Constant
from farcall_vm.bytecode.executable import (
    ANY_NUMBER,
    CompiledKernel,
    Executable,
    FuncKind,
    SourceLine,
    VirtualDevice,
    VMFuncInfo,
)
from farcall_vm.bytecode.instructions import Instruction
from farcall_vm.bytecode.operands import Role
from farcall_vm.bytecode.signature import Signature
from farcall_vm.bytecode.verifier import verify
from farcall_vm.errors import InvalidArgument
from farcall_vm.formats.fasm.signatures import parse_signature


@dataclass
class _Entry:
    name: str
    renamable: bool
    info: VMFuncInfo | None = None  # None until the function is defined
    body: FunctionBuilder | None = None
    kernel: CompiledKernel | None = None
    signature: Signature | None = None
    param_device_indexes: tuple[int, ...] = ()


class Builder:
    """Collects functions and constants. Its methods give indexes to use as operands."""

    def __init__(
        self,
        virtual_devices: Sequence[VirtualDevice] = (VirtualDevice(),),
        host_device_index: int = 0,
    ) -> None:
        self._devices = list(virtual_devices)
        self._host_device_index = host_device_index
        self._entries: list[_Entry] = []
        self._named: dict[str, int] = {}
        self._constants: list[Constant] = []
        self._interned: dict[tuple[bytes, str, int], int] = {}
        self._linked: dict[str, int] = {}
        self._linked_kernels: dict[object, int] = {}

    def declare(self, name: str, *, renamable: bool = False) -> int:
        """The index of a function that may be defined later.

        A renamable one is always a new entry, and gets a suffix if its name turns out to be taken.
        """
        if not renamable:
            if name in self._named:
                return self._named[name]
            self._named[name] = len(self._entries)
        self._entries.append(_Entry(name, renamable))
        return len(self._entries) - 1

    def resolve(self, function: int | str) -> int:
        if isinstance(function, str):
            return self.declare(function)
        if not (isinstance(function, int | np.integer) and 0 <= function < len(self._entries)):
            raise InvalidArgument(f"{function!r} is no name, nor an index that this builder gave")
        return int(function)

    def packed(self, name: str) -> int:
        """The index of a packed function, which is looked up when the executable is loaded."""
        index = self.declare(name)
        info = self._entries[index].info
        if info is None or info.kind is not FuncKind.PACKED_FUNC:
            self._define(index, VMFuncInfo(FuncKind.PACKED_FUNC, name))
        return index

    def constant(self, value: object, device_index: int = 0) -> int:
        """The index of a snapshot of `value`. Identical values are stored once."""
        return self._intern(Constant(value, device_index))

    def function(
        self,
        name: int | str,
        param_names: Sequence[str] = (),
        signature: Signature | str | None = None,
        param_device_indexes: Sequence[int] = (),
    ) -> FunctionBuilder:
        """Start the body of a VM function, given its name or the index from `declare`.

        `signature` is written as in .fasm, such as "(x: float32[n], k = 1)". It names the
        parameters if `param_names` is left out.
        """
        if isinstance(param_names, str):
            raise InvalidArgument(f"param_names is a list of names, such as [{param_names!r}]")
        names = tuple(param_names)
        if isinstance(signature, str):
            signature = parse_signature(signature)
            described = tuple(spec.name for spec in signature.inputs)
            if names and names != described:
                raise InvalidArgument(f"param_names is {names}, but the signature has {described}")
            names = described
        index = self.resolve(name)
        info = VMFuncInfo(FuncKind.VM_FUNC, "", num_args=len(names), param_names=names)
        entry = self._define(index, info)
        entry.signature, entry.param_device_indexes = signature, tuple(param_device_indexes)
        entry.body = FunctionBuilder(self, index, len(names))
        return entry.body

    def add_kernel(
        self,
        name: int | str,
        kernel: CompiledKernel,
        param_names: Sequence[str] | None,
        signature: Signature | None = None,
    ) -> int:
        """Add a VM TIR function. With None for `param_names`, it takes any number of arguments."""
        index, names = self.resolve(name), tuple(param_names or ())
        num_args = ANY_NUMBER if param_names is None else len(names)
        info = VMFuncInfo(FuncKind.VM_TIR_FUNC, "", 0, 0, num_args, len(names) + 1, names)
        entry = self._define(index, info)
        entry.kernel, entry.signature = kernel, signature
        return index

    def link(self, other: Executable, name: str = "") -> int:
        """Add another executable's functions, once, and give the index of its default entry.

        `name` replaces that entry's name if it is `main`, which would say nothing here.
        """
        if other.digest not in self._linked:
            verify(other)
            index = self._linked[other.digest] = self._copy_from(other)
            if name and (entry := self._entries[index]).renamable and entry.name == "main":
                entry.name = name
        return self._linked[other.digest]

    def name_of(self, index: int) -> str:
        """A function's name, without the suffix that it gets if that turns out to be taken."""
        return self._entries[index].name

    def build(self, entry: int | str | None = None) -> Executable:
        """The default entry is `entry`, else `main`, else the first function with a body."""
        names = self._final_names()
        functions: list[VMFuncInfo] = []
        instructions: list[Instruction] = []
        source_lines: dict[int, SourceLine] = {}
        for name, item in names.items():
            if item.info is None:
                raise InvalidArgument(f"function {item.name!r} is used but never defined")
            info = replace(item.info, name=name)
            if (body := item.body) is not None:
                start = len(instructions)
                instructions += body.finish()
                source_lines |= {start + at: line for at, line in body.source_lines.items()}
                info = replace(
                    info,
                    start_instr=start,
                    end_instr=len(instructions),
                    register_file_size=body.register_count,
                )
            functions.append(info)
        return Executable(
            tuple(functions),
            tuple(instructions),
            tuple(self._constants),
            kernels={name: item.kernel for name, item in names.items() if item.kernel},
            signatures={name: item.signature for name, item in names.items() if item.signature},
            entry=functions[self._entry_index(entry)].name,
            virtual_devices=tuple(self._devices),
            host_device_index=self._host_device_index,
            param_device_indexes={
                name: indexes
                for name, item in names.items()
                if (indexes := item.param_device_indexes)
            },
            source_lines=source_lines,
        )

    def _define(self, index: int, info: VMFuncInfo) -> _Entry:
        entry = self._entries[index]
        if entry.info is not None:
            raise InvalidArgument(f"a function named {entry.name!r} is already defined")
        entry.info = info
        return entry

    def _intern(self, constant: Constant) -> int:
        digest = constant.payload.digest if constant.payload else ""
        key = (constant.table.SerializeToString(), digest, constant.device_index)
        index = self._interned.setdefault(key, len(self._constants))
        if index == len(self._constants):
            self._constants.append(constant)
        return index

    def _final_names(self) -> dict[str, _Entry]:
        names: dict[str, _Entry] = {}
        suffixes: dict[str, int] = {}
        for entry in self._entries:
            name = entry.name
            while entry.renamable and (name in self._named or name in names):
                suffixes[entry.name] = suffixes.get(entry.name, 0) + 1
                name = f"{entry.name}.{suffixes[entry.name]}"
            names[name] = entry
        return names

    def _entry_index(self, entry: int | str | None) -> int:
        if isinstance(entry, int | np.integer):
            return self.resolve(entry)
        if entry is not None:
            if entry not in self._named:
                raise InvalidArgument(f"no function is named {entry!r}, so it cannot be the entry")
            return self._named[entry]
        ranked = [
            (item.renamable, item.name != "main", index)
            for index, item in enumerate(self._entries)
            if item.body or item.kernel
        ]
        if not ranked:
            raise InvalidArgument("an executable needs a function with a body")
        return min(ranked)[-1]

    def _copy_from(self, other: Executable) -> int:
        devices = self._merge_devices(other.virtual_devices)
        functions = [self._place(other, info, devices) for info in other.functions]
        constants = [
            self._intern(Constant.from_stored(c.table, c.payload, devices[c.device_index]))
            for c in other.constants
        ]
        tables = {Role.FUNCTION: functions, Role.CONSTANT: constants, Role.DEVICE: devices}
        for index, info in zip(functions, other.functions, strict=True):
            if self._entries[index].info is not None:
                continue
            entry = self._define(index, info)
            entry.kernel = other.kernels.get(info.name)
            entry.signature = other.signatures.get(info.name)
            placed = other.param_device_indexes.get(info.name)
            if placed is None and devices[0] != 0:
                placed = (0,) * info.num_args
            entry.param_device_indexes = tuple(devices[device] for device in placed or ())
            if info.kind is FuncKind.VM_FUNC:
                entry.body = body = FunctionBuilder(self, index, info.num_args)
                body.register_count = info.register_file_size
                for position in range(info.start_instr, info.end_instr):
                    body.source = other.source_lines.get(position)
                    body.emit(_renumber(other.instructions[position], tables))
        return functions[other.function_indexes[other.entry]]

    def _place(self, other: Executable, info: VMFuncInfo, devices: list[int]) -> int:
        """The index for a linked function. A model that two executables hold is prepared once."""
        if info.kind is FuncKind.PACKED_FUNC:
            return self.packed(info.name)
        if (kernel := other.kernels.get(info.name)) is None:
            return self.declare(info.name, renamable=True)
        placed = other.param_device_indexes.get(info.name, ())
        key = (
            *(kernel.format, kernel.symbol, info.num_args, info.param_names),
            tuple(blob.digest for blob in (kernel.code, *kernel.weights)),
            tuple(devices[device] for device in (0, *placed)),
            str(other.signatures.get(info.name)),
        )
        if key not in self._linked_kernels:
            self._linked_kernels[key] = self.declare(info.name, renamable=True)
        return self._linked_kernels[key]

    def _merge_devices(self, devices: Sequence[VirtualDevice]) -> list[int]:
        """Equal devices are shared, but those that were distinct stay so."""
        free: dict[VirtualDevice, list[int]] = {}
        for index in reversed(range(len(self._devices))):
            free.setdefault(self._devices[index], []).append(index)
        indexes = []
        for device in devices:
            if free.get(device):
                indexes.append(free[device].pop())
            else:
                indexes.append(len(self._devices))
                self._devices.append(device)
        return indexes


def _renumber(instruction: Instruction, tables: Mapping[Role, Sequence[int]]) -> Instruction:
    values = ((role, getattr(instruction, name)) for name, role, _ in instruction.operands)
    return type(instruction)(*(tables[role][v] if role in tables else v for role, v in values))
