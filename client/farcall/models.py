"""Publishing, listing and removing models. Both kinds of interface rest on this."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeAlias

import numpy as np

from farcall.callees import AnyCallee, Callee, signatures_of
from farcall.client import (
    Client,
    Loadable,
    LoadedMachine,
    as_executable,
    check_seconds,
    load_request,
)
from farcall.transport.uploads import progress_bar
from farcall_protos.v1.models_pb2 import (
    Batching,
    ListModelsRequest,
    ModelSpec,
    ModelStatus,
    RemoveModelRequest,
)
from farcall_protos.v1.session_pb2 import Call, Loaded, ModelName
from farcall_protos.v1.values_pb2 import Values
from farcall_session.models.specs import check_name, check_spec
from farcall_vm.bytecode.signature import Signature
from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.target.messages import target_from_proto
from farcall_vm.target.target import Target, TargetLike
from farcall_vm.wire.values import encode_values

log = logging.getLogger(__name__)

Pad: TypeAlias = Mapping[str, tuple[int, Any]]


@dataclass(frozen=True, repr=False)
class ModelInfo:
    """A published model. `targets` and `signature` are known once it has loaded."""

    name: str
    version: int
    digest: str
    targets: tuple[Target, ...]
    signature: Signature | None  # of the default entry
    max_batch: int | None
    error: str | None  # why it could not be loaded after a restart, or has stopped batching
    published: datetime | None = None
    versions: tuple[int, ...] = ()  # those that are kept, this one included
    # From `publish` and `rollback`: how the options differ from the last served version's.
    changed_options: tuple[str, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        parts = [f"version {self.version}", *(f"on {target.kind}" for target in self.targets[:1])]
        parts += [f"max_batch={self.max_batch}"] if self.max_batch else []
        parts += [f"error={self.error!r}"] if self.error else []
        parts += [f"changed {change}" for change in self.changed_options]
        return f"<ModelInfo {self.name!r} {self.signature or '(...)'}: {', '.join(parts)}>"


def model_info(status: ModelStatus) -> ModelInfo:
    spec, loaded = status.spec, status.loaded
    return ModelInfo(
        name=spec.name,
        version=status.version,
        digest=spec.executable.digest,
        targets=tuple(map(target_from_proto, loaded.targets)),
        signature=signatures_of(loaded).get(loaded.entry),
        max_batch=spec.batching.max_batch or None,
        error=status.failure.message or status.batching_refused or None,
        published=datetime.fromtimestamp(status.published, UTC) if status.published else None,
        versions=tuple(kept.version for kept in status.kept) or (status.version,),
        changed_options=tuple(status.changed_options),
    )


class ModelTable(Callee):
    """Only a name, which each call looks up, so it follows the model as it is replaced."""

    def __init__(self, client: Client, name: str, version: int | None) -> None:
        super().__init__(client, Call(model=model_name(name, version), prints=True), _always_there)
        self.name = name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def _look_up(self, name: str, kind: Callable[..., AnyCallee]) -> AnyCallee:
        if not isinstance(name, str):
            raise InvalidArgument(f"a function's name is a string, not {name!r:.200}")
        template = self._with(Call(function=name))._template
        return kind(self._client, template, _always_there, None, self._timeout)


def _always_there() -> None:
    pass


def model_name(name: str, version: int | None) -> ModelName:
    number = 0 if version is None else _whole_number("version", version, range(1, 2**63))
    return ModelName(name=check_name(name), version=number)


def publish(
    client: Client,
    name: str,
    source: Loadable,
    target: TargetLike | Sequence[TargetLike] | None,
    precision: str,
    batching: Batching | None,
    progress: bool,
) -> ModelInfo:
    spec = ModelSpec(name=check_name(name), batching=batching)
    check_spec(spec)
    executable, connection = as_executable(source), client.connection
    spec.executable.CopyFrom(load_request(executable, target, precision))
    try:
        # Asking first means that a refusal comes before the upload.
        status = connection.manage_models("Publish", spec)
    except NotFound:
        with progress_bar(progress) as report:
            connection.upload(executable, report)
        status = connection.manage_models("Publish", spec)
    if status.changed_options:  # An option that was only forgotten must not go unnoticed.
        log.warning("%s has other options now: %s", name, "; ".join(status.changed_options))
    return model_info(status)


def rollback(client: Client, name: str, version: int | None) -> ModelInfo:
    return model_info(client.connection.manage_models("Rollback", model_name(name, version)))


def load_copy(client: Client, name: str) -> tuple[LoadedMachine, Loaded]:
    """Load a published model in the session's own worker, where it can be timed and profiled."""
    status = client.connection.manage_models("CopyModelToStore", model_name(name, None))
    machine = client.number_machine(load := status.spec.executable)
    return machine, client.ask(client.request(load=load), lambda reply, _: reply.loaded)


def list_models(client: Client) -> list[ModelInfo]:
    listing = client.connection.manage_models("ListModels", ListModelsRequest())
    return list(map(model_info, listing.models))


def remove_model(client: Client, name: str) -> None:
    client.connection.manage_models("RemoveModel", RemoveModelRequest(name=check_name(name)))


def batching_request(
    max_batch: int | None, max_delay: float, pad: Pad | None, independent: bool, inside: bool
) -> Batching | None:
    if max_batch is None and not (max_delay or pad or independent or inside):
        return None
    batching = Batching(
        max_delay=check_seconds("max_delay", max_delay),
        independent=bool(independent),
        inside=bool(inside),
    )
    if max_batch is not None:
        batching.max_batch = _whole_number("max_batch", max_batch, range(1, 2**32))
    for name, padding in pad.items() if isinstance(pad, Mapping) else [(None, pad)] if pad else ():
        match name, padding:
            case str(), [axis, value]:
                values = Values()
                encode_values([value.item() if isinstance(value, np.generic) else value], values)
                axis = _whole_number("a padded axis", axis, range(-63, 64))
                batching.pad.add(input=name, axis=axis, value=values.table[-1])
            case _:
                raise InvalidArgument(f"pad is {{input name: (axis, value)}}, not {pad!r:.200}")
    return batching


def _whole_number(name: str, value: Any, allowed: range) -> int:
    if isinstance(value, bool) or not (
        hasattr(value, "__index__") and operator.index(value) in allowed
    ):
        span = f"from {allowed.start} to {allowed.stop - 1}"
        raise InvalidArgument(f"{name} is a whole number {span}, but {value!r:.80} came")
    return operator.index(value)
