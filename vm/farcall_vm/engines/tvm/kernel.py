"""Calling one function of a TVM library."""

import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tvm_ffi

from farcall_vm.context import CallContext
from farcall_vm.devices.access import frozen, is_writable, on_host
from farcall_vm.devices.base import Device
from farcall_vm.dtypes import Array, dtype_name
from farcall_vm.engines.tvm.library import Library
from farcall_vm.engines.tvm.tensors import unwrap, wrap
from farcall_vm.errors import (
    Error,
    ExecutionError,
    InvalidArgument,
    InvalidExecutable,
    ResourceExhausted,
)
from farcall_vm.objects.nested import is_array
from farcall_vm.objects.values import ShapeTuple

_BIG_CORES = 1  # TVM's default choice of cores
_pool = threading.local()  # TVM keeps a pool of threads for each thread that calls it


def prepare(
    library: Library, symbol: str, device: Device, *, keep_gil: bool
) -> "KernelFunction | RelaxFunction":
    if symbol not in library.contents.functions:
        raise InvalidExecutable(f"the library has no function {symbol!r:.120}")
    kind = RelaxFunction if library.contents.is_relax else KernelFunction
    prepared = kind(library, symbol, device)
    # Dropping and taking the GIL costs as much as all the rest of a small kernel's call.
    prepared.function.release_gil = not keep_gil
    return prepared


class _Function:
    def __init__(self, library: Library, name: str, device: Device) -> None:
        self.function = library.module[name]
        self.name = name
        self._library = library
        self._device = device
        parameters = library.contents.functions[name] or ()
        self._labels = {at: repr(each.spec.name) for at, each in enumerate(parameters)}
        self._takes = {at: each.takes for at, each in enumerate(parameters) if each.takes}
        self._bounds = {at: each.bounds for at, each in enumerate(parameters) if each.bounds}
        _use_threads(device.threads)

    def share(self, array: Array) -> Any:
        """A TVM tensor on the array's own memory, or None if that would take a copy."""
        device = self._device
        is_here = isinstance(array, np.ndarray) if device.xp is np else device.holds(array)
        return wrap(array) if is_here else None

    def repeater(self, args: Sequence[Any]) -> Callable[[], object]:
        converted = [self._to_tvm(value, []) for value in self._normalised(args)]
        # Left to TVM, a list would be converted in every run.
        values = [tvm_ffi.convert(v) if isinstance(v, list) else v for v in converted]
        function, lock = self.function, self._library.lock

        def run() -> None:
            try:
                with lock:
                    function(*values)
            except Exception as error:
                raise _failure(error) from None

        return run

    def _normalised(self, args: Sequence[Any]) -> list[Any]:
        values = list(args)
        for position, wanted in self._takes.items():
            value: Any = values[position] if position < len(values) else None
            if isinstance(value, np.generic) or is_array(value):
                if wanted == "number" and value.size == 1:
                    value = values[position] = value.item()
                elif wanted == "shape" and value.ndim == 1:
                    value = value.tolist()
            bounds = self._bounds.get(position)
            if bounds and type(value) is int and value not in bounds:
                allowed = f"from {bounds[0]} to {bounds[-1]}"
                raise InvalidArgument(f"{self.name}: {self._labels[position]} must be {allowed}")
            if wanted == "shape" and isinstance(value, tuple | list):
                with suppress(TypeError):  # TVM then says what it wanted.
                    values[position] = ShapeTuple([operator.index(on_host(n)) for n in value])
        return values

    def _to_tvm(self, value: Any, lent: list[Any]) -> Any:
        """`lent` collects the tensors that TVM is given."""
        if type(value) is np.ndarray or is_array(value) or isinstance(value, np.generic):
            array = np.asarray(value) if isinstance(value, np.generic) else value
            tensor = self.share(array)
            lent.append(wrap(self._device.copy_in(array)) if tensor is None else tensor)
            return lent[-1]
        if isinstance(value, ShapeTuple):
            return tvm_ffi.Shape(value)
        if isinstance(value, tuple | list):
            return [self._to_tvm(member, lent) for member in value]
        return value

    def _from_tvm(self, value: Any, lent: list[Any]) -> Any:
        if isinstance(value, tvm_ffi.core.Tensor):
            array, start = unwrap(value, self._device), value.data_ptr()
            # A view of an argument would change when that is next written.
            if any(0 <= start - given.data_ptr() < _byte_size(given) for given in lent):
                return array.copy()
            return frozen(array)  # It may be one of the library's constants.
        if isinstance(value, tvm_ffi.Shape):
            return ShapeTuple(value)
        if isinstance(value, tvm_ffi.Array):
            return tuple([self._from_tvm(member, lent) for member in value])
        return str(value) if isinstance(value, str) else value

    def _run(self, args: Sequence[Any], context: CallContext) -> Any:
        """Nothing can interrupt native code. A server ends the worker if it runs on too long."""
        context.check()
        _use_threads(self._device.threads)
        try:
            result = self.function(*args)
        except Exception as error:
            raise _failure(error) from None
        context.check()
        return result


class KernelFunction(_Function):
    """A TIR function. It writes to some of its arguments, and nothing says which."""

    @property
    def direct_fill(self) -> Any:
        return None if self._takes else self.function

    def call(self, args: Sequence[Any], context: CallContext) -> Any:
        return self._call(args, 0, context)

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any], context: CallContext) -> None:
        self._call([*inputs, *outputs], len(inputs), context)

    def _call(self, args: Sequence[Any], known_inputs: int, context: CallContext) -> Any:
        """An argument that cannot be written in place goes as a copy, which shows any write."""
        values = self._normalised(args)
        copies: list[tuple[int, Array, Array]] = []
        lent: list[Any] = []
        for position, value in enumerate(values):
            if position < known_inputs or not is_array(value):
                values[position] = self._to_tvm(value, lent)
                continue
            tensor = self.share(value) if is_writable(value) else None
            if tensor is None:
                copies.append((position, value, self._device.copy_in(value)))
                tensor = wrap(copies[-1][2])
            values[position] = tensor
        result = self._run(values, context)
        for position, original, copy in copies:
            self._write_back(position, original, copy)
        return None if result is None else self._from_tvm(result, lent)

    def _write_back(self, position: int, original: Array, copy: Array) -> None:
        if not (isinstance(original, np.ndarray) or self._device.holds(original)):
            original = frozen(on_host(original))  # It lies on another GPU.
        if isinstance(original, np.ndarray):
            copy = self._device.to_host(copy)
        if is_writable(original):
            original[...] = copy
        elif not _same_bits(original, copy):
            raise InvalidArgument(
                f"{self.name} writes to its argument {self._labels.get(position, position)}, "
                "which is read-only here; pass a tensor from session.empty or session.put"
            )


class RelaxFunction(_Function):
    """A function of a Relax executable, which allocates and returns its results."""

    def call(self, args: Sequence[Any], context: CallContext) -> Any:
        lent: list[Any] = []
        values = [self._to_tvm(value, lent) for value in self._normalised(args)]
        with self._library.lock:
            shapes = tuple([v if isinstance(v, tuple | int) else None for v in values])
            self._library.note_shapes((shapes, *[tensor.shape for tensor in lent]))
            result = self._run(values, context)
        return self._from_tvm(result, lent)

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any], context: CallContext) -> None:
        result = self.call(inputs, context)
        results = result if type(result) is tuple else (result,)
        found, wanted = (", ".join(map(_describe, values)) for values in (results, outputs))
        if found != wanted:
            raise InvalidArgument(f"{self.name} gives {found}, which cannot fill {wanted}")
        for value, output in zip(results, outputs, strict=True):
            output[...] = value


def _use_threads(count: int) -> None:
    if getattr(_pool, "threads", None) != count:
        tvm_ffi.get_global_func("runtime.config_threadpool")(_BIG_CORES, count)
        _pool.threads = count


def _byte_size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.dtype.itemsize)


def _same_bits(original: Array, copy: Array) -> bool:
    """Not `==`, to which a NaN differs from itself."""
    bits = np.dtype(f"u{min(copy.itemsize, 8)}")
    dense = original.astype(copy.dtype, order="C", copy=False)
    return bool((dense.reshape(-1).view(bits) == copy.reshape(-1).view(bits)).all())


def _describe(value: Any) -> str:
    if is_array(value):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"a {type(value).__name__}"


def _failure(error: Exception) -> Error:
    message = " ".join(str(error).split())
    if isinstance(error, MemoryError) or "bad_alloc" in message or "out of memory" in message:
        return ResourceExhausted(f"out of memory: {message}")
    about_argument = "when calling:" in message or "loc=param" in message
    return (InvalidArgument if about_argument else ExecutionError)(message)
