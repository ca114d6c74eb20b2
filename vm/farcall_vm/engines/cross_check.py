"""Holding a second engine to ONNX Runtime's answers, at a cost that is paid once."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from farcall_vm.context import CallContext
from farcall_vm.devices.base import Device
from farcall_vm.engines.base import EngineOptions
from farcall_vm.engines.cache import CacheEntry
from farcall_vm.engines.graphs.agreement import FULL_PRECISION, LOW_PRECISION, difference, varies
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.kernel import GraphKernel
from farcall_vm.engines.ort.cpu import CpuKernel
from farcall_vm.errors import ExecutionError, InvalidExecutable

# For each of some tensors: which axes are empty, and for an argument its `_trait`.
Form: TypeAlias = tuple[object, ...]

# After these, the least difference in rounding can become a whole step of eight bits.
_QUANTISERS = {"DynamicQuantizeLinear", "QuantizeLinear"}
_EXACT_IN_FLOAT32 = 2**24

log = logging.getLogger(__name__)


class Candidate(Protocol):
    """A graph on the engine that is to be checked."""

    graph: CheckedGraph
    engine: tuple[str, str]  # its name and version
    restored: bool  # whether it came from the cache

    def run(self, args: Sequence[Any], context: CallContext) -> list[Any]: ...

    def profiling(self) -> AbstractContextManager[None]: ...


class CrossCheckedKernel(GraphKernel):
    """A kernel whose first call of each form also runs on ONNX Runtime.

    Where the two agree, the cache remembers it. Where they do not, ONNX Runtime keeps that form.
    """

    def __init__(self, candidate: Candidate, device: Device, options: EngineOptions) -> None:
        super().__init__(candidate.graph)
        self._candidate, self._device, self._options = candidate, device, options
        exact = options.precision == "float32" and self.graph.operators.isdisjoint(_QUANTISERS)
        self._tolerance = FULL_PRECISION if exact else LOW_PRECISION
        # By the form of the arguments: the forms of results that have agreed, or how one differed.
        self._agreed: dict[Form, set[Form]] = {}
        self._differed: dict[Form, str] = {}
        # A verdict rests on one client's calls, so a confined worker can give it to no other.
        self._shares_verdicts = options.borrow is None
        # Opened now, so that the first call's timeout does not have to cover it.
        was_checked = candidate.restored and self._shares_verdicts
        self._reference = None if was_checked else self._open_reference()

    def profiling(self) -> AbstractContextManager[None]:
        return self._candidate.profiling()

    def run(self, args: Sequence[Any], context: CallContext) -> list[Any]:
        form = _form(args)
        if form not in self._differed:
            try:
                results = self._candidate.run(args, context)
            except ExecutionError as error:
                if form in self._agreed:
                    raise
                self._run_reference(args, context)  # The fault may be the caller's.
                problem: str | None = f"it fails: {error}"
            else:
                shapes = tuple([_empty_axes(result) for result in results])
                if shapes in self._agreed.get(form, ()):
                    return results
                if not (problem := self._check(form, shapes, args, results, context)):
                    return results
            self._differed[form] = f"{self._candidate.engine[0]} is wrong on this model: {problem}"
            log.warning("%r: %s; such calls now avoid it", self.graph.name, self._differed[form])
        if not isinstance(self._reference, CpuKernel):
            raise ExecutionError(f"{self._differed[form]}; and ONNX Runtime cannot load it")
        return self._reference.run(args, context)

    def _check(
        self, form: Form, shapes: Form, args: Sequence[Any], found: list[Any], context: CallContext
    ) -> str | None:
        """What differs, if anything does."""
        key = (*self._candidate.engine, "agreed", form, shapes)
        options = self._options if self._shares_verdicts else EngineOptions()
        entry = CacheEntry(self.graph, options, key)
        if not entry.read(lambda _: True):
            record, context.record = context.record, None
            try:
                if problem := self._compare(args, found, context) or self._try_noise(args, context):
                    return problem
            finally:
                context.record = record
            entry.read_or_build(lambda _: True, lambda _: True)
        self._agreed.setdefault(form, set()).add(shapes)
        if not self._differed:
            self._reference = None
        return None

    def _try_noise(self, args: Sequence[Any], context: CallContext) -> str | None:
        """A first call is often a warm-up on zeros or ones, which many mistakes leave unchanged."""
        random = np.random.default_rng(0)
        noisy = [_with_noise(arg, random) for arg in args]
        if any(new is not old for new, old in zip(noisy, args, strict=True)):
            with suppress(ExecutionError):
                return self._compare(noisy, self._candidate.run(noisy, context), context)
        return None

    def _compare(self, args: Sequence[Any], found: list[Any], context: CallContext) -> str | None:
        expected = self._run_reference(args, context)
        for at, spec in enumerate(self.graph.signature.outputs):
            ours, theirs = found[at], expected[at]
            if problem := difference(ours, theirs, self._tolerance):
                alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                if not (alike and self._is_random(at, args, context)):
                    return f"its output {spec.name!r:.200} {problem}"
        return None

    def _is_random(self, at: int, args: Sequence[Any], context: CallContext) -> bool:
        return self.keeps_state and varies(lambda _: self._run_reference(args, context)[at])

    def _run_reference(self, args: Sequence[Any], context: CallContext) -> list[Any]:
        if self._reference is None:
            self._reference = self._open_reference()
        return self._reference.run(args, context)

    def _open_reference(self) -> GraphKernel:
        # Where every load needs it, it is worth an entry in the cache.
        options = EngineOptions() if self._shares_verdicts else self._options
        try:
            return CpuKernel(self.graph, self._device, replace(options, precision="float32"))
        except InvalidExecutable:
            from farcall_vm.engines.graphs.evaluator import EvaluatedKernel

            return EvaluatedKernel(self.graph)


def _form(args: Sequence[Any]) -> Form:
    return tuple([(_empty_axes(arg), _trait(arg)) for arg in args if arg is not None])


def _trait(arg: Any) -> bool:
    """A single flag's value, or whether integers are too large to be computed in float32."""
    if arg.dtype.kind in "iu" and arg.itemsize > 2 and arg.size:
        return bool(arg.max() > _EXACT_IN_FLOAT32 or arg.min() < -_EXACT_IN_FLOAT32)
    return bool(arg.size == 1 and arg.dtype == bool and arg)


def _empty_axes(tensor: Any) -> tuple[bool, ...]:
    return tuple([not size for size in tensor.shape])


def _with_noise(arg: Any, random: np.random.Generator) -> Any:
    """Itself, unless its numbers are all alike, or hold a NaN."""
    if arg is None or arg.dtype.kind not in "fiu" or not arg.size:
        return arg
    low, high = arg.min(), arg.max()
    if arg.dtype.kind != "f":
        if low != high or arg.size == 1:
            return arg
        if arg.itemsize <= 2:  # Pixels or sound. Wider ones may be indices or sizes.
            return np.frombuffer(random.bytes(arg.nbytes), arg.dtype).reshape(arg.shape)
        return arg if low else random.integers(2, size=arg.shape, dtype=arg.dtype)
    if np.isnan(low) or low == high == 0:
        return np.asarray(random.uniform(-1, 1, arg.shape), arg.dtype)
    if low == high and arg.size > 1:
        return (low * random.uniform(0.5, 1, arg.shape)).astype(arg.dtype)
    return arg
