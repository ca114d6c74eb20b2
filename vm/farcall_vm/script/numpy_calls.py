"""Uses of numpy whose form differs from their kernel's."""

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.library.elementwise import UFUNCS
from farcall_vm.kernels.library.kinds import FAMILIES
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Operand
from farcall_vm.script.spellings import GATHERED, METHODS, kernel_of

if TYPE_CHECKING:
    from farcall_vm.script.calls import Arguments

# By kernel: numpy's names for parameters that it calls otherwise.
_KEYWORDS = {
    "clip": {"a_min": "min", "a_max": "max"},
    "flip": {"m": "a"},
    "zeros_like": {"prototype": "a"},
    **{name: {"correction": "ddof"} for name in ("numpy.std", "numpy.var", "nanstd", "nanvar")},
}
# These have native code, and a GPU's.
_REDUCTIONS = {k.reduces: k.name for k in reversed(LIBRARY.values()) if k.reduces}
_INDEXERS = {id(getattr(np, name)): name for name in ("mgrid", "ogrid", "r_", "c_", "index_exp")}


def respell(body: Body, callee: Any, kernel: str, name: str, arguments: "Arguments") -> str:
    """The kernel for a call of one of numpy's functions. The arguments are changed to fit it."""
    positional, keywords = arguments.positional, arguments.keywords
    if "out" in keywords and isinstance(getattr(callee, "__self__", callee), np.ufunc):
        keywords["out"] = _sole_output(body, keywords["out"])
    if kernel.startswith("ufunc."):
        return _ufunc_method(body, callee.__self__, kernel, name, arguments)
    if kernel in UFUNCS and {"dtype", "where", "casting"} & keywords.keys():
        if len(positional) == callee.nin + 1 and "out" not in keywords:
            keywords["out"] = positional.pop()
        if "where" in keywords and "out" not in keywords:
            body.refuse(f"{name} with where= needs out=, or part of its result is unwritten")
        arguments.positional = [Known(kernel), arguments.gather(body)]
        return "ufunc"
    if kernel == "where" and len(positional) == 1 and arguments.spliced is None:
        return "nonzero"
    if kernel == "nan_to_num" and (positional[1:] or "copy" in keywords or not positional):
        return "nan_to_num_over"
    if kernel == "arange" and "stop" in keywords and not (positional or "start" in keywords):
        keywords["start"] = keywords.pop("stop")  # On its own, the first bound is the end.
    if kernel == "meshgrid" and "copy" in keywords:
        _fit(body, callee, kernel, arguments)
        if getattr(keywords["copy"], "value", None) is not True:
            return "meshgrid_views"
        del keywords["copy"]
        return kernel
    if kernel == "issubdtype":
        arguments.positional = [_family(operand) for operand in positional]
    elif kernel == "ndindex":
        items = arguments.gather(body)
        arguments.positional.append(items if positional[1:] else body.kernel("op.sole", items))
    else:
        _fit(body, callee, kernel, arguments)
    return kernel


def _sole_output(body: Body, out: Operand) -> Operand:
    """A ufunc takes `out=(x,)` for `out=x`."""
    if isinstance(out, Known):
        is_packed = type(out.value) is tuple and len(out.value) == 1
        return Known(out.value[0], out.name) if is_packed else out
    maker = next((op for op in reversed(body.function.ops) if op.dst == out), None)
    return maker.args[0] if maker and maker.kind == "tuple" and len(maker.args) == 1 else out


def respell_method(body: Body, name: str, arguments: "Arguments") -> None:
    """The same for a method of a tensor or a generator, whose receiver is the first argument."""
    kernel = METHODS[name]
    if name == "compress":  # The function takes its condition first.
        arguments.keywords["a"] = arguments.positional.pop(0)
        for keyword in ("axis", "out")[: len(arguments.positional[1:])]:
            arguments.keywords[keyword] = arguments.positional.pop(1)
    elif name == "sort" and arguments.positional[2:]:
        arguments.keywords["kind"] = arguments.positional.pop(2)
    elif not kernel.startswith("op."):
        _fit(body, None if "random." in kernel else getattr(np, name, None), kernel, arguments)


def index(body: Body, container: Operand, key: Operand) -> Operand | None:
    """What `np.r_[key]` and its like give. None for any other container."""
    if not isinstance(container, Known):
        return None
    if container.value is np.s_:
        return key
    kernel = _INDEXERS.get(id(container.value))
    return body.kernel(kernel, key) if kernel else None


def _family(operand: Operand) -> Operand:
    names = (n for n, family in FAMILIES.items() if getattr(operand, "value", None) is family)
    return next(map(Known, names), operand)


def _fit(body: Body, function: Any, kernel: str, arguments: "Arguments") -> None:
    if kernel in GATHERED:
        rest = arguments.gather(body, GATHERED[kernel])
        arguments.positional.append(rest)
    elif arguments.spliced is None:
        _name_surplus(function, kernel, arguments)
    for theirs, ours in _KEYWORDS.get(kernel, {}).items():
        if theirs in arguments.keywords and ours not in arguments.keywords:
            arguments.keywords[ours] = arguments.keywords.pop(theirs)


def _by_position(signature: inspect.Signature) -> list[str]:
    return [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _name_surplus(function: Any, kernel: str, arguments: "Arguments") -> None:
    """A kernel's later parameters are in another order than numpy's, so they go by name."""
    shared = len(_by_position(LIBRARY[kernel].signature))
    if not (surplus := arguments.positional[shared:]):
        return
    try:
        names = _by_position(inspect.signature(function))[shared:][: len(surplus)]
    except (TypeError, ValueError):  # Older releases do not describe their C functions.
        return
    if len(names) == len(surplus) and arguments.keywords.keys().isdisjoint(names):
        arguments.keywords |= zip(names, surplus, strict=True)
        del arguments.positional[shared:]


def _ufunc_method(
    body: Body, ufunc: np.ufunc, kernel: str, name: str, arguments: "Arguments"
) -> str:
    positional, keywords = arguments.positional, arguments.keywords
    if ufunc.signature or (ufunc.nin != 2 and kernel != "ufunc.at"):
        body.refuse(f"{name} needs an elementwise function of two arguments")
    is_plain = arguments.spliced is None and keywords.keys() <= {"axis", "keepdims"}
    if kernel == "ufunc.reduce" and ufunc in _REDUCTIONS and is_plain and len(positional) < 3:
        if not positional[1:]:
            keywords.setdefault("axis", Known(0))
        return _REDUCTIONS[ufunc]
    positional.insert(0, Known(kernel_of(ufunc)))
    return kernel
