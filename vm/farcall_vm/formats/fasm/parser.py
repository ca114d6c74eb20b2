"""The assembler."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from farcall_vm.bytecode.blobs import Blob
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
from farcall_vm.bytecode.instructions import OPCODES, Instruction
from farcall_vm.bytecode.operands import REGISTER_ROLES, Role
from farcall_vm.bytecode.signature import Signature
from farcall_vm.errors import InvalidArgument, InvalidExecutable, ResourceExhausted
from farcall_vm.formats.fasm.literals import ValueReader, read_bytes, read_dtype
from farcall_vm.formats.fasm.signatures import read_signature
from farcall_vm.formats.fasm.tokens import VERSION, Token, Tokens, locate
from farcall_vm.formats.messages import check_version
from farcall_vm.limits import DEFAULT_LIMITS
from farcall_vm.target.target import Target

_OPCODES = {opcode.__name__: opcode for opcode in OPCODES.values()}
_Item = TypeVar("_Item")


def assemble(text: str) -> Executable:
    """Read the .fasm form. Like any executable, the result is verified when it is loaded."""
    if not isinstance(text, str):
        raise InvalidArgument(f"assemble takes a str, not {type(text).__name__}; load reads files")
    return _Parser(text.removeprefix("\ufeff")).parse()


def assemble_file(data: memoryview) -> Executable:
    try:
        return assemble(str(data, "utf-8"))
    except UnicodeDecodeError as error:
        before = str(data[: error.start], "utf-8")
        raise InvalidExecutable(
            f"{locate(before, len(before))}: the text is not UTF-8; save it in that encoding"
        ) from None


@dataclass
class _Function:
    """An entry as it was written. Names stay tokens until the whole text has been read."""

    kind: FuncKind
    name: Token
    params: tuple[str, ...] | None
    options: dict[str, Any]
    signature: Signature | None = None
    code: list[tuple[type[Instruction], list[Any]]] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    sources: dict[int, SourceLine] = field(default_factory=dict)
    source: SourceLine | None = None
    registers_used: int = 0


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = tokens = Tokens(text)
        self._values = ValueReader(tokens)
        self._settings: dict[str, Any] = {}
        self._devices: list[VirtualDevice] = []
        self._blobs: dict[str, Blob] = {}
        self._functions: list[_Function] = []
        self._constants: list[Constant] = []
        self._indexes: dict[Role, dict[str, int]] = {Role.FUNCTION: {}, Role.CONSTANT: {}}
        self._instruction_count = 0
        self._statements: dict[str, Callable[[Token], None]] = {
            "version": self._version,
            "entry": lambda word: self._define(self._settings, word, tokens.name()),
            "host": lambda word: self._define(self._settings, word, self._device_index()),
            "device": self._device,
            "let": self._let,
            "const": self._constant,
            "blob": self._blob,
            "packed": lambda _: self._function(FuncKind.PACKED_FUNC),
            "function": lambda _: self._function(FuncKind.VM_FUNC),
            "kernel": lambda _: self._function(FuncKind.VM_TIR_FUNC),
            "signature": self._signature,
            "source": self._source,
        }
        self._operand_readers: dict[Role, Callable[[], Any]] = {
            **dict.fromkeys(REGISTER_ROLES, self._register),
            **dict.fromkeys((Role.FUNCTION, Role.CONSTANT, Role.JUMP), self._reference),
            **dict.fromkeys((Role.COUNT, Role.INTEGER, Role.TAG), tokens.integer),
            Role.READS: lambda: tuple(tokens.listed("[", self._register)),
            Role.SHAPE: lambda: tuple(tokens.listed("[", tokens.integer)),
            Role.DEVICE: self._device_index,
            Role.DTYPE: partial(read_dtype, tokens),
        }

    def parse(self) -> Executable:
        tokens = self._tokens
        while tokens.next.kind != "end":
            if tokens.next.kind == "newline":
                tokens.take()
                continue
            word = tokens.take_kind("word", "a declaration, a label or an opcode")
            if tokens.accept(":"):
                body = self._body(word)
                self._define(body.labels, word, len(body.code))
                continue
            if word.text in _OPCODES:
                self._instruction(word)
            else:
                self._find({**self._statements, **_OPCODES}, word, "opcode or declaration")
                self._statements[word.text](word)
            if not tokens.at_line_end:
                raise tokens.unexpected("the end of the line")
        return self._finish()

    def _define(self, table: dict[str, _Item], name: Token, item: _Item) -> None:
        if name.text in table:
            raise self._tokens.error(name, f"{name} is given twice")
        table[name.text] = item

    def _find(self, table: Mapping[str, _Item], name: Token, noun: str) -> _Item:
        if name.text not in table:
            known = {key.lower(): key for key in table if len(key) <= 80}
            close = difflib.get_close_matches(name.text[:80].lower(), known, 1)
            hint = f"; did you mean {known[close[0]]!r}?" if close else ""
            if not close and noun == "function":
                hint = "; a packed function needs a line `packed NAME`"
            raise self._tokens.error(name, f"no {noun} is named {name}{hint}")
        return table[name.text]

    def _options(self, **readers: Callable[[], Any]) -> dict[str, Any]:
        options: dict[str, Any] = {}
        while self._tokens.next.kind == "word":
            if self._tokens.next.text not in readers:
                raise self._tokens.unexpected(f"an option ({', '.join(readers)})")
            key = self._tokens.take()
            self._tokens.expect("=")
            self._define(options, key, readers[key.text]())
        return options

    def _version(self, word: Token) -> None:
        version = self._tokens.integer()
        try:
            check_version("the text", version, VERSION)
        except InvalidExecutable as error:
            raise self._tokens.error(word, str(error)) from None

    def _device_index(self) -> int:
        return self._tokens.numbered("d", "a device")

    def _device(self, word: Token) -> None:
        tokens = self._tokens
        tokens.expect(f"d{len(self._devices)}")
        options = self._options(
            type=tokens.integer, id=tokens.integer, scope=tokens.string, target=self._target
        )
        self._devices.append(
            VirtualDevice(
                options.get("type", 0),
                options.get("id", 0),
                options.get("scope", ""),
                options.get("target"),
            )
        )

    def _target(self) -> Target:
        with self._tokens.blame(self._tokens.next):
            return Target(self._tokens.string())

    def _assigned_name(self) -> Token:
        name = self._tokens.name()
        self._tokens.expect("=")
        return name

    def _let(self, word: Token) -> None:
        self._define(self._values.parts, self._assigned_name(), self._values.read())

    def _constant(self, word: Token) -> None:
        name, value = self._assigned_name(), self._values.read()
        device = self._options(device=self._device_index).get("device", 0)
        self._define(self._indexes[Role.CONSTANT], name, len(self._constants))
        with self._tokens.blame(name):
            self._constants.append(Constant(value, device))
        # Or a short text could ask for any number of copies of one large part.
        self._values.parts.clear()

    def _blob(self, word: Token) -> None:
        self._define(self._blobs, self._assigned_name(), Blob(read_bytes(self._tokens)))

    def _function(self, kind: FuncKind) -> None:
        tokens = self._tokens
        name, params = tokens.name(), None
        self._define(self._indexes[Role.FUNCTION], name, len(self._functions))
        if tokens.next.text == "(":
            params = tuple(token.text for token in tokens.listed("(", tokens.name))
        readers: dict[str, Callable[[], Any]] = {
            **dict.fromkeys(("args", "registers", "start"), tokens.integer),
            "devices": lambda: tuple(tokens.listed("[", self._device_index)),
        }
        if kind is not FuncKind.VM_FUNC:
            readers["end"] = tokens.integer
        if kind is FuncKind.VM_TIR_FUNC:
            readers |= {"format": tokens.name, "code": tokens.name, "symbol": tokens.string}
            readers["weights"] = lambda: tokens.listed("[", tokens.name)
        self._functions.append(_Function(kind, name, params, self._options(**readers)))
        tokens.accept(":")

    def _signature(self, word: Token) -> None:
        if not self._functions or self._functions[-1].signature is not None:
            raise self._tokens.error(word, "a signature follows its function's line, once")
        self._functions[-1].signature = read_signature(self._tokens, self._values)
        self._values.parts.clear()

    def _body(self, word: Token) -> _Function:
        if not self._functions or self._functions[-1].kind is not FuncKind.VM_FUNC:
            raise self._tokens.error(word, f"{word} must follow a line `function NAME(...)`")
        return self._functions[-1]

    def _source(self, word: Token) -> None:
        tokens, body = self._tokens, self._body(word)
        if tokens.accept("none"):
            body.source = None
        else:
            file, line = tokens.string(), tokens.integer()
            body.source = SourceLine(file, line, "" if tokens.at_line_end else tokens.string())

    def _instruction(self, word: Token) -> None:
        tokens, body, opcode = self._tokens, self._body(word), _OPCODES[word.text]
        self._instruction_count += 1
        if self._instruction_count > (limit := DEFAULT_LIMITS.max_instructions):
            raise ResourceExhausted(f"the text has more instructions than the limit of {limit}")
        values: list[Any] = []
        for operand in opcode.operands:
            separator = "->" if operand.role is Role.WRITE else ","
            if values and not tokens.accept(separator):
                raise tokens.unexpected(f"{separator!r} and {word.text}'s {operand.name}")
            absent = operand.optional and tokens.accept("none")
            values.append(None if absent else self._operand_readers[operand.role]())
        if body.source is not None:
            body.sources[len(body.code)] = body.source
        body.code.append((opcode, values))

    def _register(self) -> int:
        token, body = self._tokens.next, self._functions[-1]
        register = self._tokens.numbered("r", "a register")
        if register >= body.registers_used:
            body.registers_used = register + 1
            if register >= (count := body.options.get("registers", register + 1)):
                raise self._tokens.error(token, f"{token} is past the function's registers={count}")
        return register

    def _reference(self) -> Token | int:
        tokens = self._tokens
        return tokens.integer() if tokens.next.kind == "number" else tokens.name()

    def _finish(self) -> Executable:
        entry = self._entry()
        bodies = [f for f in self._functions if f.kind is FuncKind.VM_FUNC]
        starts: dict[str, int] = {}
        code: list[Instruction] = []
        sources: dict[int, SourceLine] = {}
        for body in sorted(bodies, key=lambda body: body.options.get("start", 0)):
            start = starts[body.name.text] = len(code)
            if body.options.get("start", start) != start:
                raise self._tokens.error(body.name, f"the next function must have start={start}")
            if not body.code:
                raise self._tokens.error(body.name, f"function {body.name} has no instructions")
            code += (self._resolve(body, position) for position in range(len(body.code)))
            sources |= {start + position: line for position, line in body.sources.items()}
        named = {function.name.text: function for function in self._functions}
        return Executable(
            tuple(_info(function, starts.get(name)) for name, function in named.items()),
            tuple(code),
            tuple(self._constants),
            {name: self._kernel(f) for name, f in named.items() if f.kind is FuncKind.VM_TIR_FUNC},
            {name: f.signature for name, f in named.items() if f.signature is not None},
            entry,
            tuple(self._devices) or (VirtualDevice(),),
            self._settings.get("host", 0),
            {name: placed for name, f in named.items() if (placed := f.options.get("devices"))},
            sources,
        )

    def _entry(self) -> str:
        name: Token | None = self._settings.get("entry")
        if name is not None:
            self._find(self._indexes[Role.FUNCTION], name, "function")
            return name.text
        names = [f.name.text for f in self._functions if f.kind is not FuncKind.PACKED_FUNC]
        if not names:
            raise self._tokens.unexpected("a line `function NAME(...)`")
        return "main" if "main" in names else names[0]

    def _resolve(self, body: _Function, position: int) -> Instruction:
        opcode, values = body.code[position]
        for index, value in enumerate(values):
            if type(value) is Token:
                role = opcode.operands[index].role
                if role is Role.JUMP:
                    values[index] = self._find(body.labels, value, "label") - position
                else:
                    values[index] = self._find(self._indexes[role], value, role.name.lower())
        return opcode(*values)

    def _kernel(self, function: _Function) -> CompiledKernel:
        options = function.options
        if "format" not in options or "code" not in options:
            raise self._tokens.error(function.name, "a kernel needs format= and code=")
        names = (options["code"], *options.get("weights", ()))
        code, *weights = (self._find(self._blobs, name, "blob") for name in names)
        with self._tokens.blame(options["format"]):
            return CompiledKernel(
                options["format"].text, code, tuple(weights), options.get("symbol", "")
            )


def _info(function: _Function, start: int | None) -> VMFuncInfo:
    options, params = function.options, function.params
    if start is None:
        count = options.get("args", ANY_NUMBER if params is None else len(params))
        start, end, registers = options.get("start", 0), options.get("end", 0), 0
        if function.kind is FuncKind.VM_TIR_FUNC:
            registers = max(count, 0) + 1
    else:
        count = options.get("args", len(params or ()))
        end, registers = start + len(function.code), max(count, function.registers_used)
    registers = options.get("registers", registers)
    return VMFuncInfo(function.kind, function.name.text, start, end, count, registers, params or ())
