"""Choosing a file's format, by its contents first and its name second."""

import re
import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, Union

from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats import fcx, relay
from farcall_vm.formats.fasm.parser import assemble_file
from farcall_vm.formats.files import read_file, replace_file

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = Union[str, PathLike[str], "onnx.ModelProto"]

_SUFFIXES = (".fcx", ".fasm", ".onnx", ".ro", ".so", ".json")
_MAGICS = {fcx.MAGIC: ".fcx", relay.MAGIC: ".ro", b"\x7fELF": ".so"}
# Weaker evidence than a name. An ONNX file starts with its IR version, field 1.
_LIKELY_STARTS = {
    re.compile(rb"\x08[\x01-\x7f]"): ".onnx",
    re.compile(rb"(\xef\xbb\xbf)?(\s|#.*+)*+(version \d+\s|function |packed )"): ".fasm",
    re.compile(rb'(\xef\xbb\xbf)?\s*+\{\s*+"'): ".json",
}


def is_onnx_model(value: object) -> TypeGuard["onnx.ModelProto"]:
    """Without importing onnx: whoever has a model has done that."""
    return isinstance(value, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def load(path: Source, *, kernels: Mapping[str, str] | None = None) -> Executable:
    """Read an .fcx, .fasm, ONNX, tokenizer.json or Relay file, a TVM library, or a ModelProto.

    `kernels` maps a Relay file's primitives to the names of registered packed functions.
    """
    if is_onnx_model(path) and not kernels:
        from farcall_vm.importers.onnx_model import import_copy

        return import_copy(path)
    path = _as_path(path)
    data = read_file(path)
    suffix = _choose_format(path, bytes(data[:4096]))
    if kernels and suffix != ".ro":
        raise InvalidArgument(f"kernels= is for Relay files, but {path} is an {suffix} file")
    if suffix == ".onnx":
        from farcall_vm.importers.onnx_model import import_onnx

        return import_onnx(path)
    try:
        if suffix == ".fasm":
            return assemble_file(data)
        if suffix == ".fcx":
            return fcx.read_fcx(data)
        if suffix == ".so":
            from farcall_vm.importers.tvm_library import import_library

            return import_library(data)
        if suffix == ".json":
            from farcall_vm.importers.tokenizer import import_tokenizer

            return import_tokenizer(data)
        return relay.read_relay(data, _kernel_names(kernels or {}))
    except InvalidExecutable as error:
        raise InvalidExecutable(f"{path}: {error}") from None


def save(exe: Executable, path: str | PathLike[str]) -> None:
    path = _as_path(path)
    suffix = path.suffix.lower()
    if suffix in (".onnx", ".ro", ".so", ".json"):
        raise InvalidArgument(f"cannot write {path}: farcall saves .fcx or .fasm, not {suffix}")
    replace_file(path, [exe.text().encode()] if suffix == ".fasm" else fcx.write_fcx(exe))


def _as_path(path: object) -> Path:
    if not isinstance(path, str | PathLike):
        raise InvalidArgument(f"a path is a str or os.PathLike, not {type(path).__name__}")
    return Path(path)


def _kernel_names(kernels: Mapping[str, object]) -> dict[str, str]:
    """What `register_func` returns may stand for its name."""
    if not isinstance(kernels, Mapping):
        raise InvalidArgument(f"kernels must map names to names, not be a {type(kernels).__name__}")
    names = {}
    for primitive, function in kernels.items():
        name = getattr(function, "name", function)
        if not isinstance(name, str):
            raise InvalidArgument(
                f"kernels[{primitive!r}] must be the name given to register_func, "
                f"not a {type(function).__name__}"
            )
        names[primitive] = name
    return names


def _choose_format(path: Path, head: bytes) -> str:
    if not head:
        raise InvalidExecutable(f"{path}: the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise InvalidExecutable(
            f"{path}: this is a Git LFS pointer; run `git lfs pull` for the file"
        )
    for magic, suffix in _MAGICS.items():
        if head.startswith(magic):
            return suffix
    if path.suffix.lower() in _SUFFIXES:
        return path.suffix.lower()
    for start, suffix in _LIKELY_STARTS.items():
        if start.match(head):
            return suffix
    raise InvalidExecutable(
        f"{path}: the file is in none of the formats that farcall reads ({', '.join(_SUFFIXES)})"
    )
