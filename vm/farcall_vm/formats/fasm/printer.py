"""The disassembler. What it prints assembles to an executable with the same digest."""

import json
from collections.abc import Iterable
from typing import Any

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import (
    ANY_NUMBER,
    Executable,
    FuncKind,
    SourceLine,
    VirtualDevice,
    VMFuncInfo,
)
from farcall_vm.bytecode.operands import REGISTER_ROLES, Role
from farcall_vm.bytecode.verifier import check_layout
from farcall_vm.dtypes import dtype_name
from farcall_vm.errors import InvalidArgument
from farcall_vm.formats.fasm.literals import ValueWriter
from farcall_vm.formats.fasm.signatures import write_signature
from farcall_vm.formats.fasm.tokens import VERSION, quote, quote_name
from farcall_vm.target.target import Target

_KEYWORDS = {
    FuncKind.PACKED_FUNC: "packed",
    FuncKind.VM_FUNC: "function",
    FuncKind.VM_TIR_FUNC: "kernel",
}
_COMMENT_COLUMN = 56


def render(exe: Executable, *, data: bool = True) -> str:
    """Faulty instructions are printed too, so that what the verifier refuses can be looked at."""
    check_layout(exe)
    return "\n".join(_Printer(exe, data).write()) + "\n"


class _Printer:
    def __init__(self, exe: Executable, data: bool) -> None:
        self._exe = exe
        self._lines: list[str] = []
        self._values = ValueWriter(self._lines, data=data)
        self._blobs: dict[Blob, str] = {}
        self._names = [quote_name(info.name) for info in exe.functions]
        starts = [info.start_instr for info in exe.functions if info.kind == FuncKind.VM_FUNC]
        self._code_is_in_order = starts == sorted(starts)

    def write(self) -> list[str]:
        exe, lines = self._exe, self._lines
        lines += [f"version {VERSION}", f"entry {quote_name(exe.entry)}"]
        if tuple(exe.virtual_devices) != (VirtualDevice(),):
            lines += (f"device d{i}{_device(d)}" for i, d in enumerate(exe.virtual_devices))
            lines.append(f"host d{exe.host_device_index}")
        self._separate()
        for index, constant in enumerate(exe.constants):
            value = self._values.write(constant.table, constant.payload)
            device = f" device=d{constant.device_index}" if constant.device_index else ""
            lines.append(f"const c{index} = {value}{device}")
        self._separate()
        for info in exe.functions:
            self._function(info)
        self._separate()
        for blob, name in self._blobs.items():
            lines.append(f"blob {name} = {self._values.write_bytes(blob.data)}")
        return lines if lines[-1] else lines[:-1]

    def _separate(self) -> None:
        if self._lines[-1]:
            self._lines.append("")

    def _function(self, info: VMFuncInfo) -> None:
        has_code = info.kind == FuncKind.VM_FUNC
        if has_code:
            self._separate()
        header = f"{_KEYWORDS[info.kind]} {quote_name(info.name)}"
        if info.param_names or info.num_args == 0:
            header += f"({', '.join(map(quote_name, info.param_names))})"
        self._lines.append(header + _options(self._function_options(info)))
        if (signature := self._exe.signatures.get(info.name)) is not None:
            self._lines.append(f"    signature {write_signature(signature, self._values)}")
        if has_code:
            self._code(info)
            self._separate()

    def _function_options(self, info: VMFuncInfo) -> dict[str, object]:
        """Those that the assembler would not work out by itself."""
        options: dict[str, object] = {}
        has_code = info.kind == FuncKind.VM_FUNC
        implied = len(info.param_names) or (ANY_NUMBER if info.num_args and not has_code else 0)
        if info.num_args != implied:
            options["args"] = info.num_args
        kernel = self._exe.kernels.get(info.name)
        if has_code or info.register_file_size != (max(info.num_args, 0) + 1 if kernel else 0):
            options["registers"] = info.register_file_size
        if has_code and not self._code_is_in_order:
            options["start"] = info.start_instr
        if not has_code and (info.start_instr or info.end_instr):
            options |= {"start": info.start_instr, "end": info.end_instr}
        if devices := self._exe.param_device_indexes.get(info.name):
            options["devices"] = _list(f"d{device}" for device in devices)
        if kernel is not None:
            options |= {"format": kernel.format, "code": self._blob_name(kernel.code)}
            if kernel.weights:
                options["weights"] = _list(map(self._blob_name, kernel.weights))
            if kernel.symbol:
                options["symbol"] = quote(kernel.symbol)
        return options

    def _blob_name(self, blob: Blob) -> str:
        return self._blobs.setdefault(blob, f"b{len(self._blobs)}")

    def _code(self, info: VMFuncInfo) -> None:
        code = self._exe.instructions[info.start_instr : info.end_instr]
        targets = {at + offset for at, item in enumerate(code) for offset in item.jumps()}
        source: SourceLine | None = None
        for position, instruction in enumerate(code):
            if position in targets:
                self._lines.append(f"L{position}:")
            if source != (source := self._exe.source_lines.get(info.start_instr + position)):
                self._lines.append(f"    source {_source(source)}")
            text, separator = f"    {type(instruction).__name__}", " "
            for attribute, role, _ in instruction.operands:
                value = getattr(instruction, attribute)
                if role is Role.JUMP:
                    inside = 0 <= position + value < len(code)
                    operand = f"L{position + value}" if inside else f"{value:+}"
                else:
                    operand = self._operand(role, value)
                text += (" -> " if role is Role.WRITE else separator) + operand
                separator = ", "
            self._lines.append(f"{text:{_COMMENT_COLUMN}}  # {position}")

    def _operand(self, role: Role, value: Any) -> str:
        if role is Role.READS:
            return _list(f"r{register}" for register in value)
        if role in REGISTER_ROLES:
            return "none" if value is None else f"r{value}"
        if role is Role.FUNCTION and 0 <= value < len(self._names):
            return str(self._names[value])
        if role is Role.CONSTANT and 0 <= value < len(self._exe.constants):
            return f"c{value}"
        if role is Role.DEVICE:
            return f"d{value}"
        if role is Role.SHAPE:
            return _list(map(str, value))
        return dtype_name(value) if role is Role.DTYPE else str(value)


def _list(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"


def _options(options: dict[str, object]) -> str:
    return "".join(f" {key}={value}" for key, value in options.items() if value is not None)


def _source(source: SourceLine | None) -> str:
    if source is None:
        return "none"
    return f"{quote(source.file)} {source.line}" + (f" {quote(source.text)}" if source.text else "")


def _device(device: VirtualDevice) -> str:
    return _options(
        {
            "type": device.device_type or None,
            "id": device.device_id or None,
            "scope": quote(device.memory_scope) if device.memory_scope else None,
            "target": None if device.target is None else quote(_target(device.target)),
        }
    )


def _target(target: Target) -> str:
    """The string form where that loses nothing, else JSON."""
    try:
        if Target(str(target)) == target:
            return str(target)
    except InvalidArgument:
        pass
    return json.dumps(target.export())
