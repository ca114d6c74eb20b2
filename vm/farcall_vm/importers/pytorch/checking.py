"""Refusing an export that does not compute what its module does."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from farcall_vm.bytecode.executable import Executable
from farcall_vm.dtypes import Array
from farcall_vm.engines.graphs.agreement import FULL_PRECISION, LOW_PRECISION, difference, varies
from farcall_vm.errors import Error, InvalidExecutable
from farcall_vm.importers.dlpack import from_dlpack
from farcall_vm.importers.pytorch.forward import FlatForward, Output, copied
from farcall_vm.importers.pytorch.sizes import resized
from farcall_vm.importers.pytorch.state import Snapshot, same_tensor
from farcall_vm.importers.pytorch.trials import fresh


def refuse_written_state(forward: FlatForward, program: Any) -> None:
    """A buffer or parameter that a call writes would be a constant in the executable."""
    signature = program.graph_signature
    written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    sources = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}
    needed, read = set(signature.user_outputs), []
    for node in reversed(program.graph.nodes):
        if node.name in needed:
            needed.update(source.name for source in node.all_input_nodes)
            if sources.get(node.name) in written:
                read.append(sources[node.name].removeprefix("module."))
    if read:
        raise keeps_state(forward, read)


def check_export(forward: FlatForward, program: Any, executable: Executable) -> None:
    random = torch.Generator().manual_seed(0)
    examples = [item.example for item in forward.inputs]
    check = _Check(forward, executable)
    with torch.no_grad():
        for inputs in [fresh(x, random) for x in examples], examples:
            if (expected := check.run_module(inputs)) is not None:
                break
        else:
            raise InvalidExecutable(f"{forward.name} accepts its example only some of the time")
        check.refuse_drift(inputs, expected)
        try:
            check.compare(inputs, expected, check.run_export(inputs))
        except _Unloadable as error:
            # It may be meant for a GPU, whose engine has more operators and types.
            warnings.warn(f"the export of {forward.name} is unchecked: {error}", stacklevel=4)
            return
        for trial in [examples, *resized(forward, program, executable.signatures["main"])]:
            check.try_if_both_run([fresh(x, random) for x in trial])


class _Unloadable(Exception):
    """This machine's engine cannot load the export."""


class _Check:
    """Runs of a module and of its export, side by side."""

    def __init__(self, forward: FlatForward, executable: Executable) -> None:
        self._forward, self._executable = forward, executable
        self._start = Snapshot(forward.module)

    def run_module(self, inputs: Sequence[Any], seed: int = 0) -> list[Output] | None:
        """None if it rejects the inputs."""
        torch.default_generator.manual_seed(seed)
        try:
            outputs = self._forward(copied(inputs))
        except Exception:
            return None
        # A result may be the very tensor that the next call writes.
        return [Output(name, *copied([tensor])) for name, tensor in outputs]

    def run_export(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            results = self._executable(*inputs)
        except InvalidExecutable as error:
            raise _Unloadable(error) from None
        except Error as error:
            raise self._differs(f"it fails where the module does not: {error}") from None
        return results if isinstance(results, tuple) else [results]

    def refuse_drift(self, inputs: Sequence[Any], first: list[Output]) -> None:
        """Even the least, since it adds up over many calls."""
        before = Snapshot(self._forward.module)
        second = self.run_module(inputs) or []
        if not (changed := before.changed()):
            return
        # A count of calls may matter only once it is large, as at the end of a warm-up.
        with before.much_later():
            late = self.run_module(inputs) or []
        for a, b in [*zip(first, second, strict=False), *zip(first, late, strict=False)]:
            if not (a.tensor is b.tensor or same_tensor(a.tensor, b.tensor)):
                raise keeps_state(self._forward, changed)

    def try_if_both_run(self, inputs: Sequence[Any]) -> None:
        """A size that either one refuses gives no wrong answer."""
        if (expected := self.run_module(inputs)) is not None:
            try:
                found = self.run_export(inputs)
            except InvalidExecutable:
                return
            self.compare(inputs, expected, found, squeezed=True)

    def compare(
        self,
        inputs: Sequence[Any],
        expected: list[Output],
        found: Sequence[Any],
        squeezed: bool = False,
    ) -> None:
        """`squeezed` overlooks axes of one, which a module's `squeeze()` drops only at size 1."""
        if len(found) != len(expected):
            raise self._differs(f"it gives {len(found)} results, not {len(expected)}")
        for at, ((name, tensor), ours) in enumerate(zip(expected, found, strict=True)):
            if tensor is None or ours is None:
                problem = None if tensor is ours else "is None in only one of them"
            else:
                theirs = from_dlpack(tensor)
                if squeezed:
                    ours, theirs = ours.squeeze(), theirs.squeeze()
                # A GPU multiplies in TF32 unless told not to.
                problem = difference(
                    ours, theirs, FULL_PRECISION if tensor.is_cpu else LOW_PRECISION
                )
                alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                if problem and alike and self._both_draw(inputs, at):
                    continue
            if problem:
                shapes = ", ".join(str(x if type(x) is int else list(x.shape)) for x in inputs)
                result = f"result {at if name is None else repr(name)}"
                raise self._differs(f"on inputs of shapes {shapes}, its {result} {problem}")

    def _both_draw(self, inputs: Sequence[Any], at: int) -> bool:
        """Whether that result is random in both, and so cannot be compared."""

        def draw(seed: int) -> Array | None:
            outputs = self.run_module(inputs, seed)
            return from_dlpack(outputs[at].tensor) if outputs else None

        return varies(lambda _: self.run_export(inputs)[at]) and varies(draw)

    def _differs(self, how: str) -> InvalidExecutable:
        changed = self._start.changed()
        state = f"; the module changes {_listed(changed)} when called" if changed else ""
        return InvalidExecutable(
            f"PyTorch's export of {self._forward.name} differs from the module: {how}{state}. "
            "To take it as it is, pass check=False"
        )


def keeps_state(forward: FlatForward, names: Iterable[str]) -> InvalidExecutable:
    return InvalidExecutable(
        f"{forward.name} changes {_listed(names)} when it is called, but an executable keeps no "
        "state between calls; make the state an argument and a result of forward"
    )


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(f'self.{name}' for name in names):.200}"
