"""What a library from `export_library` holds, read as data. Nothing here loads or runs it."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, cast

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from farcall_vm.bytecode.executable import FuncKind
from farcall_vm.engines.tvm.signatures import Parameter, kernel_parameters, relax_parameters
from farcall_vm.errors import InvalidExecutable
from farcall_vm.formats.tvm_stream import Reader

ELF_MAGIC = b"\x7fELF"
TVM_RELEASE = "0.27"

_VM_VERSION = "0.14"  # of the Relax bytecode that this release reads
_FUNCTION_PREFIX = "__tvm_ffi_"
_NOT_FUNCTIONS = ("__tvm_ffi__metadata_", "__tvm_ffi__doc_")
_EMBEDDED_MODULES = "__tvm_ffi__library_bin"
_OLD_SYMBOLS = ("__tvm_main__", "__tvm_module_ctx", "__tvm_dev_mblob", "__TVMAPISetLastError")
_RELAX = "relax.VMExecutable"
_ARCHITECTURES = {"EM_386": "i686", "EM_RISCV": "riscv64", "EM_PPC64": "ppc64le"}


@dataclass(frozen=True)
class Contents:
    architecture: str
    is_relax: bool
    for_cuda: bool
    # None where the library does not say what a function takes.
    functions: dict[str, tuple[Parameter, ...] | None]


class _Elf(NamedTuple):
    architecture: str
    functions: list[str]
    strings: memoryview
    embedded: memoryview | None


def read_contents(data: memoryview) -> Contents:
    if data[: len(ELF_MAGIC)] != ELF_MAGIC:
        raise InvalidExecutable("this is not a Linux shared library, as export_library writes")
    try:
        elf = _read_elf(data)
        modules = dict(_embedded_modules(elf.embedded)) if elf.embedded else {}
        if _RELAX in modules:
            functions = _relax_functions(modules[_RELAX])
        else:
            functions = kernel_parameters(elf.functions, elf.strings)
            undescribed = [name for name, parameters in functions.items() if parameters is None]
            if len(functions) == 2 and undescribed == ["main"]:
                del functions["main"]  # The C target's second name is not marked as weak.
    except (ELFError, struct.error, ValueError, OverflowError) as error:
        raise InvalidExecutable(f"the library is truncated or corrupt: {error}") from None
    if not functions:
        raise InvalidExecutable("the library has no functions that TVM compiled")
    return Contents(elf.architecture, _RELAX in modules, "cuda" in modules, functions)


class _View(io.RawIOBase):
    """A file over the bytes. `BytesIO` would copy them, weights and all."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        piece = self._data[self._position :][: size if size >= 0 else None]
        self._position += len(piece)
        return bytes(piece)


def _read_elf(data: memoryview) -> _Elf:
    if len(data) < 64:
        raise InvalidExecutable(f"the library is truncated: it has only {len(data)} bytes")
    # Loading a short file ends the process with a bus error. The section table comes last.
    _check_length(data, _end_of_section_table(data))
    elf = ELFFile(cast(IO[bytes], _View(data)))
    if elf["e_type"] != "ET_DYN":
        raise InvalidExecutable("this is not a shared library; give export_library a name in .so")
    for segment in elf.iter_segments("PT_LOAD"):
        _check_length(data, segment["p_offset"] + segment["p_filesz"])

    table = elf.get_section_by_name(".dynsym")
    if not isinstance(table, SymbolTableSection):
        raise InvalidExecutable("the library has no table of symbols")
    symbols = {symbol.name: symbol for symbol in table.iter_symbols()}
    if any(name in symbols for name in _OLD_SYMBOLS):
        raise InvalidExecutable(
            f"the library is from a TVM version before tvm-ffi; compile it with TVM {TVM_RELEASE}"
        )
    functions = {
        name.removeprefix(_FUNCTION_PREFIX): symbol["st_info"]["bind"]
        for name, symbol in sorted(symbols.items())
        if name.startswith(_FUNCTION_PREFIX)
        and not name.startswith(_NOT_FUNCTIONS)
        and symbol["st_info"]["type"] == "STT_FUNC"
    }
    if len(functions) == 2 and functions.get("main") == "STB_WEAK":
        del functions["main"]  # TVM's second name for a library's only kernel

    def at(address: int, size: int) -> memoryview:
        offset = next(elf.address_offsets(address, size), None)
        if offset is None:
            raise ValueError(f"it has no data at address {address:#x}")
        return data[offset : offset + size]

    strings = elf.get_section_by_name(".rodata")
    embedded = symbols.get(_EMBEDDED_MODULES)
    machine = str(elf["e_machine"])
    return _Elf(
        _ARCHITECTURES.get(machine, machine.removeprefix("EM_").lower()),
        list(functions),
        at(strings["sh_addr"], strings["sh_size"]) if strings else memoryview(b""),
        at(embedded["st_value"], embedded["st_size"]) if embedded else None,
    )


def _end_of_section_table(data: memoryview) -> int:
    order = "<" if data[5] == 1 else ">"
    start, entry_size, count = struct.unpack_from(
        order + ("40xQ10xHH" if data[4] == 2 else "32xI10xHH"), data
    )
    return int(start + entry_size * count)


def _check_length(data: memoryview, needed: int) -> None:
    if len(data) < needed:
        raise InvalidExecutable(
            f"the library is truncated: it has {len(data):,} bytes, but needs {needed:,}"
        )


def _embedded_modules(data: memoryview) -> Iterator[tuple[str, memoryview]]:
    reader = Reader(data, "library's list of modules")
    reader.count()
    count = len(reader.integers()) - 1
    reader.integers()
    for _ in range(count):
        if (kind := reader.text()) != "_lib":
            yield kind, reader.take(reader.count())


def _relax_functions(data: memoryview) -> dict[str, tuple[Parameter, ...] | None]:
    reader = Reader(data, "library's Relax executable")
    reader.count()
    if (version := reader.text()) != _VM_VERSION:
        raise InvalidExecutable(
            f"the library is from another TVM version: its Relax bytecode is version "
            f"{version!r:.40}, and TVM {TVM_RELEASE} reads only {_VM_VERSION!r}"
        )
    names = {}
    for _ in range(reader.count()):
        (kind,), name = reader.unpack("<i"), reader.text()
        _, _, num_args, _ = reader.integers(4)
        param_names = reader.items(reader.text)
        if kind != FuncKind.PACKED_FUNC:
            names[name] = param_names if len(param_names) == num_args else None
    return relax_parameters(names, data)
