"""An executable: a function table, bytecode, constants and compiled kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.constants import Constant as Constant
from farcall_vm.bytecode.instructions import Instruction
from farcall_vm.errors import InvalidArgument
from farcall_vm.limits import DEFAULT_LIMITS, Limits

if TYPE_CHECKING:
    from farcall_vm.bytecode.signature import Signature
    from farcall_vm.target.target import Target

# TVM's `num_args` for a function whose parameters the table does not know.
ANY_NUMBER = -2

KernelFormat: TypeAlias = Literal["onnx", "tvm", "tokenizer"]


class FuncKind(IntEnum):
    PACKED_FUNC = 0
    VM_FUNC = 1
    VM_TIR_FUNC = 2


@dataclass(frozen=True, slots=True)
class VMFuncInfo:
    """An entry of the function table. Only a VM function has a range of instructions."""

    kind: FuncKind
    name: str
    start_instr: int = 0
    end_instr: int = 0
    num_args: int = ANY_NUMBER
    register_file_size: int = 0
    param_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompiledKernel:
    """The body of a VM TIR function: an ONNX graph, or `symbol` of a TVM library or a tokenizer."""

    format: KernelFormat
    code: Blob
    weights: tuple[Blob, ...] = ()
    symbol: str = ""

    def __post_init__(self) -> None:
        if self.format not in (known := get_args(KernelFormat)):
            raise InvalidArgument(f"a kernel's format is {' or '.join(known)}, not {self.format!r}")


@dataclass(frozen=True)
class VirtualDevice:
    """A place for tensors. Its type is DLPack's, or 0 for that of the Target it is loaded on."""

    device_type: int = 0
    device_id: int = 0
    memory_scope: str = ""
    target: Target | None = None  # what the device must offer


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """A program as immutable data. Nothing is known to be valid until `verify` accepts it."""

    functions: tuple[VMFuncInfo, ...]
    instructions: tuple[Instruction, ...] = ()
    constants: tuple[Constant, ...] = ()
    kernels: Mapping[str, CompiledKernel] = field(default_factory=dict)
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    entry: str = "main"
    virtual_devices: tuple[VirtualDevice, ...] = (VirtualDevice(),)
    host_device_index: int = 0
    # By function name: the device of each argument. Left out, they are on device 0.
    param_device_indexes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # By instruction index.
    source_lines: Mapping[int, SourceLine] = field(default_factory=dict)

    _behaviour: ClassVar[Behaviour]

    def __post_init__(self) -> None:
        # Exporters write an empty shape for an unknown one too, so ONNX Runtime does not check it.
        graphs = {
            name: self.signatures[name].with_loose_scalars()
            for name, kernel in self.kernels.items()
            if kernel.format == "onnx" and name in self.signatures
        }
        object.__setattr__(self, "signatures", {**self.signatures, **graphs})

    @cached_property
    def function_indexes(self) -> Mapping[str, int]:
        return {info.name: index for index, info in enumerate(self.functions)}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Executable) and self.digest == other.digest)

    def __hash__(self) -> int:
        # Not the digest, which takes a pass over all the weights.
        return hash((self.entry, len(self.functions), len(self.instructions), len(self.constants)))

    def __repr__(self) -> str:
        return (
            f"<Executable {self.entry!r}: {len(self.functions)} functions, "
            f"{len(self.instructions)} instructions, {len(self.constants)} constants>"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the default entry on this process's CPU."""
        return self._behaviour.run(self, args, kwargs)

    def __getattr__(self, name: str) -> Executable:
        """A compiled kernel as an executable of its own, as in `tokenizer.decode(ids)`."""
        # Not through `self.kernels`, which would compile a script that is still waiting.
        if name not in vars(self).get("kernels", ()):
            raise AttributeError(f"an executable has no attribute or kernel {name!r}")

        def only(table: Mapping[str, Any]) -> dict[str, Any]:
            return {name: table[name]} if name in table else {}

        part = Executable(
            (self.functions[self.function_indexes[name]],),
            kernels=only(self.kernels),
            signatures=only(self.signatures),
            entry=name,
            virtual_devices=self.virtual_devices,
            host_device_index=self.host_device_index,
            param_device_indexes=only(self.param_device_indexes),
        )
        vars(self)[name] = part  # A local call keeps its machine for as long as this lives.
        return part

    @cached_property
    def _stored(self) -> tuple[str, Mapping[str, Blob]]:
        return self._behaviour.store(self)

    @property
    def digest(self) -> str:
        """The SHA-256 of the serialised executable, which covers every blob that it names."""
        return self._stored[0]

    def blobs(self) -> Mapping[str, Blob]:
        """Everything that `from_blobs` needs, by digest."""
        return self._stored[1]

    @staticmethod
    def from_blobs(
        digest: str, fetch: Callable[[str], Blob], limits: Limits = DEFAULT_LIMITS
    ) -> Executable:
        """Rebuild an executable without copying or hashing its blobs."""
        executable, blobs = Executable._behaviour.restore(digest, fetch, limits)
        vars(executable)["_stored"] = digest, blobs
        return executable

    def __reduce__(self) -> tuple[Callable[[bytes], Executable], tuple[bytes]]:
        """Copies and other processes get the .fcx bytes."""
        return self._behaviour.from_bytes, (b"".join(self._behaviour.to_bytes(self)),)

    def save(self, path: str | PathLike[str]) -> None:
        """Write an .fcx file, or text if the name ends in .fasm. The file is replaced at once."""
        self._behaviour.save(self, path)

    def text(self, *, data: bool = True) -> str:
        """The .fasm form. Without `data`, large blobs are left out and it cannot be assembled."""
        return self._behaviour.render(self, data=data)


@dataclass(frozen=True)
class Behaviour:
    """What the layers above add to every executable: running it, and its stored forms."""

    run: Callable[[Executable, Sequence[Any], Mapping[str, Any]], Any]
    store: Callable[[Executable], tuple[str, Mapping[str, Blob]]]
    restore: Callable[[str, Callable[[str], Blob], Limits], tuple[Executable, Mapping[str, Blob]]]
    to_bytes: Callable[[Executable], Iterable[bytes | memoryview]]
    from_bytes: Callable[[bytes], Executable]
    save: Callable[[Executable, str | PathLike[str]], None]
    render: Callable[..., str]

    def install(self) -> None:
        Executable._behaviour = self
