"""Compiles a script and every function that it reaches into one executable."""

import ast
import inspect
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.signature import NO_DEFAULT, Signature, ValueSpec
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.kernels.registry import QUALIFIER
from farcall_vm.script import (
    checks,
    constants,
    exceptions,
    generators,
    linking,
    refusals,
    statements,
)
from farcall_vm.script.body import Body, Slot
from farcall_vm.script.captures import is_literal, is_storable
from farcall_vm.script.catalogue import Catalogue
from farcall_vm.script.dispatch import Dispatcher, flatten
from farcall_vm.script.flow import find_blocks
from farcall_vm.script.ir import Function, Known, Label, Operand, Variable
from farcall_vm.script.lowering import lower
from farcall_vm.script.scopes import (
    Definition,
    bound_names,
    is_generator,
    local_names,
    only_delegates_to,
    own_nodes,
    parameters_of,
    statements_of,
)
from farcall_vm.script.source import Refusal, Source, find_source

_LEFT_OUT = Known(ABSENT)


class Program:
    """`learnt` has what an earlier try found out, too late to act on it."""

    def __init__(
        self, root: FunctionType, inputs: Mapping[str, ValueSpec], learnt: Set[object] = frozenset()
    ) -> None:
        self.builder = Builder()
        self.catalogue = Catalogue(root)
        self.dispatcher = Dispatcher(self.catalogue)
        self.learnt = learnt
        self.load = constants.load
        self.may_stop = False  # whether anything raises StopIteration
        self._news: set[object] = set()
        self._root, self._inputs = root, inputs
        self._functions: list[Function] = []
        self._bodies: dict[Function, Body] = {}
        self._pending: deque[Callable[[], None]] = deque()
        self._failed: set[object] = set()  # the calls into libraries that have been refused
        self._keys = itertools.count()
        # By id, with the object itself so that the id stays its own.
        self._compiled: dict[object, tuple[object, Function]] = {}
        self._constants: dict[object, tuple[object, int]] = {}
        self._first_arrays: dict[int, object] = {}
        self._is_decorated = bool(getattr(find_source(root).definition, "decorator_list", ()))
        self._entry = self._python_function(root, inputs, streams=True)

    def build(self) -> Executable:
        while self._pending or self.dispatcher.advance():
            if self._pending:
                self._pending.popleft()()
        if self.may_stop and any(f.is_generator and not f.entered for f in self._functions):
            self.learn("stops")
        if not self._news <= self.learnt:
            return Program(self._root, self._inputs, self._news | {*self.learnt}).build()
        self.dispatcher.finish()
        refusals.check_results(self._bodies[self._entry])
        guesses: dict[Function, list[list[set[Function]]]] = {f: [] for f in self._bodies}
        for function, body in self._bodies.items():
            refusals.check_keys(body)
            function.ops = flatten(body.prologue + function.ops, function.needs, guesses[function])
            exceptions.guard(body)
        blocks = {function: find_blocks(function) for function in self._bodies}
        checks.insert(self._entry, self._bodies, blocks)
        if fatal := refusals.fatal(self._entry, self._functions, guesses):
            raise refusals.report(fatal)
        for function, body in self._bodies.items():
            if function.refusals:  # It is a method that the script may never need.
                function.ops = []
                body.kernel("op.refuse", Known(str(refusals.shown(function, function.refusals[0]))))
                body.emit("stop")
            elif function.resumer:
                generators.split(body, blocks[function])
                blocks[function.resumer] = find_blocks(function.resumer)
            if function.refusals or function.resumer:
                blocks[function] = find_blocks(function)
        for function in self._functions:
            lower(self.builder, function, blocks.get(function, []))
        return _with_entry_named(self.builder.build(self._entry.index), self._entry.name)

    def learn(self, fact: object) -> None:
        self._news.add(fact)

    def new_key(self) -> str:
        """For a kind of record of the compiler's own, apart from those of any linked script."""
        code = self._root.__code__
        origin = f"{code.co_filename} {code.co_qualname} {code.co_firstlineno}"
        return f"{zlib.crc32(origin.encode(errors='replace')):08x}.{next(self._keys)}"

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

    def function_for(self, body: Body, callee: Any, *, streams: bool = False) -> Function:
        """The compiled form of a function, a captured object's method, or an executable.

        A generator `streams` to the script's caller, or else gives a value to loop over.
        """
        parts = (callee.__func__, callee.__self__) if isinstance(callee, MethodType) else (callee,)
        key = streams, *map(id, parts)
        if key not in self._compiled:
            if not isinstance(callee, Executable):
                function = self._python_function(callee, None, streams, body)
            elif waiting := linking.waiting_source(callee):
                function = self._python_function(*waiting, streams, body)
            elif entry_yields(callee) and not streams:
                function = self._python_function(*_source_of(body, callee), streams, body)
            else:
                function = self._linked(body, callee)
            self._compiled[key] = callee, function
        return self._compiled[key][1]

    def declare_nested(self, body: Body, definition: Definition, streams: bool = False) -> Function:
        name = f"{body.function.name}.{getattr(definition, 'name', 'lambda')}"
        parameters = _with_defaults(parameters_of(definition), lambda _: _LEFT_OUT)
        function = self._declare(name, parameters, is_generator(definition), streams)
        function.entered = body.function.entered
        return function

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

    def _declare(
        self, name: str, parameters: inspect.Signature, generator: bool, streams: bool = True
    ) -> Function:
        specs = [
            ValueSpec(
                {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "") + p.name,  # type: ignore[call-overload]
                "map" if p.kind is p.VAR_KEYWORD else "any",
                default=p.default.value if _has_default(p) else NO_DEFAULT,
            )
            for p in parameters.parameters.values()
        ]
        function = Function(name, self.builder.declare(name, renamable=True), parameters, generator)
        function.signature, function.register_count = Signature(tuple(specs)), len(specs)
        self._functions.append(function)
        if generator and not streams:
            record = inspect.signature(lambda generator: 0)
            function.resumer = self._declare(f"{name}.next", record, False)
            function.key = self.new_key()
        return function

    def _python_function(
        self,
        callee: Any,
        inputs: Mapping[str, ValueSpec] | None,
        streams: bool,
        caller: Body | None = None,
    ) -> Function:
        """With `inputs` it is a script, whose caller's arrays must stay as they are."""
        python: FunctionType = getattr(callee, "__func__", callee)
        entered = None
        if caller and self.catalogue.is_library(python):
            here = caller.source.line(caller.line), python.__qualname__.rstrip("_")
            entered = caller.function.entered or here
        try:
            source = find_source(python)
        except Refusal as refusal:
            if caller is None:
                raise
            caller.refuse(f"a script cannot call {python.__qualname__}: {refusal.reason}")
        self.catalogue.survey(python)
        definition = source.definition
        parameters = parameters_of(definition)
        optional = [p.name for p in parameters.parameters.values() if _has_default(p)]
        values = [*(python.__defaults__ or ()), *(python.__kwdefaults__ or {}).values()]
        if len(optional) != len(values):
            raise Refusal(source.line(definition.lineno), "the defaults differ from the source")
        defaults = {
            n: Known(v, f"the default of {n}") for n, v in zip(optional, values, strict=True)
        }
        # The caller passes a default that a signature can show, and the function makes the others.
        shown = is_literal if inputs is None else is_storable
        made = {name: known for name, known in defaults.items() if not shown(known.value)}
        parameters = _with_defaults(parameters, lambda n: _LEFT_OUT if n in made else defaults[n])
        name = getattr(definition, "name", "lambda" if self._functions else "main")
        if caller and python.__qualname__.split(".")[-2:][0] not in ("<locals>", python.__name__):
            name = ".".join(python.__qualname__.split(".")[-2:])
        given: dict[str, Known] = {}
        if isinstance(callee, MethodType):  # Its object's attributes are read while compiling.
            first, *others = parameters.parameters.values()
            if first.kind > first.POSITIONAL_OR_KEYWORD:
                raise Refusal(source.line(definition.lineno), "name this method's `self`")
            given, parameters = (
                {first.name: Known(callee.__self__, first.name)},
                inspect.Signature(others),
            )
        function = self._declare(name, parameters, is_generator(definition), streams)
        function.entered = entered
        specs = function.signature.inputs
        if inputs:
            specs = tuple(replace(inputs.get(s.name, s), default=s.default) for s in specs)
            function.signature = Signature(specs)
        self._pending.append(
            lambda: self._compile(function, source, definition, (), made, given, inputs is not None)
        )
        return function

    def _linked(self, caller: Body, executable: Executable) -> Function:
        """A function that calls the executable's default entry."""
        info, specs = linking.entry_of(caller, executable)
        function = self._declare(f"call.{info.name}", inspect.Signature(), entry_yields(executable))
        function.signature = Signature(tuple(ValueSpec(s.name, default=s.default) for s in specs))
        function.register_count, function.is_link = len(specs), True
        body = self._bodies[function] = Body(self, function, caller.source, ())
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
        given: Mapping[str, Known] = {},
        is_script: bool = False,
    ) -> None:
        nodes = statements_of(definition)
        body = self._bodies[function] = Body(self, function, source, nodes)
        body.line = definition.lineno
        if function.entered is None or function.entered not in self._failed:
            try:
                with body.recovering():
                    self._start(body, definition, cells, defaults, given, is_script)
                    if function.is_generator and not function.entered and "stops" in self.learnt:
                        exceptions.without_stopping(body, nodes)
                    else:
                        statements.run(body, nodes)
            except RecursionError:
                reason = "this is nested too deeply, or contains itself"
                function.refusals.append(Refusal(source.line(body.line), reason))
                function.ops, body.prologue, body.handler = [], [], None
        else:  # One refusal says enough, and the rest of the library may be large.
            function.refusals.append(Refusal(source.line(body.line), "part of it is refused"))
        if function.refusals:
            self._failed.add(function.entered)
        body.emit("return", [Known(None)])

    def _start(
        self,
        body: Body,
        definition: Definition,
        cells: Sequence[Variable],
        defaults: Mapping[str, Operand],
        given: Mapping[str, Known],
        is_script: bool,
    ) -> None:
        function = body.function
        if definition.args.vararg and is_script:
            with body.recovering():
                body.refuse(f"a script cannot take *{definition.args.vararg.arg}; take one tuple")
        body.slots.update({cell.name: Slot(cell, register) for register, cell in enumerate(cells)})
        if is_script and function.resumer:
            linking.accept_inputs(body)
        if is_script:
            linking.check_dimensions(body)
        for register, name in enumerate(function.parameters.parameters, function.leading):
            if is_script:
                body.emit("own", [register], (False, False), dst=register, about="all")
            if name in defaults:
                present = Label()
                body.leave_if(body.kernel("op.is_absent", register), present, equals=False)
                with body.recovering():
                    body.move(defaults[name], register)
                body.place(present)
            body.declare(name, register)
        self._declare_locals(body, definition, given)

    def _declare_locals(
        self, body: Body, definition: Definition, given: Mapping[str, Known]
    ) -> None:
        nodes, counts = statements_of(definition), local_names(definition)
        for name in sorted(counts.keys() - body.function.parameters.parameters.keys()):
            body.declare(name)
        for name, known in given.items():
            if counts[name] == 1:
                body.slots[name].variable.alias = known
            else:
                body.write(name, known)
        body.sole_bindings = {
            node
            for node in nodes
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.Import | ast.ImportFrom)
            and all(counts[name] == 1 for name in bound_names([node]))
        }
        for node in own_nodes(nodes):
            if not isinstance(node, ast.FunctionDef) or node.decorator_list:
                continue
            if counts[node.name] == 1:
                is_stream = body.function.is_generator and not body.function.resumer
                streams = is_stream and only_delegates_to(definition, node)
                body.slots[node.name].variable.function = self.declare_nested(body, node, streams)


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


def _source_of(body: Body, script: Executable) -> tuple[FunctionType, dict[str, ValueSpec]]:
    """Its bytecode yields only to a caller, so a script that is looped over is compiled again."""
    function, signature = getattr(script, "__wrapped__", None), script.signatures.get(script.entry)
    if function and signature:
        inputs = {spec.name: spec for spec in signature.inputs}
        again = Program(function, inputs).build()
        if replace(again, signatures=script.signatures).digest == script.digest:
            return function, inputs
    body.refuse(
        f"{script.entry} can only be called with `yield from`, since its source is not at hand, "
        "or what it captures has changed"
    )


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
