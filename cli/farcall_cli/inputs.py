"""A function's arguments, from the flags that give them or ask for random ones."""

import ast
import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from farcall_cli.array_files import read_arrays
from farcall_cli.random_inputs import InputMaker, terms_of
from farcall_vm.bytecode.executable import VMFuncInfo
from farcall_vm.bytecode.signature import Signature, ValueSpec, bind
from farcall_vm.errors import InvalidArgument


@dataclass(frozen=True)
class Inputs:
    given: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="[NAME=]VALUE",
            help="An .npy file, a literal such as 3 or [1, 2], or an .npz file of several inputs.",
        ),
    ] = None
    random: Annotated[
        bool, typer.Option("--random", help="Make up the other inputs. Implied without --input.")
    ] = False
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE", help="A symbolic dimension of random inputs."),
    ] = None
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,B,...", help="The whole shape of a random input."),
    ] = None
    seed: Annotated[int, typer.Option(min=0, help="For random inputs.")] = 0

    def arguments(
        self, info: VMFuncInfo, signature: Signature | None
    ) -> tuple[list[Any], list[ValueSpec]]:
        """A checked value for each parameter, and the types of those that are made up."""
        if info.num_args < 0 and self.shape:  # Only the flags say how many there are.
            info = replace(info, num_args=len(self.given or ()) + len(self.shape))
        specs = parameters(info, signature)
        values = self._read(info, specs)
        if info.num_args < 0:
            return list(values.values()), []
        wanted = self.random or self.dim or self.shape or not self.given
        made = self._make_up(specs, values) if wanted else {}
        named = replace(info, param_names=tuple(spec.name for spec in specs))
        return bind(named, signature, (), values | made), list(_listed(made))

    def _read(self, info: VMFuncInfo, specs: Sequence[ValueSpec]) -> dict[str, Any]:
        by_name = {spec.name: spec for spec in specs}
        values: dict[str, Any] = {}
        unnamed = []
        for text in self.given or ():
            for name, value in _parse_input(text, by_name):
                if name is None:
                    unnamed.append(value)
                elif name in values:
                    raise InvalidArgument(f"input {name!r} is given twice")
                else:
                    values[name] = value
        free = [name for name in by_name if name not in values]
        if info.num_args < 0 and not values:
            free = list(map(str, range(len(unnamed))))
        if len(unnamed) > len(free):
            raise InvalidArgument(
                f"{info.name} takes {len(specs)} input{'s' * (len(specs) != 1)} "
                f"({', '.join(by_name)}), but {len(values) + len(unnamed)} came"
            )
        values.update(zip(free, unnamed, strict=False))
        for name in values.keys() - by_name.keys() - set(free):
            raise InvalidArgument(
                f"{info.name} has no input {name!r}; it takes {', '.join(by_name) or 'none'}"
            )
        return {name: _typed(value, by_name.get(name), info) for name, value in values.items()}

    def _make_up(self, specs: Sequence[ValueSpec], given: dict[str, Any]) -> dict[str, Any]:
        named = [size for spec in specs for size in spec.shape or () if isinstance(size, str)]
        terms = [term for size in named for term in terms_of(size) if not term.isdecimal()]
        sizes = _parse_sizes("--dim", self.dim, dict.fromkeys(named + terms))
        shapes = _parse_sizes("--shape", self.shape, [s.name for s in specs if s.name not in given])
        for name, size in sizes.items():
            if len(size) != 1:
                raise InvalidArgument(f"--dim {name} takes one size, but {len(size)} came")
        maker = InputMaker({name: size for name, (size,) in sizes.items()}, shapes, self.seed)
        missing = [
            spec
            for spec in specs
            if spec.name not in given and (spec.name in shapes or not spec.has_default)
        ]
        for spec in specs if missing else ():
            maker.learn(spec, getattr(given.get(spec.name), "shape", shapes.get(spec.name, ())))
        return {spec.name: maker.make(spec) for spec in missing}


def parameters(info: VMFuncInfo, signature: Signature | None) -> list[ValueSpec]:
    """Each has a name, if only its position."""
    specs = signature.inputs if signature else [ValueSpec("")] * info.num_args
    names = info.param_names or [spec.name or str(at) for at, spec in enumerate(specs)]
    return [replace(spec, name=name) for spec, name in zip(specs, names, strict=True)]


def _listed(made: dict[str, Any]) -> Iterator[ValueSpec]:
    for name, value in made.items():
        if isinstance(value, list):
            yield ValueSpec(name, "sequence", value[0].dtype, value[0].shape)
        else:
            yield ValueSpec(name, "tensor", value.dtype, value.shape)


def _parse_input(text: str, names: Collection[str]) -> Iterator[tuple[str | None, Any]]:
    """Names and paths may both hold "=", so a known name decides, and then an existing file."""
    name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in text and not os.path.exists(text):
        name = text.partition("=")[0]
    value = _parse_value(text if name is None else text[len(name) + 1 :])
    if not isinstance(value, Path):
        yield name, value
    elif not isinstance(arrays := read_arrays(value), dict):
        yield name, arrays
    elif name is None:  # np.savez calls the arrays that it gets by position arr_0, arr_1, ...
        for at, (key, array) in enumerate(arrays.items()):
            yield None if key == f"arr_{at}" and key not in names else key, array
    elif name in arrays or len(arrays) == 1:
        yield name, arrays[name if name in arrays else next(iter(arrays))]
    else:
        raise InvalidArgument(f"{value} has no array {name!r}; it has {', '.join(arrays)}")


def _parse_value(text: str) -> Any:
    """A literal, or else a path. The shell leaves "~" alone after `NAME=`."""
    if not text:
        raise InvalidArgument("--input lacks its file or value")
    if not os.path.exists(text):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                return parse(text)
    return Path(os.path.expanduser(text))


def _typed(value: Any, spec: ValueSpec | None, info: VMFuncInfo) -> Any:
    """An .npy file holds bfloat16 and its kin as untyped bytes; the signature names the type."""
    if spec is None:
        return value
    dtype = spec.dtype
    untyped = f"V{dtype.itemsize}" if dtype is not None and dtype.isbuiltin == 2 else None
    if untyped and isinstance(value, np.ndarray) and value.dtype == untyped:
        value = value.view(dtype)
    return spec.accept(value, info.name)


def _parse_sizes(
    flag: str, texts: list[str] | None, known: Collection[str]
) -> dict[str, tuple[int, ...]]:
    found = {}
    for text in texts or ():
        name, _, listed = text.rpartition("=")
        sizes = listed.strip("[]() ").replace("x", " ").replace(",", " ").split()
        if not name or not all(size.isdecimal() and len(size) < 19 for size in sizes):
            example = "batch=4" if flag == "--dim" else "x=1,3,224,224"
            raise InvalidArgument(f"{flag} takes a form such as {example}, but {text!r} came")
        if (name := name.strip()) not in known:
            raise InvalidArgument(
                f"{flag} names {name!r}; it may name {', '.join(known) or 'none'}"
            )
        found[name] = tuple(map(int, sizes))
    return found
