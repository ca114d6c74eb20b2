"""Loads a published model, and finds out how its calls can be joined."""

from collections.abc import Callable
from dataclasses import dataclass

from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_protos.v1.session_pb2 import Load
from farcall_session.models.batcher import Batcher, CannotCheck
from farcall_session.models.joining import Joiner
from farcall_session.models.side_by_side import SideBySide
from farcall_session.models.specs import PAD_INSIDE
from farcall_session.models.spot_check import spot_check
from farcall_session.workspace import Workspace
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.context import CallContext
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine


@dataclass
class LoadedModel:
    """A model's machine, with a `batcher` for whole calls, or what runs them `side_by_side`."""

    machine: VirtualMachine
    batcher: Batcher | None = None
    side_by_side: SideBySide | None = None
    batching_refused: str = ""


def load_model(
    workspace: Workspace,
    spec: ModelSpec,
    context: CallContext,
    is_crowded: Callable[[], bool],
    *,
    was_served: bool,
) -> LoadedModel:
    """A model that `was_served` runs its calls alone where a new one would be refused."""
    batching = spec.batching

    def runs_side_by_side(executable: Executable) -> bool:
        has_entry = executable.entry in executable.function_indexes
        return batching.inside or (has_entry and entry_yields(executable))

    load = Load.FromString(spec.executable.SerializeToString())
    load.machine = 0  # which is what a call that names a model leaves it at
    machine = workspace.load(load, runs_side_by_side)
    options = {
        "low_precision": load.precision not in ("", "float32"),
        "independent": batching.independent,
    }
    if runs_side_by_side(machine.executable):
        if machine.has_plugins and not batching.max_batch:
            # A plugin may keep state, and a paused call may run again if its worker dies.
            return LoadedModel(machine)
        side_by_side = SideBySide(is_crowded, has_plugins=machine.has_plugins)
        if batching.max_batch:
            side_by_side.start_joining(machine, context, **options)
        if batching.pad:
            side_by_side.add_reason(f"pad does nothing for a generator: {PAD_INSIDE}")
        is_needed = machine.models or batching.inside
        return LoadedModel(machine, None, side_by_side if is_needed else None, side_by_side.reasons)
    if not spec.HasField("batching"):
        return LoadedModel(machine)
    joiner = Joiner(machine.executable, machine.executable.entry, batching.pad)
    batcher = Batcher(machine, joiner, **options)
    try:
        spot_check(batcher, context)
    except InvalidArgument as refusal:
        if not (was_served or isinstance(refusal, CannotCheck)):
            raise
        return LoadedModel(machine, batching_refused=str(refusal))
    return LoadedModel(machine, batcher)
