"""The library's kernels on a GPU, where some operands are still on the host.

CuPy refuses numpy arrays, yet shapes, tags and `LoadConsti` values are just that. A kernel runs
where its operands are, so that arithmetic on those never waits for the GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.devices.access import is_read_only, on_host
from farcall_vm.dtypes import STRING
from farcall_vm.errors import ExecutionError
from farcall_vm.kernels.arguments import CONVERTERS, as_numbers
from farcall_vm.kernels.declaring import Function, LibraryKernel

# These take no tensor, so nothing else could tell them to put their result on the GPU.
_MAKERS = {"zeros", "ones", "full", "eye", "tri", "identity", "linspace", "arange", "array"}
# A CuPy array has no `__index__`, so Python takes none for an integer.
_TAKE_NUMBERS = {"op.range", "op.slice", "op.round"}
_TAKE_AN_INDEX = {"op.getitem", "op.setitem", "op.delitem", "op.insert", "op.pop"}


def build_for(kernel: LibraryKernel, xp: Any) -> tuple[Function, Function]:
    """Like `kernel.build(xp)`, for operands that may be on either side."""
    on_gpu, on_cpu = kernel.build(xp), kernel.build(np)
    if on_gpu[0] is on_cpu[0]:
        return _for_any_value(kernel, on_cpu[0], xp), on_cpu[1]
    if kernel.name == "matmul":  # CuPy's takes its output by keyword only.
        on_gpu = (lambda x1, x2, out=None: xp.matmul(x1, x2, out=out),) * 2
    makes = kernel.name in _MAKERS or kernel.name.startswith("random.")
    parameters = enumerate(kernel.signature.parameters)
    options = [(at, CONVERTERS[name]) for at, name in parameters if name in CONVERTERS]

    def run(form: int, written: Any, args: Sequence[Any]) -> Any:
        if type(written) is np.ndarray:
            return on_cpu[form](*_moved(args, on_host))
        _check_writable(kernel, written)
        kinds = _types(args)
        if xp.ndarray not in kinds:
            return (on_gpu if makes else on_cpu)[form](*args)
        if np.ndarray in kinds:
            args = _moved(args, lambda value: _uploaded(value, xp))
        return on_gpu[form](*args)

    def call(*given: Any) -> Any:
        args = list(given)
        # An axis or a shape is read first, so that it has no say in where the kernel runs.
        for position, read in options:
            if type(value := _at(args, position)) in (tuple, list):
                args[position] = tuple(map(as_numbers, value))
            elif value is not None:
                args[position] = read(value)
        return run(0, _at(args, kernel.writes), args)

    def fill(*operands: Any) -> Any:
        return run(1, operands[-1] if operands else None, operands)

    # So that InvokePacked cannot pass an input where a ufunc takes its output.
    if isinstance(ufunc := on_cpu[1], np.ufunc):
        vars(fill).update(nin=ufunc.nin, nout=ufunc.nout)
    return call, fill


def _for_any_value(kernel: LibraryKernel, function: Function, xp: Any) -> Function:
    """Python's operators and containers, which are the same function on every device."""
    name = kernel.name
    is_operator = list(kernel.signature.parameters) == ["a", "b"] and name != "op.is"
    if name in _TAKE_NUMBERS:
        return lambda *args: function(*map(on_host, args))
    if not (is_operator or name in _TAKE_AN_INDEX or kernel.writes is not None):
        return function

    def call(*args: Any) -> Any:
        first = _at(args, 0)
        if kernel.writes is not None:
            _check_writable(kernel, _at(args, kernel.writes))
        if type(first) is np.ndarray and (kernel.writes is not None or name in _TAKE_AN_INDEX):
            return function(*_moved(args, on_host))
        if name in _TAKE_AN_INDEX and type(first) is not xp.ndarray:
            return function(*map(on_host, args[:2]), *args[2:])
        if (is_operator or name == "op.setitem") and xp.ndarray in map(type, args):
            return function(*[_uploaded(value, xp) for value in args])
        return function(*args)

    return call


def _uploaded(value: Any, xp: Any) -> Any:
    return xp.asarray(value) if type(value) is np.ndarray and value.dtype != STRING else value


def _at(args: Sequence[Any], position: int | None) -> Any:
    return args[position] if position is not None and position < len(args) else None


def _check_writable(kernel: LibraryKernel, value: object) -> None:
    if value is not None and is_read_only(value):
        raise ExecutionError(f"{kernel.name} cannot write to a read-only tensor")


def _types(args: Sequence[Any]) -> set[type]:
    kinds = set(map(type, args))
    if tuple in kinds or list in kinds:
        kinds.update(type(item) for arg in args if type(arg) in (tuple, list) for item in arg)
    return kinds


def _moved(args: Sequence[Any], move: Callable[[Any], Any]) -> list[Any]:
    """`move` applied to each argument, or to the members of one that is a tuple or a list."""
    return [type(a)(map(move, a)) if type(a) in (tuple, list) else move(a) for a in args]
