"""The server's side of `StatelessCall`. stateless.proto gives the order of its messages."""

import asyncio
from collections import deque
from contextlib import ExitStack

import numpy as np

from farcall_protos.v1.session_pb2 import Load, Reply, Request
from farcall_protos.v1.stateless_pb2 import StatelessRequest, StatelessResponse
from farcall_server.bounds import MAX_ITEMS, check_blob_count, check_limit, parse_plain
from farcall_server.bulk import COPIES, Bulk, as_field
from farcall_server.models.calls import ModelCall
from farcall_server.models.catalog import Catalog
from farcall_server.rpc.reading import CHUNK_WAIT, FIRST_MESSAGE_WAIT, Context, next_message
from farcall_server.state import ServerState
from farcall_server.stateless.messages import read_head
from farcall_server.stateless.workers import Key, WarmWorker, WarmWorkers
from farcall_server.store import Chunks
from farcall_server.workers.calls import Pieces, copy_bytes, join_bytes, used_up
from farcall_session.failures import failure_from
from farcall_session.frames import CHUNK_SIZE, PROTOCOL_VERSION, READ_SIZE, bare_chunk, chunk_header
from farcall_vm.errors import Error, InvalidArgument, Unavailable

_SECRET_SIZES = range(16, 65)
# The event loop keeps only weak references to tasks.
_loads: set[asyncio.Task[None]] = set()


class StatelessCall:
    """One `StatelessCall` stream, from its first message to its reply."""

    def __init__(
        self, state: ServerState, models: Catalog, workers: WarmWorkers, stream: Context
    ) -> None:
        self._state = state
        self._models = models
        self._workers = workers
        self._stream = stream

    async def serve(self) -> None:
        """A failed call gets a reply. A status is for what keeps this server from taking it."""
        data = await next_message(self._stream, FIRST_MESSAGE_WAIT) or b""
        head, bulk = await self._state.convert(
            read_head, len(data), memoryview(data), copies=COPIES
        )
        del data
        _check(head)
        self._check_open()
        self._workers.end_idle((head.client_secret, machine) for machine in head.released)
        try:
            await self._call(head, bulk)
        except Error as error:
            self._check_open()
            await self._send(Reply(failure=failure_from(error)), None, None)

    async def _call(self, head: StatelessRequest, bulk: Bulk) -> None:
        request = head.request
        if not request.payload.size:
            request.ClearField("payload")
        with ExitStack() as unqueued:
            unqueued.enter_context(self._state.holding(request.payload.size + len(bulk or b"")))
            chunks = used_up(await _gathered(self._chunks(request.payload.size)))
            if request.call.HasField("model"):
                return await self._call_model(request, bulk, chunks, head.client_secret)
            is_load = request.HasField("load")
            key = head.client_secret, request.load.machine if is_load else request.call.machine
            with self._workers.using(key, self._stream.peer()) as worker:
                if worker.loaded is None:
                    await self._load(worker, key)
                if is_load:
                    return await self._send(Reply(loaded=worker.loaded), None, worker.loaded_bulk)
                unqueued.close()  # The worker's queue counts the bytes from here on.
                await worker.ask(request, self._send, bulk, chunks)

    async def _call_model(
        self, request: Request, bulk: Bulk, payload: Pieces, client: bytes
    ) -> None:
        answers: list[tuple[Reply, memoryview | None, Bulk]] = []
        with ExitStack() as unsent:

            async def take(reply: Reply, result: memoryview | None, rest: Bulk) -> None:
                """A copy, since a model's worker never waits for one client to read."""
                copy = None
                if result is not None:
                    unsent.enter_context(self._state.holding(len(result)))
                    await copy_bytes(copy := np.empty(len(result), np.uint8).data, [result])
                answers.append((reply, copy, rest))

            recorder = self._state.journal.unary_recorder()
            call = ModelCall(self._models, request, recorder, client)
            call.bulk = bulk
            await call.run(payload, take)
            for answer in answers:  # What it printed comes first.
                await self._send(*answer)

    async def _load(self, worker: WarmWorker, key: Key) -> None:
        """Of the calls that find the worker empty, one at a time tries to fill it."""
        with ExitStack() as stack:
            await worker.loading.acquire()
            stack.callback(worker.loading.release)
            if worker.loaded is not None:
                return
            load = await self._receive_executable(key[1], stack)
            # The load outlives a call that gives up, or calls with short timeouts would never run.
            stack.enter_context(self._workers.using(key, ""))
            task = asyncio.create_task(_load_holding(worker, load, stack.pop_all()))
        _loads.add(task)
        task.add_done_callback(_forget)
        await asyncio.shield(task)

    async def _receive_executable(self, machine: int, holds: ExitStack) -> Load:
        store = self._state.store

        def hold(digests: list[str]) -> None:
            store.hold(digests)
            holds.callback(store.let_go, digests)

        await self._write(StatelessResponse(wants_executable=True))
        offer = parse_plain(StatelessRequest, await self._read())
        check_blob_count(len(offer.blobs))
        sizes, load = dict(offer.blobs), offer.executable
        missing = await store.find_missing(sizes)
        hold(list(sizes.keys() - missing))
        await self._write(StatelessResponse(missing=StatelessResponse.Missing(digests=missing)))
        for digest in missing:
            await store.add(digest, sizes[digest], self._chunks(sizes[digest]))
            hold([digest])
        load.machine, load.blobs[:] = machine, sizes
        return load

    async def _chunks(self, size: int) -> Chunks:
        while size:
            message = await self._read()
            chunk = bare_chunk(message) or parse_plain(StatelessRequest, message).chunk
            if not 0 < len(chunk) <= size:
                raise InvalidArgument(f"a chunk of {len(chunk)} bytes came where {size} were due")
            size -= len(chunk)
            yield chunk

    async def _send(self, reply: Reply, payload: memoryview | None, bulk: Bulk) -> None:
        head = StatelessResponse(reply=reply).SerializeToString()
        if bulk is not None:
            rest = as_field(StatelessResponse.REPLY_FIELD_NUMBER, bulk)
            await self._stream.write(await join_bytes([head, *rest]))
            head = b""
        if payload is None:
            return await self._stream.write(head) if head else None
        for start in range(0, len(payload), CHUNK_SIZE):
            chunk = payload[start : start + CHUNK_SIZE]
            await self._stream.write(b"".join([head, chunk_header(len(chunk)), chunk]))
            head = b""

    async def _write(self, response: StatelessResponse) -> None:
        await self._stream.write(response.SerializeToString())

    async def _read(self) -> bytes:
        message = await next_message(self._stream, CHUNK_WAIT)
        if message is None:
            raise InvalidArgument("the stream ended before the call had all that it needs")
        return message

    def _check_open(self) -> None:
        if self._state.draining:
            raise Unavailable("the server is shutting down")


async def _gathered(chunks: Chunks) -> deque[bytes | memoryview]:
    """Small chunks are joined, since each would take far more memory than its bytes."""
    gathered, small = deque[bytes | memoryview](), bytearray()
    async for chunk in chunks:
        if is_small := len(chunk) < READ_SIZE:
            small += chunk
        if small and not (is_small and len(small) < READ_SIZE):
            gathered.append(bytes(small))
            small.clear()
        if not is_small:
            gathered.append(chunk)
    gathered.append(bytes(small))
    return gathered


async def _load_holding(worker: WarmWorker, load: Load, held: ExitStack) -> None:
    with held:
        await worker.load(load)


def _forget(load: asyncio.Task[None]) -> None:
    _loads.discard(load)
    if not load.cancelled():
        load.exception()  # Or asyncio would log it, if the call has given up.


def _check(head: StatelessRequest) -> None:
    request, call = head.request, head.request.call
    if head.protocol_version != PROTOCOL_VERSION:
        raise InvalidArgument(
            f"the client speaks protocol version {head.protocol_version}, "
            f"and this server version {PROTOCOL_VERSION}"
        )
    check_limit(len(head.released), MAX_ITEMS, "released machines")
    if len(head.client_secret) not in _SECRET_SIZES:
        raise InvalidArgument(
            f"a client's secret has 16 to 64 bytes, not {len(head.client_secret)}"
        )
    if not request.HasField("load") and call.WhichOneof("callee") not in ("machine", "model"):
        raise InvalidArgument("a stateless request loads a machine, or calls one or a model")
    if call.HasField("keep") or call.WhichOneof("mode") or head.chunk:
        raise InvalidArgument("a stateless request has no keep, no mode and no chunk of its own")
