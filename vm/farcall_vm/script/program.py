"""Compiles a script and every function that it reaches into one executable."""

import ast
import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.signature import NO_DEFAULT, Signature, ValueSpec
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.kernels.registry import QUALIFIER
from farcall_vm.script import linking, statements
from farcall_vm.script.body import Body, Slot
from farcall_vm.script.captures import is_literal, is_storable
from farcall_vm.script.flow import find_blocks
from farcall_vm.script.ir import Function, Known, Label, Operand, Variable
from farcall_vm.script.lowering import lower
from farcall_vm.script.scopes import (
    Definition,
    bound_names,
    is_generator,
    local_names,
    own_nodes,
    parameters_of,
    statements_of,
)
from farcall_vm.script.source import Source, find_source, refusal
from farcall_vm.script.writes import plan_copies

_LEFT_OUT = Known(ABSENT)


class Program:
    def __init__(self, root: FunctionType, inputs: Mapping[str, ValueSpec]) -> None:
        self.builder = Builder()
        self._root = root
        self._functions: list[Function] = []
        self._pending: deque[Callable[[], None]] = deque()
        # By id, with the object itself so that the id stays its own.
        self._compiled: dict[int, tuple[object, Function]] = {}
        self._constants: dict[object, tuple[object, int]] = {}
        self._first_arrays: dict[int, object] = {}
        self._is_decorated = bool(getattr(find_source(root).definition, "decorator_list", ()))
        self._entry = self._python_function(root, inputs)

    def build(self) -> Executable:
        while self._pending:
            self._pending.popleft()()
        blocks = {function: find_blocks(function) for function in self._functions if function.ops}
        plan_copies(blocks)
        for function in self._functions:
            lower(self.builder, function, blocks.get(function, []))
        return _with_entry_named(self.builder.build(self._entry.index), self._entry.name)

    def constant(self, value: object) -> int:
        """The index of a constant. A large array is copied and hashed only the first time."""
        key: object = id(value)
        if isinstance(value, np.ndarray):
            key = value.ctypes.data, value.shape, value.strides, value.dtype
        if key not in self._constants:
            self._constants[key] = value, self.builder.constant(value)
        return self._constants[key][1]

    def is_twin(self, array: object) -> bool:
        """Whether another array, with equal contents, already stands for the same constant."""
        return self._first_arrays.setdefault(self.constant(array), array) is not array

    def own_name(self, source: Source, name: str) -> FunctionType | None:
        """The script's function, where `name` is the variable that its decorator binds.

        That is unset while the decorator runs, or holds what a notebook cell made earlier.
        """
        root, user = self._root, source.function
        if (
            not self._is_decorated
            or name != root.__name__
            or user.__globals__ is not root.__globals__
        ):
            return None
        scope = root.__qualname__.removesuffix(name)
        if name in user.__code__.co_freevars:
            return root if scope and user.__qualname__.startswith(scope) else None
        return None if scope else root

    def function_for(self, body: Body, callee: Any) -> Function:
        """The compiled form of a Python function or an executable that `body` refers to."""
        if id(callee) not in self._compiled:
            if waiting := linking.waiting_source(callee):
                function = self._python_function(*waiting)
            elif isinstance(callee, Executable):
                function = self._linked(body, callee)
            else:
                function = self._python_function(callee, None)
            self._compiled[id(callee)] = callee, function
        return self._compiled[id(callee)][1]

    def declare_nested(self, parent: Function, definition: Definition) -> Function:
        name = f"{parent.name}.{getattr(definition, 'name', 'lambda')}"
        parameters = _with_defaults(parameters_of(definition), lambda _: _LEFT_OUT)
        return self._declare(name, parameters, is_generator(definition))

    def define_nested(
        self, function: Function, source: Source, definition: Definition, cells: Sequence[Variable]
    ) -> None:
        optional = [p.name for p in function.parameters.parameters.values() if _has_default(p)]
        leading = [f"{cell.name}.cell" for cell in cells] + [f"{n}.default" for n in optional]
        function.leading = len(leading)
        function.signature = Signature((*map(ValueSpec, leading), *function.signature.inputs))
        function.register_count += len(leading)
        defaults = {name: len(cells) + position for position, name in enumerate(optional)}
        self._pending.append(lambda: self._compile(function, source, definition, cells, defaults))

    def _declare(self, name: str, parameters: inspect.Signature, generator: bool) -> Function:
        specs = [
            ValueSpec(
                f"*{p.name}" if p.kind is p.VAR_POSITIONAL else p.name,
                default=p.default.value if _has_default(p) else NO_DEFAULT,
            )
            for p in parameters.parameters.values()
        ]
        function = Function(name, self.builder.declare(name, renamable=True), parameters, generator)
        function.signature, function.register_count = Signature(tuple(specs)), len(specs)
        self._functions.append(function)
        return function

    def _python_function(
        self, python: FunctionType, inputs: Mapping[str, ValueSpec] | None
    ) -> Function:
        """With `inputs` it is a script, whose caller's arrays must stay as they are."""
        source = find_source(python)
        definition = source.definition
        parameters = parameters_of(definition)
        optional = [p.name for p in parameters.parameters.values() if _has_default(p)]
        values = [*(python.__defaults__ or ()), *(python.__kwdefaults__ or {}).values()]
        if len(optional) != len(values):
            raise refusal(source.line(definition.lineno), "the defaults differ from the source")
        defaults = {
            n: Known(v, f"the default of {n}") for n, v in zip(optional, values, strict=True)
        }
        # The caller passes a default that a signature can show, and the function makes the others.
        shown = is_literal if inputs is None else is_storable
        made = {name: known for name, known in defaults.items() if not shown(known.value)}
        parameters = _with_defaults(parameters, lambda n: _LEFT_OUT if n in made else defaults[n])
        name = getattr(definition, "name", "lambda" if self._functions else "main")
        function = self._declare(name, parameters, is_generator(definition))
        specs = function.signature.inputs
        if inputs:
            specs = tuple(replace(inputs.get(s.name, s), default=s.default) for s in specs)
            function.signature = Signature(specs)
        self._pending.append(
            lambda: self._compile(function, source, definition, (), made, inputs is not None)
        )
        return function

    def _linked(self, caller: Body, executable: Executable) -> Function:
        """A function that calls the executable's default entry."""
        info, specs = linking.entry_of(caller, executable)
        function = self._declare(f"call.{info.name}", inspect.Signature(), entry_yields(executable))
        function.signature = Signature(tuple(ValueSpec(s.name, default=s.default) for s in specs))
        function.register_count, function.is_link = len(specs), True
        body = Body(self, function, caller.source, ())
        body.line = caller.line
        body.emit("return", [linking.call(body, executable, range(len(specs)), {})])
        return function

    def _compile(
        self,
        function: Function,
        source: Source,
        definition: Definition,
        cells: Sequence[Variable],
        defaults: Mapping[str, Operand],
        is_script: bool = False,
    ) -> None:
        nodes = statements_of(definition)
        body = Body(self, function, source, nodes)
        body.line = definition.lineno
        if definition.args.kwarg:
            body.refuse(f"a script cannot take **{definition.args.kwarg.arg}; name each parameter")
        if definition.args.vararg and is_script:
            body.refuse(f"a script cannot take *{definition.args.vararg.arg}; take one tuple")
        body.slots.update({cell.name: Slot(cell, register) for register, cell in enumerate(cells)})
        if is_script:
            _check_dimensions(body)
        for register, name in enumerate(function.parameters.parameters, function.leading):
            if is_script:
                body.emit("own", [register], (False, False), dst=register)
            if name in defaults:
                given = Label()
                body.leave_if(body.kernel("op.is_absent", register), given, equals=False)
                body.move(defaults[name], register)
                body.place(given)
            body.declare(name, register)
        self._declare_locals(body, definition)
        try:
            statements.run(body, nodes)
        except RecursionError:
            body.refuse("this is nested too deeply, or contains itself")
        body.emit("return", [Known(None)])
        function.ops[:0] = body.prologue

    def _declare_locals(self, body: Body, definition: Definition) -> None:
        nodes, counts = statements_of(definition), local_names(definition)
        for name in sorted(counts.keys() - body.function.parameters.parameters.keys()):
            body.declare(name)
        body.sole_bindings = {
            node
            for node in nodes
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.Import)
            and all(counts[name] == 1 for name in bound_names([node]))
        }
        for node in own_nodes(nodes):
            if isinstance(node, ast.FunctionDef) and counts[node.name] == 1:
                body.slots[node.name].variable.function = self.declare_nested(body.function, node)


def _has_default(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty


def _with_defaults(
    parameters: inspect.Signature, default: Callable[[str], Operand]
) -> inspect.Signature:
    return inspect.Signature(
        [
            p.replace(default=default(p.name)) if _has_default(p) else p
            for p in parameters.parameters.values()
        ]
    )


def _check_dimensions(body: Body) -> None:
    """A signature checks fixed sizes. Dimensions that share a name are compared here."""
    places: dict[str, list[tuple[int, str, int]]] = {}
    for register, spec in enumerate(body.function.signature.inputs):
        for axis, size in enumerate(spec.shape or ()):
            if isinstance(size, str):
                places.setdefault(size, []).append((register, spec.name, axis))
    for dimension, found in places.items():
        if len(found) > 1:
            tensors = body.produce("tuple", [register for register, _, _ in found])
            axes = Known(tuple(place[1:] for place in found))
            body.kernel("op.check_dimension", Known(dimension), tensors, axes)


def _with_entry_named(executable: Executable, name: str) -> Executable:
    """A script may share its name with a kernel that it calls, which then gives way."""
    if executable.entry == name:
        return executable
    renames = {name: QUALIFIER + name, executable.entry: name}
    return replace(
        executable,
        functions=tuple(replace(f, name=renames.get(f.name, f.name)) for f in executable.functions),
        signatures={renames.get(key, key): value for key, value in executable.signatures.items()},
        entry=name,
    )
