"""A library's parameter types. TVM keeps them only as the text of its error messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from farcall_vm.bytecode.signature import Dimension, ValueSpec
from farcall_vm.dtypes import parse_dtype
from farcall_vm.errors import InvalidArgument

# add(A: Tensor([n, 4], float32), k: int32), after its name
_KERNEL = re.compile(rb"\(((?:\w{1,200}: [ -~]{1,20000})?)\)\0")
_KERNEL_TENSOR = re.compile(r"Tensor\(\[(.*)\], (\w+)\)")
_NUMBER = re.compile(r"(T\.)?(u?int|b?float|bool)\d*")
_INTEGER = re.compile(r"(?:T\.)?(u?)int(8|16|32|64)")
_RELAX = re.compile(
    rb"ErrorContext\(fn=([^,\0]{1,1024}), loc=param\[(\d{1,9})\], param=[^,\0]{0,1024}, "
    rb"annotation=([ -~]{1,20000}?)\) (?![ -~]{2})"
)
_RELAX_TENSOR = re.compile(r'R\.Tensor\((?:\((.*)\), )?dtype="(\w+)"(?:, \w+=[^()]*)?\)')
_SIZE = re.compile(r"(?:T\.int\d+\()?(\d{1,18})\)?")


class Parameter(NamedTuple):
    spec: ValueSpec
    # What TVM wants in place of a tensor of one element, or of a tuple of integers.
    takes: Literal["number", "shape", None] = None
    # For an integer, since TVM would cut a wider one down in silence.
    bounds: range | None = None


def kernel_parameters(
    names: Sequence[str], strings: memoryview
) -> dict[str, tuple[Parameter, ...] | None]:
    functions: dict[str, tuple[Parameter, ...] | None] = dict.fromkeys(names)
    longest = max(map(len, names), default=0)
    for match in _KERNEL.finditer(strings):
        before = bytes(strings[max(match.start() - longest - 1, 0) : match.start()])
        name = before.rpartition(b"\0")[2].decode(errors="replace")
        if name in functions:
            pairs = [item.partition(": ")[::2] for item in _split(match[1].decode())]
            labels = _distinct([label for label, _ in pairs])
            functions[name] = tuple(
                _parameter(label, text, _KERNEL_TENSOR)
                for label, (_, text) in zip(labels, pairs, strict=True)
            )
    return functions


def relax_parameters(
    names: Mapping[str, Sequence[str] | None], executable: memoryview
) -> dict[str, tuple[Parameter, ...] | None]:
    types = {
        (match[1].decode(errors="replace"), int(match[2])): match[3].decode()
        for match in _RELAX.finditer(executable)
    }
    functions: dict[str, tuple[Parameter, ...] | None] = dict.fromkeys(names)
    for name, labels in names.items():
        if labels is not None:
            functions[name] = tuple(
                _parameter(label, types.get((name, position), ""), _RELAX_TENSOR)
                for position, label in enumerate(_distinct(labels))
            )
    return functions


def _parameter(name: str, text: str, tensor_pattern: re.Pattern[str]) -> Parameter:
    if integer := _INTEGER.fullmatch(text):
        count = 1 << int(integer[2])
        lowest = 0 if integer[1] else -count // 2
        return Parameter(ValueSpec(name), "number", range(lowest, lowest + count))
    if _NUMBER.fullmatch(text) or text.startswith("R.Prim"):
        return Parameter(ValueSpec(name), "number")
    if text.startswith("R.Shape"):
        return Parameter(ValueSpec(name), "shape")
    if tensor := tensor_pattern.fullmatch(text):
        shape = None if tensor[1] is None else tuple(map(_dimension, _split(tensor[1])))
        try:
            return Parameter(ValueSpec(name, "tensor", parse_dtype(tensor[2]), shape))
        except InvalidArgument:
            pass  # TVM still checks what it is given.
    return Parameter(ValueSpec(name))


def _dimension(text: str) -> Dimension:
    if size := _SIZE.fullmatch(text):
        return int(size[1])
    return name if (name := text.strip('"')).isidentifier() else None


def _split(text: str) -> list[str]:
    """The items between the commas that no brackets enclose."""
    items, depth, start = [], 0, 0
    for position, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            items.append(text[start:position])
            start = position + 1
    return [item.strip() for item in (*items, text[start:]) if item.strip()]


def _distinct(names: Sequence[str]) -> Sequence[str]:
    """TVM lets parameters share a name, which could not then select one."""
    if len(set(names)) == len(names):
        return names
    return [f"{name}_{position}" for position, name in enumerate(names)]
