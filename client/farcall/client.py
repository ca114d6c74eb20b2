"""A session's operations as requests. The blocking and the asyncio interface both rest on this."""

import itertools
import math
import numbers
import operator
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from farcall.handles import Held
from farcall.transport.connection import Connection
from farcall.transport.interruption import interruptible
from farcall.transport.pending import Pending, Repeated
from farcall.transport.uploads import progress_bar
from farcall.waiters import Blocking, Decode, Future
from farcall_protos.v1.models_pb2 import ListModelsRequest, ModelStatus
from farcall_protos.v1.session_pb2 import (
    Call,
    ClientFrame,
    Load,
    Loaded,
    ModelName,
    Reply,
    Request,
    TargetRequest,
)
from farcall_protos.v1.values_pb2 import Handle, Values
from farcall_session.arena import warm_size
from farcall_session.frames import MAX_FRAME_SIZE
from farcall_session.layouts import WrittenLayouts
from farcall_session.models.specs import find_version
from farcall_vm.bytecode.executable import Executable
from farcall_vm.dtypes import STRING, Array, parse_dtype
from farcall_vm.engines.base import EngineOptions
from farcall_vm.errors import InvalidArgument, NotFound, ResourceExhausted
from farcall_vm.importers.dlpack import from_dlpack
from farcall_vm.loading import Source, is_onnx_model
from farcall_vm.loading import load as load_file
from farcall_vm.target.messages import target_to_proto
from farcall_vm.target.target import Target, TargetLike
from farcall_vm.wire.tensors import Payload, count_bytes, describe_tensor, raw_bytes
from farcall_vm.wire.values import decode_values, encode_values, refuse_value

Loadable: TypeAlias = Executable | Source

# A large tensor is stored and fetched in pieces, so that neither end holds it twice.
PIECE_SIZE = 16 << 20
_PIECES_IN_FLIGHT = 3


class Client:
    """A session's requests. Whatever uses the session holds this, and it ends when collected."""

    def __init__(self, connection: Connection, wrap: Callable[["Client", Handle], Held]) -> None:
        self.connection = connection
        self.wrap = wrap
        self.layouts = WrittenLayouts()
        self._machine_numbers = itertools.count(1)
        # The pieces in flight fit the warm pages, which do not count against the server's limit.
        warm = warm_size(connection.description.limits.max_session_memory)
        self._piece_size = min(warm // (_PIECES_IN_FLIGHT + 1) or PIECE_SIZE, PIECE_SIZE)
        weakref.finalize(self, connection.close_soon).atexit = False

    def ask(self, pending: Pending, decode: Decode) -> Any:
        pending.waiter = waiter = Blocking(decode)
        return waiter.run(self.connection, pending)

    def request(self, payload: Payload | None = None, **operation: Any) -> Pending:
        return interruptible(Pending(ClientFrame(requests=[Request(**operation)]), payload, None))

    def call(
        self, template: Call, timeout: float | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Pending:
        frame, payload = ClientFrame(), Payload()
        request = frame.requests.add()
        call = request.call
        call.CopyFrom(template)
        if kwargs:
            call.keywords.extend(kwargs)
            args = (*args, *kwargs.values())
        self._encode(args, call.arguments, payload)
        pending = Pending(frame, payload, None)
        pending.for_model = template.HasField("model")
        if timeout is not None:
            request.timeout, pending.deadline = timeout, time.monotonic() + timeout
        return pending

    def values(self, reply: Reply, payload: memoryview | None) -> list[Any]:
        return self._decode(reply.values, payload)

    def value(self, reply: Reply | Repeated, payload: memoryview | None) -> Any:
        if isinstance(reply, Repeated):
            return reply.value(self._adopt)
        return self._decode(reply.values, payload)[0]

    def decode(self, message: Values, payload: memoryview | None) -> Any:
        return self._decode(message, payload)[0]

    def _decode(self, message: Values, payload: memoryview | None) -> list[Any]:
        return decode_values(
            message, payload, self._adopt, _ANY_DEPTH, writable=True, instances=True
        )

    def load(
        self,
        source: Loadable,
        target: TargetLike | Sequence[TargetLike] | None,
        precision: str,
        progress: bool,
        jit: bool = True,
    ) -> tuple["LoadedMachine", Loaded]:
        executable = as_executable(source)
        load = load_request(executable, target, precision)
        load.no_jit = not jit
        with progress_bar(progress) as report:
            try:
                self.connection.upload(executable, report)
            except ResourceExhausted:
                # What has just been unloaded holds its room until the release has been answered.
                self.ask(self.request(release={}), self.values)
                self.connection.upload(executable, report)
        for last_try in (False, True):
            machine = self.number_machine(load)
            try:
                loaded = self.ask(self.request(load=load), lambda reply, _: reply.loaded)
                break
            except NotFound:  # A blob may have been evicted since it was uploaded.
                if last_try or not self.connection.upload(executable):
                    raise
        self.connection.loads[load.machine] = load, executable
        return machine, loaded

    def number_machine(self, load: Load) -> "LoadedMachine":
        """Before the request, so that the machine is released even if the wait is interrupted."""
        load.machine = next(self._machine_numbers)
        return LoadedMachine(self, load.machine)

    def model_status(self, wanted: ModelName) -> ModelStatus:
        """Of one published model, once it has loaded. An older server lists them all."""
        listing = self.connection.manage_models("ListModels", ListModelsRequest(model=wanted))
        by_name: dict[str, ModelStatus] = {status.spec.name: status for status in listing.models}
        return find_version(by_name, wanted, lambda status: status.version)

    def put(self, value: Any, target: TargetLike | None) -> Any:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic):
            value = from_dlpack(value)
        elif isinstance(value, np.generic) and not isinstance(value, str | bytes):
            value = np.asarray(value)
        if (
            isinstance(value, np.ndarray)
            and value.nbytes > self._piece_size
            and value.dtype.kind not in "OUST"
        ):
            return self._put_in_pieces(value, target)
        frame, payload = ClientFrame(), Payload()
        put = frame.requests.add(put={"target": target_request(target)}).put
        self._encode([value], put.value, payload)
        return self.ask(interruptible(Pending(frame, payload, None)), self.value)

    def empty(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike, target: TargetLike | None
    ) -> Any:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise InvalidArgument(
                f"a shape is a sequence of integers, not {shape!r:.200}"
            ) from None
        element = parse_dtype(dtype)
        self.connection.check_size(count_bytes(element, sizes))
        allocate = {"tensor": describe_tensor(element, sizes), "target": target_request(target)}
        return self.ask(self.request(allocate=allocate), self.value)

    def fetch(self, held: Held) -> Any:
        return self.ask(self.request(fetch={"handle": held.reference(self)}), self.value)

    def fetch_tensor(self, held: Held, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = count_bytes(dtype, shape)
        if size <= self._piece_size or dtype == STRING:
            return np.asarray(self.fetch(held))
        data = np.empty(size, np.uint8)

        def fetch_piece(start: int) -> tuple[Pending, Decode]:
            def store(reply: Reply, payload: memoryview | None) -> None:
                data[start : start + self._piece_size] = decode_values(reply.values, payload)[0]

            extent = {"offset": start, "size": min(self._piece_size, size - start)}
            return self.request(fetch={"handle": held.reference(self), "range": extent}), store

        self._pipeline(map(fetch_piece, range(0, size, self._piece_size)))
        return data.view(dtype).reshape(shape)

    def unpack(self, held: Held, indices: Iterable[int]) -> list[Any]:
        unpack = {"handle": held.reference(self), "indices": indices}
        fields: list[Any] = self.ask(self.request(unpack=unpack), self.values)
        return fields

    def _put_in_pieces(self, array: Array, target: TargetLike | None) -> Held:
        held: Held = self.empty(array.shape, array.dtype, target)
        data = raw_bytes(array.astype(parse_dtype(array.dtype), order="C", copy=False))

        def write_piece(start: int) -> tuple[Pending, Decode]:
            write = {"handle": held.reference(self), "offset": start}
            return self.request(
                Payload.of(data[start : start + self._piece_size]), write=write
            ), self.values

        self._pipeline(map(write_piece, range(0, len(data), self._piece_size)))
        return held

    def _pipeline(self, requests: Iterator[tuple[Pending, Decode]]) -> None:
        in_flight: deque[Future] = deque()
        try:
            for pending, decode in requests:
                in_flight.append(Future(self.connection, pending, decode, detach=False))
                if len(in_flight) == _PIECES_IN_FLIGHT:
                    in_flight.popleft().result()
            while in_flight:
                in_flight.popleft().result()
        finally:
            for future in in_flight:
                future.cancel()

    def _encode(self, values: Sequence[Any], message: Any, payload: Payload) -> None:
        encode_values(values, message, payload, self._convert, _ANY_DEPTH, instances=True)
        # Only nested values and other things than tensors can fill a frame.
        if message.roots and (size := message.ByteSize()) > (most := MAX_FRAME_SIZE - (1 << 20)):
            raise ResourceExhausted(
                f"the arguments take {size:,} bytes besides their large tensors, "
                f"and the limit is {most >> 20} MiB"
            )

    def _convert(self, value: object) -> Array | Handle:
        if isinstance(value, Held):
            return value.reference(self)
        return from_dlpack(value) if hasattr(value, "__dlpack__") else refuse_value(value)

    def _adopt(self, handle: Handle) -> Held:
        return self.wrap(self, handle)


# The side that runs the program enforces the limit on nesting.
_ANY_DEPTH = 1 << 62


class LoadedMachine:
    """A hold on a loaded machine, which lasts while any of its functions is in use."""

    def __init__(self, client: Client, number: int) -> None:
        self.number = number
        self._connection = client.connection
        self._release = weakref.finalize(self, client.connection.release_soon, number)

    def check(self) -> None:
        if not self._release.alive:
            raise NotFound("the executable has been unloaded")

    def free(self) -> None:
        self._release()
        self._connection.flush_releases()


def as_executable(source: Loadable) -> Executable:
    if isinstance(source, Executable):
        return source
    if isinstance(source, str | os.PathLike) or is_onnx_model(source):
        return load_file(source)
    raise InvalidArgument(
        f"an executable, script, path or ONNX model is wanted, but a {type(source).__name__} came"
    )


def load_request(
    executable: Executable, target: TargetLike | Sequence[TargetLike] | None, precision: str
) -> Load:
    targets = target if isinstance(target, list | tuple) else [target]
    return Load(
        digest=executable.digest,
        blobs=[digest for digest in executable.blobs() if digest != executable.digest],
        targets=map(target_request, targets),  # type: ignore[arg-type]
        precision=EngineOptions(precision).precision,
    )


def target_request(target: TargetLike | None) -> TargetRequest:
    if target is None:
        return TargetRequest()
    if isinstance(target, str):
        return TargetRequest(text=target)
    return TargetRequest(target=target_to_proto(Target(target)))


def check_seconds(name: str, seconds: Any) -> float:
    if not (isinstance(seconds, numbers.Real) and 0 <= float(seconds) < math.inf):
        raise InvalidArgument(f"{name} is a finite number, 0 or more, but {seconds!r:.80} came")
    return float(seconds)
