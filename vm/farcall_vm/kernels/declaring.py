"""How a library kernel is declared once, and built for numpy or for CuPy.

Bytecode has no keyword arguments, so a kernel takes all of its parameters by position, in the
declared order, and trailing ones that have defaults may be left out.
"""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import (
    CONVERTERS,
    as_output,
    check_plain,
    checked_results,
    is_array,
)

Function: TypeAlias = Callable[..., Any]
# What a result may share with the arguments. "new": nothing. "view": the first one's memory.
# "holder": it is a new container of their members. "any": it may be any of them, or a member.
Sharing: TypeAlias = Literal["new", "view", "holder", "any"]
F = TypeVar("F", bound=Function)
# In ml_dtypes' floats, numpy rounds after every addition, so that a sum of bfloat16 ones stops at
# 256, and a NaN derails its sort.
_IN_FLOAT32 = {
    *("sum", "prod", "nansum", "mean", "nanmean", "std", "var", "trace", "cumsum", "cumprod"),
    *("sort", "argsort", "partition", "argpartition"),
}
# Before one of those names, this gives numpy's own result, which a script has to match.
EXACT = "numpy."
ML_FLOATS = {t for name, t in vars(ml_dtypes).items() if name.startswith(("float", "bfloat"))}
_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_ALSO_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "cumprod", "cumsum", "max", "mean", "min"),
    *("prod", "ravel", "reshape", "squeeze", "std", "sum", "swapaxes", "var"),
}


class Syntax:
    """Python statements that do what a call of a kernel does, for less than a call costs.

    In the text, {0} and {1} are arguments, {dst} gets the result, and {call} is the call itself.
    `longer` is for a call with one more argument.
    """

    def __init__(
        self,
        text: str,
        *,
        arity: int = 0,
        is_instant: bool = False,
        longer: "Syntax | None" = None,
        **names: object,
    ) -> None:
        self.text, self.longer, self.names = text, longer, names
        self.arity = arity or 1 + max(map(int, re.findall(r"\{(\d)\}", text)))
        self.is_instant = is_instant  # whatever the arguments, so that no stop need be looked for


@dataclass(frozen=True)
class LibraryKernel:
    """A built-in kernel's declaration: how to build it, and what a compiler may know of it."""

    name: str
    signature: inspect.Signature
    # Takes the array module, and gives the functions for Invoke and for InvokePacked.
    build: Callable[[Any], tuple[Function, Function]]
    shares: Sharing = "new"
    writes: int | None = None  # the position of the argument that it changes
    may_not_write: bool = False  # whether it changes that only to save memory, when it can
    syntax: Syntax | None = None
    # The ufunc that gives its values and its dtypes, element by element or as a reduction.
    elementwise: np.ufunc | None = None
    reduces: np.ufunc | None = None
    outputs: int | None = None  # the tensors in a tensor kernel's result; 0 if that is not fixed
    on_gpu: int | None = None  # the most arguments that CuPy takes; with more, numpy does the work

    @property
    def is_operator(self) -> bool:
        """Whether it is Python's own, which gives a Python number for Python numbers."""
        return self.name.startswith("op.")


LIBRARY: dict[str, LibraryKernel] = {}


def declare(kernel: LibraryKernel) -> None:
    assert kernel.name not in LIBRARY, kernel.name
    LIBRARY[kernel.name] = kernel


def _declare_tensors(
    name: str,
    find: Callable[[Any], Function],
    signature: inspect.Signature,
    *,
    outputs: int = 1,
    host_from: str | None = None,
    converters: Mapping[str, Function | None] | None = None,
    widens: bool = False,
    **traits: Any,
) -> None:
    """`find` takes the array module, and gives the function.

    `host_from` is the first parameter that CuPy is not trusted with. `converters` is for those that
    are not read as their names are in other kernels; None leaves one as it is.
    """
    parameters = list(signature.parameters)
    readers: dict[str, Function | None] = dict(CONVERTERS)
    if "out" in parameters and traits.get("writes") is None:
        traits["writes"], readers["out"] = parameters.index("out"), as_output
    readers |= converters or {}
    on_gpu = parameters.index(host_from) if host_from else None
    bare = name.removeprefix(EXACT)
    method = getattr(np.ndarray, bare) if bare in _ALSO_METHODS else None

    def build(xp: Any) -> tuple[Function, Function]:
        call = _by_position(bare, find(xp), signature, readers, method, on_gpu)
        if widens:
            call = _widening(call, signature)
        return call, _filling(bare, call, outputs, xp)

    declare(LibraryKernel(name, signature, build, outputs=outputs, on_gpu=on_gpu, **traits))


def tensor_kernel(name: str, **traits: Any) -> Callable[[F], F]:
    """Declare a function whose first parameter is the array module."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        _declare_tensors(name, lambda xp: functools.partial(function, xp), signature, **traits)
        return function

    return decorate


def numpy_kernels(
    names: str, stub: Function, on_cpu: Function | None = None, **traits: Any
) -> None:
    """Offer numpy's functions of these names, with only the parameters that `stub` has.

    `on_cpu` is a faster way to the same result, which stands in for numpy's but not for CuPy's.
    """
    signature = inspect.signature(stub)
    for name in names.split():
        widens = name in _IN_FLOAT32

        def find(xp: Any, name: str = name) -> Function:
            return on_cpu if on_cpu and xp is np else operator.attrgetter(name)(xp)

        for spelling, widening in {EXACT * widens + name: False, name: widens}.items():
            _declare_tensors(
                spelling, find, signature, widens=widening, reduces=_REDUCTIONS.get(name), **traits
            )


def host_kernels(
    names: str,
    stub: Function,
    find: Callable[[str], Function] = lambda name: operator.attrgetter(name)(np),
    **traits: Any,
) -> None:
    """Like `numpy_kernels`, but a GPU leaves them to the host. `find` is called at load."""
    signature = inspect.signature(stub)
    traits["host_from"] = next(iter(signature.parameters))
    for name in names.split():
        _declare_tensors(name, lambda _, name=name: find(name), signature, **traits)  # type: ignore[misc]


def host_kernel(name: str, **traits: Any) -> Callable[[F], F]:
    """Declare a function of numpy's arrays."""

    def decorate(function: F) -> F:
        host_kernels(name, function, lambda _: function, **traits)
        return function

    return decorate


def value_kernel(
    name: str,
    stub: Function | None = None,
    *,
    shares: Sharing = "new",
    writes: int | None = None,
    **traits: Any,
) -> Callable[[F], F]:
    """Declare a function of Python values, which is called bare on every device."""

    def decorate(function: F) -> F:
        forms = function, _filling(name, function, 0, None)
        signature = inspect.signature(stub or function)
        declare(LibraryKernel(name, signature, lambda _: forms, shares, writes, **traits))
        return function

    return decorate


def _by_position(
    name: str,
    function: Function,
    signature: inspect.Signature,
    converters: Mapping[str, Function | None],
    method: Function | None,
    on_gpu: int | None,
) -> Function:
    """`method` does the same as `function` for a numpy array, without numpy's own wrapper."""
    parameters = list(signature.parameters.values())
    required = sum(parameter.default is parameter.empty for parameter in parameters)
    # By the number of arguments: the position, keyword, default and converter of each that is
    # optional or converted.
    special = [
        (position, p.name, p.default, converters.get(p.name))
        for position, p in enumerate(parameters)
        if position >= required or converters.get(p.name)
    ]
    plans = {
        count: [entry for entry in special if entry[0] < count]
        for count in range(required, len(parameters) + 1)
    }

    def call(*args: Any) -> Any:
        if (plan := plans.get(len(args))) is None:
            names = ", ".join(signature.parameters)
            raise InvalidArgument(f"{name}({names}) cannot take {len(args)} arguments")
        run = method if method and type(args[0]) is np.ndarray else function
        if not plan:
            return checked_results(run(*args))
        leading, keywords = list(args[:required]), {}
        for position, keyword, default, convert in plan:
            value = args[position]
            # An option at its default is not passed on, since CuPy lacks some of numpy's.
            if value is not default:
                value = convert(value) if convert else value
                if position < required:
                    leading[position] = value
                else:
                    keywords[keyword] = value
        return checked_results(run(*leading, **keywords))

    if on_gpu is None:
        return call

    def guarded(*args: Any) -> Any:
        if len(args) > on_gpu:
            check_plain(name, args)
        return call(*args)

    return guarded


def _widening(call: Function, signature: inspect.Signature) -> Function:
    """Work on one of ml_dtypes' floats in single precision, and round the result once."""

    def widened(*args: Any) -> Any:
        dtype = getattr(args[0], "dtype", None) if args else None
        if dtype is None or dtype.type not in ML_FLOATS:
            return call(*args)
        given = dict(zip(signature.parameters, args, strict=False))
        if given.get("dtype") is not None or given.get("out") is not None:
            return call(*args)
        result = call(args[0].astype(np.float32), *args[1:])
        return result.astype(dtype) if result.dtype == np.float32 else result

    return widened


def _filling(name: str, call: Function, outputs: int, xp: Any) -> Function:
    def fill(*operands: Any) -> None:
        if not outputs:
            raise InvalidArgument(f"{name} has no fixed tensor result; call it with Invoke")
        results = call(*operands[:-outputs])
        for result, out in zip(
            results if outputs > 1 else [results], operands[-outputs:], strict=True
        ):
            result = xp.asarray(result)
            if not is_array(out) or out.shape != result.shape:
                found = f"has shape {out.shape}" if is_array(out) else "is no tensor"
                raise InvalidArgument(f"{name} gives shape {result.shape}, but its output {found}")
            xp.copyto(out, result, casting="same_kind")

    return fill
