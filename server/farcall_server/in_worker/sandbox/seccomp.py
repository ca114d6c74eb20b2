"""Linux's seccomp: rules about system calls, assembled into a filter and loaded."""

import platform
import struct
from collections.abc import Iterable
from ctypes import addressof, create_string_buffer
from typing import NamedTuple

from farcall_server.in_worker.sandbox import kernel

ALLOW, FAIL, _KILL = 0x7FFF0000, 0x50000, 0x80000000  # `FAIL` takes an errno in its low bits.
_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SET_MODE_FILTER, _ALL_THREADS = 1, 1
# Classic BPF: an operation, how far to jump if it holds and if it does not, and a constant.
_instruction = struct.Struct("HBBI").pack
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`


class Argument(NamedTuple):
    """A condition on an argument's lower half, which is all that the kernel reads of an `int`."""

    position: int
    value: int
    mask: int = 0xFFFFFFFF


class Rule(NamedTuple):
    """What a system call gets if all of the conditions hold."""

    call: str
    result: int
    conditions: tuple[Argument, ...] = ()


def assemble(allowed: Iterable[str], rules: Iterable[Rule], otherwise: int) -> bytes:
    """The first rule that fits decides. Calls that this architecture lacks are left out."""
    numbers = kernel.call_numbers()
    code = [
        _instruction(_LOAD, 0, 0, _ARCH),
        _instruction(_IF_EQUAL, 1, 0, _AUDIT_ARCH[platform.machine()]),
        _instruction(_RETURN, 0, 0, _KILL),  # A 32-bit call has other numbers.
        _instruction(_LOAD, 0, 0, _NUMBER),
    ]
    if known := [numbers[call] for call in allowed if call in numbers]:
        for after, number in zip(reversed(range(len(known))), known, strict=True):
            code.append(_instruction(_IF_EQUAL, after, 0 if after else 1, number))
        code.append(_instruction(_RETURN, 0, 0, ALLOW))
    for rule in rules:
        if rule.call in numbers:
            body = _body(rule)
            code += [_instruction(_IF_EQUAL, 0, len(body), numbers[rule.call]), *body]
    return b"".join([*code, _instruction(_RETURN, 0, 0, otherwise)])


def _body(rule: Rule) -> list[bytes]:
    """Returns the rule's result, or else ends with the call's number loaded again."""
    body = [_instruction(_RETURN, 0, 0, rule.result), _instruction(_LOAD, 0, 0, _NUMBER)]
    for position, value, mask in rule.conditions:
        body[:0] = [
            _instruction(_LOAD, 0, 0, _ARGUMENTS + 8 * position),
            _instruction(_AND, 0, 0, mask),
            _instruction(_IF_EQUAL, 0, len(body) - 1, value),
        ]
    return body


def load(program: bytes) -> None:
    """For good, and in all threads. Where several filters are loaded, the strictest decides."""
    kernel.forgo_privileges()
    code = create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, addressof(code))
    if kernel.call("seccomp", _SET_MODE_FILTER, _ALL_THREADS, header):
        raise OSError("another thread has a filter of its own")
