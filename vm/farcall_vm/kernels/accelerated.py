"""The library's kernels on a GPU, with the results and errors that they have in numpy.

A kernel runs where its operands are. Shapes, tags and single numbers are on the host: CuPy has no
scalars, and its 0-d arrays would change where numpy's scalars do not. What CuPy refuses is done by
numpy on copies, which either supplies a missing option or raises its own error.
"""

import functools
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from farcall_vm.devices.access import frozen, is_read_only, on_host
from farcall_vm.dtypes import STRING
from farcall_vm.errors import ExecutionError, InvalidArgument
from farcall_vm.kernels.arguments import CONVERTERS, MAX_DEPTH
from farcall_vm.kernels.declaring import EXACT, LIBRARY, Function, LibraryKernel
from farcall_vm.kernels.strict_cupy import REFUSALS, strict_cupy

# These take no tensor, so nothing else could tell them to put their result on the GPU.
_MAKERS = {"zeros", "ones", "full", "eye", "tri", "identity", "linspace", "arange", "array"}
# These may give a 0-d array. So may views; all others give a scalar in its place.
_KEEP_RANK = {*_MAKERS, "astype", "copy", "where", "tensordot", "pad", "roll", "tile", "op.getitem"}
_KEEP_RANK |= {"zeros_like", "ones_like", "full_like", "isin", "cov", "broadcast_arrays"}
_VIEWS_OR_SCALARS = {"cast", "round", "flip", "nan_to_num_over"}

# Parameters that are read on the host, and have no say in where a kernel runs.
_OPTIONS = {*CONVERTERS, "start", "stop", "step", "indices_or_sections", "pad_width", "kth"}
_OPTIONS |= {"shift", "repeats", "minlength", "constant_values", "initial", "ord", "q", "rng"}
# Parameters that hold several tensors. For any other, a list is one tensor.
_GROUPS = {"arrays", "tup", "operands", "vectors", "inputs"}

# Kernels of Python values that compute on tensors, and those that never read one's elements.
_UNARY_OPERATORS = {"op.neg", "op.pos", "op.invert", "op.abs", "op.conjugate"}
_METHODS = {"op.getitem": "getitem", "op.setitem": "setitem", "op.sort": "sort_in_place"}
_BLIND = {"nbytes", "itemsize", "result_type", "iscomplexobj", "isrealobj", "isscalar"}
_BLIND |= {"shape", "dtype_of", "op.len", "op.is", "op.is_absent", "op.check_bound"}
_BLIND |= {"op.check_has", "op.check_free"}


def build_for(kernel: LibraryKernel, xp: Any) -> tuple[Function, Function]:
    """Like `kernel.build(xp)`, for operands that may be on either side."""
    # A GPU has no use for numpy's way with narrow floats, which rounds after every addition.
    kernel = LIBRARY[kernel.name.removeprefix(EXACT)]
    on_cpu = kernel.build(np)
    on_gpu = on_cpu if kernel.on_gpu == 0 else kernel.build(strict_cupy(xp))
    if on_gpu[0] is on_cpu[0] and kernel.on_gpu != 0:
        return _for_any_value(kernel, on_cpu[0], xp), on_cpu[1]
    call = _TensorCall(kernel, xp, on_gpu[0], on_cpu[0], kernel.writes)
    fill = _TensorCall(kernel, xp, on_gpu[1], on_cpu[1], -1)
    # So that InvokePacked cannot pass an input where a ufunc takes its output.
    if isinstance(ufunc := on_cpu[1], np.ufunc):
        vars(fill).update(nin=ufunc.nin, nout=ufunc.nout)
    return call, fill


class _TensorCall:
    """One form of a kernel. `writes` is the position that it changes: -1 for InvokePacked's."""

    def __init__(
        self, kernel: LibraryKernel, xp: Any, on_gpu: Function, on_cpu: Function, writes: int | None
    ) -> None:
        self._name = name = kernel.name
        self._xp, self._on_gpu, self._on_cpu, self._writes = xp, on_gpu, on_cpu, writes
        parameters = list(enumerate(kernel.signature.parameters.values()))
        self._options = [at for at, each in parameters if each.name in _OPTIONS]
        self._operands = [(at, p) for at, p in parameters if p.name not in {*_OPTIONS, "key"}]
        self._most = len(parameters) if kernel.on_gpu is None else kernel.on_gpu
        self._most += (kernel.outputs or 0) if writes == -1 else 0
        self._makes = name in _MAKERS or name.startswith("random.")
        is_view = kernel.shares == "view" and name not in _VIEWS_OR_SCALARS
        self._keeps_rank = is_view or name in _KEEP_RANK

    def __call__(self, *given: Any) -> Any:
        xp, args = self._xp, list(given)
        written = _at(args, self._writes)
        if written is not None and type(written) is not xp.ndarray:
            return self._by_numpy(given, written)
        if written is not None and is_read_only(written):
            raise ExecutionError(f"ValueError: {self._name} cannot write to a read-only tensor")
        if len(args) > self._most:
            return self._by_numpy(given, written)
        for position in self._options:
            if position < len(args) and args[position] is not written:
                args[position] = _each(args[position], _option)
        if not (self._makes or any(_holds(value, xp.ndarray) for value in args)):
            return self._on_cpu(*args)
        try:
            for position, parameter in self._operands:
                if position < len(args) and type(args[position]) is not xp.ndarray:
                    args[position] = self._operand(parameter, args[position])
            result = self._on_gpu(*args)
        except REFUSALS:
            pass
        except xp.cuda.compiler.CompileException:
            # Some of CuPy's kernels are not written for bfloat16. Any other cause is the machine's.
            if not any(getattr(value, "dtype", None) == bfloat16 for value in args):
                raise
        else:
            return result if self._keeps_rank or written is not None else _scalars(result, xp)
        return self._by_numpy(given, written)

    def _operand(self, parameter: Parameter, value: Any) -> Any:
        if parameter.name in _GROUPS and type(value) in (tuple, list):
            return type(value)(self._tensor(item) for item in value)
        return value if value is parameter.default else self._tensor(value)

    def _tensor(self, value: Any) -> Any:
        if value is None:
            raise TypeError  # CuPy's products would crash.
        if isinstance(value, tuple | list | range) and not _holds(value, self._xp.ndarray):
            value = np.asarray(value)
        return _uploaded(value, self._xp)

    def _by_numpy(self, args: Sequence[Any], written: Any) -> Any:
        xp = self._xp
        copies: dict[int, tuple[Any, Any]] = {}

        def download(array: Any) -> Any:
            if type(array) is not xp.ndarray:
                return array
            if id(array) not in copies:
                copy = array.get()
                copies[id(array)] = array, frozen(copy) if is_read_only(array) else copy
            return copies[id(array)][1]

        def fetch(value: Any, depth: int = 0) -> Any:
            if type(value) in (tuple, list) and depth < MAX_DEPTH:
                return type(value)(fetch(member, depth + 1) for member in value)
            return download(value)

        def upload(value: Any) -> Any:
            if type(value) is not np.ndarray or value is written:
                return value
            for array, copy in copies.values():
                if value is copy:
                    return array
            # A write through what numpy meant as a view would be lost.
            is_view = any(np.may_share_memory(value, copy) for _, copy in copies.values())
            return frozen(_uploaded(value, xp)) if is_view else _uploaded(value, xp)

        result = self._on_cpu(*[v if v is written and type(v) is list else fetch(v) for v in args])
        # InvokePacked may have several outputs, which come last.
        for value in args if self._writes == -1 else [written]:
            if type(value) is xp.ndarray and not is_read_only(value):
                value[...] = xp.asarray(download(value))
        return _each(result, upload)


def _for_any_value(kernel: LibraryKernel, function: Function, xp: Any) -> Function:
    """Python's operators and containers, which are the same function on every device."""
    name, parameters = kernel.name, list(kernel.signature.parameters)
    if name in _BLIND or name in ("op.is_a", "op.isinstance", "op.same", "op.type_name"):
        return function
    if name == "op.errstate":
        return _without_traps
    if name in ("op.iter", "op.reversed"):
        return functools.partial(_iterate, function, xp)
    if name in ("op.sum", "op.add_term"):
        return _for_sums(kernel, function, xp)
    if name == "op.zip":
        return lambda columns, *rest: function(_each(_items(columns), _items), *rest)
    if name in _METHODS:
        return _for_container(kernel, function, getattr(strict_cupy(xp), _METHODS[name]), xp)
    if parameters == ["a", "b"] or name in _UNARY_OPERATORS:
        return _for_operator(kernel, function, xp)
    if kernel.shares == "new" and kernel.writes is None:
        return lambda *args: function(*map(on_host, args))
    readers: dict[str, Function] = {"iterable": _items, "values": _items, "key": on_host}
    readers |= {"index": on_host, "count": on_host, "reverse": on_host}
    plan = [(at, readers[each]) for at, each in enumerate(parameters) if each in readers]

    def call(*given: Any) -> Any:
        args = list(given)
        for position, read in plan:
            if position < len(args):
                args[position] = read(args[position])
        return function(*args)

    return call if plan else function


def _without_traps(raising: Any, quiet: Any) -> tuple[()]:
    if raising:
        raise InvalidArgument("np.errstate cannot make a GPU raise on a floating-point fault")
    return ()


def _for_operator(kernel: LibraryKernel, function: Function, xp: Any) -> Function:
    # `x + y` for which x's memory could be reused gives a new tensor all the same.
    writes = None if kernel.name.endswith("_over") else kernel.writes
    on_gpu = strict_cupy(xp).operator(kernel.name.removeprefix("op."), function)
    in_place = _TensorCall(kernel, xp, on_gpu, function, writes)
    plain = _TensorCall(kernel, xp, on_gpu, function, None)

    def call(*args: Any) -> Any:
        if xp.ndarray not in map(type, args):
            return function(*args)
        if writes is not None and isinstance(args[0], tuple | list):  # They have no dtype to keep.
            return function(*map(on_host, args))
        return (in_place if type(args[0]) in (np.ndarray, xp.ndarray) else plain)(*args)

    return call


def _for_container(
    kernel: LibraryKernel, function: Function, on_gpu: Function, xp: Any
) -> Function:
    of_tensor = _TensorCall(kernel, xp, on_gpu, function, kernel.writes)

    def call(container: Any, *args: Any) -> Any:
        if type(container) in (np.ndarray, xp.ndarray):
            return of_tensor(container, *args)
        return function(container, *map(on_host, args[:1]), *args[1:])

    return call


def _iterate(function: Function, xp: Any, value: Any) -> Any:
    """One element at a time, since the loop may write to those ahead of it."""
    if type(value) is xp.ndarray and value.ndim == 1:
        return (value[index].get()[()] for index in function(range(len(value))))
    return function(value if getattr(value, "ndim", 1) else on_host(value))


def _for_sums(kernel: LibraryKernel, function: Function, xp: Any) -> Function:
    """Once a term is on the GPU, the rest may have to follow it there."""
    add = build_for(LIBRARY["op.add"], xp)[0]

    def add_all(iterable: Any, start: Any = 0) -> Any:
        terms = [start, *_items(iterable)]
        return functools.reduce(add, terms) if _holds(terms, xp.ndarray) else sum(terms[1:], start)

    def add_term(terms: Any, term: Any) -> None:
        if type(terms) is list and _holds([terms[0], term], xp.ndarray):
            terms[:] = [add(sum(terms[1:], terms[0]), term)]
        else:
            function(terms, term)

    return add_all if kernel.name == "op.sum" else add_term


def _option(value: Any) -> Any:
    """CuPy knows an integer only as Python's."""
    value = on_host(value)
    value = value[()] if type(value) is np.ndarray else value
    return int(value) if type(value) is np.int64 else value


def _items(value: Any) -> Any:
    """A vector's items are scalars. A matrix's are views, as in numpy."""
    return value if getattr(value, "ndim", 2) > 1 else on_host(value)


def _scalars(result: Any, xp: Any) -> Any:
    return _each(result, lambda v: v.get()[()] if type(v) is xp.ndarray and not v.ndim else v)


def _uploaded(value: Any, xp: Any) -> Any:
    return xp.asarray(value) if type(value) is np.ndarray and value.dtype != STRING else value


def _at(args: Sequence[Any], position: int | None) -> Any:
    return args[position] if position is not None and max(position, 0) < len(args) else None


def _holds(value: Any, kind: type) -> bool:
    return type(value) is kind or (type(value) in (tuple, list) and kind in map(type, value))


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """`change` applied to the value, or to the members of a tuple or a list."""
    return type(value)(map(change, value)) if type(value) in (tuple, list) else change(value)
