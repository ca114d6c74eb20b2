"""`script`, and the executable that it makes."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, overload

from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.script.inputs import Inputs, read_inputs
from farcall_vm.script.outputs import Outputs, read_outputs, with_outputs
from farcall_vm.script.program import Program
from farcall_vm.script.source import NotDefinedYet


def _compile(
    function: FunctionType, inputs: Mapping[str, ValueSpec], outputs: Sequence[ValueSpec]
) -> Executable:
    # Nearly all that is made lives to the end, and for a long script the collector would spend a
    # third of the time in finding that out.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return with_outputs(Program(function, inputs).build(), outputs)
    finally:
        if was_enabled:
            gc.enable()


class _Waiting(Executable):
    """A script that names something defined further down. It is compiled when first used."""

    _waiting: tuple[FunctionType, Mapping[str, ValueSpec]] | None

    def __init__(
        self, function: FunctionType, inputs: Mapping[str, ValueSpec], outputs: Sequence[ValueSpec]
    ) -> None:
        vars(self).update(_waiting=(function, inputs), _outputs=outputs)

    def __getattribute__(self, name: str) -> Any:
        state = super().__getattribute__("__dict__")
        if name in _FIELDS and state["_waiting"]:
            function, inputs = state["_waiting"]
            built = _compile(function, inputs, state["_outputs"])
            state.update(vars(built), _waiting=None)
        return super().__getattribute__(name)


_FIELDS = frozenset(field.name for field in dataclasses.fields(Executable))


@overload
def script(
    function: Callable[..., Any], /, *, inputs: Inputs | None = None, outputs: Outputs | None = None
) -> Executable: ...
@overload
def script(
    *, inputs: Inputs | None = None, outputs: Outputs | None = None
) -> Callable[[Callable[..., Any]], Executable]: ...
def script(
    function: Callable[..., Any] | None = None,
    /,
    *,
    inputs: Inputs | None = None,
    outputs: Outputs | None = None,
) -> Any:
    """Compile a Python function to an executable. `__wrapped__` stays the plain function.

    `inputs` declares dtypes and shapes, by parameter name or position: {"x": "float32[batch, 3]"}.
    `outputs` names what it returns or yields: a list of names, or a dict of names and types.
    """
    if function is None:
        return functools.partial(script, inputs=inputs, outputs=outputs)
    if not isinstance(function, FunctionType):
        raise InvalidArgument(
            f"script takes a function made by def or lambda, not a {type(function).__name__}"
        )
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    specs = read_inputs(function.__name__, names, inputs)
    results = read_outputs(function.__name__, outputs)
    try:
        executable = _compile(function, specs, results)
    except NotDefinedYet:
        executable = _Waiting(function, specs, results)
    except InvalidExecutable as error:
        # The compiler's frames would bury the reason.
        raise InvalidExecutable(str(error)) from None
    vars(executable).update(
        {name: getattr(function, name) for name in ("__name__", "__doc__")}, __wrapped__=function
    )
    return executable
