"""Packed functions and compiled kernels, behind the one interface that translated code calls."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from farcall_vm.bytecode.executable import VMFuncInfo
from farcall_vm.bytecode.signature import Signature, bind
from farcall_vm.context import CallContext, Span
from farcall_vm.devices import Device
from farcall_vm.devices.access import frozen, is_writable
from farcall_vm.dtypes import Array
from farcall_vm.engines.base import DirectKernel, PreparedKernel
from farcall_vm.errors import ExecutionError
from farcall_vm.kernels.arguments import numeric_target
from farcall_vm.kernels.declaring import LibraryKernel
from farcall_vm.kernels.library.text import PRINT
from farcall_vm.kernels.registry import PackedFunction
from farcall_vm.machine.operations import describe, expect
from farcall_vm.objects import ADT, NDArray, is_instance
from farcall_vm.objects.nested import is_array

YIELD = "vm.yield"


@dataclass(frozen=True)
class Callee:
    """A packed function or a compiled kernel, as one machine calls it."""

    name: str
    call: Callable[..., Any]  # (context, *args)
    fill: Callable[[CallContext, list[Any], list[Array]], None]
    # The same without the context or any checks, where translated code may call them directly.
    bare_call: Callable[..., Any] | None = None
    bare_fill: Callable[..., Any] | None = None
    # A plugin is other people's Python: it may keep what it is given, or call the machine again.
    is_plugin: bool = False
    optional_inputs: bool = False
    # For a `bare_fill` that takes an engine's own tensors: `DirectKernel.share`.
    share: Callable[[Array], object] | None = None
    declared: LibraryKernel | None = None
    pauses: bool = False  # whether `Invoke` pauses its frames first

    def fills_directly(self, inputs: int, outputs: int) -> bool:
        return self.bare_fill is not None and _writes_only_outputs(self.bare_fill, inputs, outputs)


def _writes_only_outputs(fill: Callable[..., Any], inputs: int, outputs: int) -> bool:
    """A trusted function writes its last operands, whatever the instruction calls them."""
    if hasattr(fill, "nin") and hasattr(fill, "nout"):  # a ufunc, on any device
        return bool((fill.nin, fill.nout) == (inputs, outputs))
    return outputs > 0


def packed_kernel(name: str, packed: PackedFunction, device: Device) -> Callee:
    trusted = packed.trusted or isinstance(packed.fill, np.ufunc)
    bare_call, bare_fill = packed.call, packed.fill

    def call(context: CallContext, *args: Any) -> Any:
        return bare_call(*args)

    def fill(context: CallContext, inputs: list[Any], outputs: list[Array]) -> None:
        if not (trusted and _writes_only_outputs(bare_fill, len(inputs), len(outputs))):
            if hasattr(bare_fill, "nin") and hasattr(bare_fill, "nout"):
                raise ExecutionError(
                    f"{name} takes {bare_fill.nin} inputs and {bare_fill.nout} outputs, "
                    f"but got {len(inputs)} and {len(outputs)}"
                )
            inputs = [_guarded(tensor, device) for tensor in inputs]
        bare_fill(*inputs, *(map(numeric_target, outputs) if packed.trusted else outputs))

    if name == PRINT:
        return Callee(name, lambda context, *args: context.print(bare_call(*args)), fill)
    direct_fill = bare_fill if trusted else None
    return Callee(name, call, fill, bare_call, direct_fill, not trusted, declared=packed.declared)


def _guarded(tensor: Any, device: Device) -> Array:
    if isinstance(tensor, np.ndarray | np.generic):
        return frozen(np.asarray(tensor))
    return device.read_only(tensor)


def compiled_kernel(
    info: VMFuncInfo, signature: Signature | None, prepared: PreparedKernel
) -> Callee:
    specs = signature.inputs if signature else ()
    defaults = [
        (position, spec.default)
        for position, spec in enumerate(specs)
        if spec.has_default and spec.default is not None
    ]

    def checked(args: Sequence[Any]) -> list[Any]:
        if defaults:
            args = list(args)
            for position, default in defaults:
                if position < len(args) and args[position] is None:
                    args[position] = default
        return bind(info, signature, args)

    def call(context: CallContext, *args: Any) -> Any:
        return prepared.call(checked(args), context)

    def fill(context: CallContext, inputs: list[Any], outputs: list[Array]) -> None:
        # A library's kernel may count its outputs among its parameters.
        if len(inputs) + len(outputs) == info.num_args and not (signature and signature.outputs):
            inputs = checked(inputs + outputs)[: len(inputs)]
        else:
            inputs = checked(inputs)
        prepared.fill(inputs, outputs, context)

    kernel = Callee(info.name, call, fill, optional_inputs=True)
    if not defaults and isinstance(prepared, DirectKernel) and prepared.direct_fill:
        return replace(kernel, bare_fill=prepared.direct_fill, share=prepared.share)
    return kernel


def share_input(share: Callable[[Array], object], value: Any) -> object:
    """The operand for a kernel's `bare_fill`, or None if `invoke_packed` must see to it."""
    return share(value) if type(value) is np.ndarray or is_array(value) else None


def share_output(share: Callable[[Array], object], value: Any) -> object:
    return share(value) if is_array(value) and is_writable(value) and value.size else None


@contextmanager
def span(context: CallContext, kind: str, name: str) -> Iterator[None]:
    if context.announce is not None:
        context.announce(kind, name)
    start = time.perf_counter_ns()
    try:
        yield
    finally:  # The script may catch an error, and go on.
        if context.record is not None:
            context.record(Span(kind, name, start, time.perf_counter_ns()))


def timed_kernel(kernel: Callee, device: Device) -> Callee:
    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(context: CallContext, *args: Any) -> Any:
            with span(context, "kernel", kernel.name):
                result = function(context, *args)
                device.synchronize()
            return result

        return run

    return replace(
        kernel, call=timed(kernel.call), fill=timed(kernel.fill), bare_call=None, bare_fill=None
    )


def invoke_packed(
    leased: dict[int, tuple[Array, Array]],
    context: CallContext,
    kernel: Callee,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
) -> None:
    """`leased` has the `Lease.originals` of the calls in progress."""
    sources = _flatten(inputs, "an input", kernel.optional_inputs)
    targets = _flatten(outputs, "an output", False)
    if len(outputs) == 1 and targets and targets[0] is outputs[0] and targets[0].size == 0:
        return
    for position, tensor in enumerate(targets):
        if not (is_array(tensor) and is_writable(tensor)):
            if id(tensor) not in leased:
                raise ExecutionError(
                    f"output {position} of {kernel.name}, {describe(tensor)}, is read-only: "
                    "constants and arguments cannot be written, except remote tensors"
                )
            targets[position] = leased[id(tensor)][0]
    kernel.fill(context, sources, targets)


def _flatten(operands: Sequence[Any], role: str, allow_none: bool) -> list[Any]:
    tensors = []
    for operand in operands:
        if type(operand) is np.ndarray:
            tensors.append(operand)
            continue
        members: Sequence[Any] = (operand,)
        if is_instance(operand, ADT):
            members = operand.fields if isinstance(operand, ADT) else operand
        for member in members:
            if member is not None or not allow_none:
                expect(member, NDArray, role)
        tensors += members
    return tensors
