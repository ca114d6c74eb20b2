"""`farcall run`: one call, whose results are shown or saved."""

import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import farcall
from farcall_cli.array_files import check_destination, check_format, write_arrays
from farcall_cli.workload import Workload
from farcall_vm.bytecode.signature import Signature, ValueSpec
from farcall_vm.dtypes import Array
from farcall_vm.objects.classes import fields_of, is_user_class

# Deeper values are linked lists, whose names would grow with the square of their length.
_MAX_NAME = 1000


def run(
    workload: Workload,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz file, or .npy for one result.")
    ] = None,
) -> None:
    """Call a function once, and show or save its results."""
    if output is not None:
        check_format(output)
        check_destination(output)
    saved: list[tuple[str, Any]] = []

    def take(results: Iterable[tuple[str, Any]]) -> None:
        for name, value in results:
            if output is None:
                print(_describe(name, value, with_values=True), flush=True)
            elif value is not None:
                saved.append((name, value))

    with workload.start() as job:
        function, signature = job.function, job.function.signature
        if job.may_yield:
            stream = function.stream(*job.arguments)
            for at, value in enumerate(stream):
                take(_leaves(f"yielded.{at}", value))
            take(_name_results(stream.result(), signature))
        elif job.fills_arguments and signature is not None:
            result = function(*job.arguments)
            named = zip(signature.inputs, job.arguments, strict=True)
            take((spec.name, x.numpy()) for spec, x in named if isinstance(x, farcall.RemoteTensor))
            take(() if result is None else _name_results(result, None))
        else:
            take(_name_results(function(*job.arguments), signature))
    if output is not None:
        write_arrays(output, {name: _as_array(name, value) for name, value in saved})
        # Not after a pipe, which may be the very one that these lines would go down.
        for name, value in saved if output.is_file() else ():
            print(_describe(name, value, with_values=False))


def _name_results(result: Any, signature: Signature | None) -> list[tuple[str, Any]]:
    names = [spec.name for spec in signature.outputs] if signature else []
    if not (len(names) > 1 and isinstance(result, tuple) and len(result) == len(names)):
        names, result = names if len(names) == 1 else [""], (result,)
    if not all(names) or len(set(names)) < len(names):
        names, result = ["output"], result if len(names) == 1 else (result,)
    named = zip(names, result, strict=True)
    return [leaf for name, value in named for leaf in _leaves(name, value)]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    stack = [(name, value)]
    while stack:
        name, value = stack.pop()
        parts: list[tuple[Any, Any]]
        if isinstance(value, farcall.ShapeTuple) or _is_too_deep(name, value):
            parts = []
        elif isinstance(value, farcall.ADT):
            parts = [("tag", value.tag), *enumerate(value.fields)]
        elif isinstance(value, dict):
            parts = list(value.items())
        elif is_user_class(type(value)) and not isinstance(value, tuple):
            parts = list(fields_of(value).items())
        else:
            parts = list(enumerate(value)) if isinstance(value, tuple | list) else []
        if not parts:
            yield name, value
        stack.extend((f"{name}.{key}", part) for key, part in reversed(parts))


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    if _is_too_deep(name, value):
        raise farcall.InvalidArgument(f"cannot save {name:.80}...: it is nested too deeply")
    if isinstance(value, farcall.RemoteValue) or (array := np.asarray(value)).dtype == object:
        raise farcall.InvalidArgument(
            f"cannot save {name:.80} as an array: it is {reprlib.repr(value)}"
        )
    return array


def _is_too_deep(name: str, value: Any) -> bool:
    return len(name) > _MAX_NAME and (
        isinstance(value, farcall.ADT | dict | tuple | list) or is_user_class(type(value))
    )


def _describe(name: str, value: Any, with_values: bool) -> str:
    if _is_too_deep(name, value):
        return f"{name}: ..."
    if not isinstance(value, np.ndarray | np.generic):
        return f"{name}: {value!r}"
    heading = str(ValueSpec(name, "tensor", value.dtype, value.shape))
    if not with_values:
        return heading
    text = np.array2string(np.asarray(value), max_line_width=100, threshold=100, separator=", ")
    return f"{heading} =\n{text}" if "\n" in text else f"{heading} = {text}"
