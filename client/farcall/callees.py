"""Functions on a device, apart from how their results are awaited."""

import copy
import operator
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from farcall.client import Client, LoadedMachine, check_seconds
from farcall.handles import Held
from farcall.transport.pending import Pending, Repeat
from farcall_protos.v1.session_pb2 import Call, Loaded
from farcall_session.holes import kinds_of
from farcall_vm.bytecode.executable import FuncKind
from farcall_vm.bytecode.signature import Signature
from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.formats.messages import info_from_proto, signature_from_proto
from farcall_vm.kernels.library.text import PRINT
from farcall_vm.target.messages import target_from_proto


class Callee:
    """A function, and the options that its calls are made with."""

    def __init__(
        self,
        client: Client,
        template: Call,
        check: Callable[[], object],
        signature: Signature | None = None,
        timeout: float | None = None,
    ) -> None:
        self._signature = signature
        self._client = client
        self._template = template
        # Raises once the function has been freed, and keeps it alive until then.
        self._check = check
        self._timeout = timeout
        self._key: Hashable = None  # all that its requests have in common, once it is called

    @property
    def signature(self) -> Signature | None:
        """A published model's is asked for each time, since it may have been replaced."""
        if not self._template.HasField("model"):
            return self._signature
        loaded = self._client.model_status(self._template.model).loaded
        return signatures_of(loaded).get(self._template.function or loaded.entry)

    def options(
        self, *, keep: bool | Sequence[bool] | None = None, timeout: float | None = None
    ) -> Self:
        """The same function with other options.

        `keep` leaves the result on the device and gives a handle: one flag, or one per result.
        `timeout` is in seconds, and covers the transfer and the wait in the queue.
        """
        changed = self._with(Call())
        if isinstance(keep, bool | np.bool_):
            changed._template.ClearField("keep")
            if keep:
                changed._template.keep.SetInParent()
        elif keep is not None:
            if not (isinstance(keep, list | tuple) and keep and set(keep) <= {True, False}):
                raise InvalidArgument(f"keep is one flag or one per result, not {keep!r:.80}")
            changed._template.keep.CopyFrom(Call.Keep(fields=map(bool, keep)))
        if timeout is not None:
            changed._timeout = check_seconds("timeout", timeout)
        return changed

    def _with(self, changes: Call) -> Self:
        changed = copy.copy(self)
        changed._key, changed._template = None, Call()
        changed._template.CopyFrom(self._template)
        changed._template.MergeFrom(changes)
        return changed

    def _request(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Pending:
        self._check()
        return self._client.call(self._template, self._timeout, args, kwargs)

    def _plain_request(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Pending:
        """Like `_request`. A call that repeats another's dtypes and shapes reuses its encoding."""
        values, client = (*args, *kwargs.values()) if kwargs else args, self._client
        if (kinds := kinds_of(values)) is None:
            values = [each.reference(client) if isinstance(each, Held) else each for each in values]
            kinds = kinds_of(values)
        if kinds is None or not client.connection.takes_repeats:
            return self._request(args, kwargs)
        if self._key is None:
            self._key = self._template.SerializeToString(), self._timeout
        key = self._key, kinds, *kwargs
        if (layout := client.layouts.by_key.get(key)) is None:
            pending = self._request(args, kwargs)
            client.layouts.learn(key, kinds, pending.frame)
            return pending
        self._check()
        pending = Repeat(layout, values)
        if self._timeout is not None:
            pending.deadline = time.monotonic() + self._timeout
        return pending


AnyCallee = TypeVar("AnyCallee", bound=Callee)


class FunctionTable(Callee):
    """A loaded executable. As a function, it is its default entry."""

    def __init__(self, client: Client, machine: LoadedMachine, loaded: Loaded) -> None:
        self.entry = loaded.entry
        self.targets = tuple(map(target_from_proto, loaded.targets))
        self.functions = tuple(info_from_proto(function.info) for function in loaded.functions)
        self._signatures = signatures_of(loaded)
        self._machine = machine
        template = Call(machine=machine.number, prints=PRINT in self._signatures)
        super().__init__(client, template, machine.check, self._signatures.get(self.entry))

    def close(self) -> None:
        """Unload the executable. Calls already made still finish."""
        self._machine.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __contains__(self, name: str) -> bool:
        return name in self._signatures

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.entry!r} on {self.targets[0].kind}>"

    def _look_up(self, name: str, kind: type[AnyCallee]) -> AnyCallee:
        """The function of that name, with this table's options."""
        if name not in self._signatures:
            names = [f.name for f in self.functions if f.kind != FuncKind.PACKED_FUNC]
            raise NotFound(
                f"the executable has no function {name!r:.200}; it has {', '.join(names):.1000}"
            )
        template = self._with(Call(function=name))._template
        return kind(self._client, template, self._check, self._signatures[name], self._timeout)


def signatures_of(loaded: Loaded) -> dict[str, Signature | None]:
    return {
        f.info.name: signature_from_proto(f.signature) if f.HasField("signature") else None
        for f in loaded.functions
    }


def closure_function(closure: Held, kind: type[AnyCallee]) -> AnyCallee:
    reference = partial(closure.reference, closure._client)
    return kind(closure._client, Call(closure=reference(), prints=True), reference)


def measuring(number: int, repeat: int, min_repeat_ms: float, cooldown_interval_ms: float) -> Call:
    for name, count in (("number", number), ("repeat", repeat)):
        if not (hasattr(count, "__index__") and 1 <= operator.index(count) < 2**32):
            raise InvalidArgument(f"{name} is a whole number, 1 or more, but {count!r:.80} came")
    return Call(
        measure=Call.Measure(
            number=number,
            repeat=repeat,
            min_repeat_ms=check_seconds("min_repeat_ms", min_repeat_ms),
            cooldown_interval_ms=check_seconds("cooldown_interval_ms", cooldown_interval_ms),
        )
    )
