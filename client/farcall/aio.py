"""The asyncio interface: the same operations, awaited. Cancelling a task stops its call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy.typing as npt

import farcall.launcher
import farcall.session
from farcall.callees import Callee, FunctionTable, closure_function, measuring
from farcall.client import Client, Loadable
from farcall.handles import Held, HeldFields, HeldTensor, kind_of
from farcall.measurements import Profile, Timings
from farcall.models import (
    ModelInfo,
    ModelTable,
    Pad,
    batching_request,
    list_models,
    publish,
    remove_model,
    rollback,
)
from farcall.transport.channels import TLS
from farcall.transport.connection import Connection
from farcall.transport.interruption import INTERRUPTION, Interruption
from farcall.transport.pending import Pending
from farcall.waiters import Decode, Future, StreamItem, StreamState
from farcall_protos.v1.session_pb2 import Call
from farcall_protos.v1.values_pb2 import Handle
from farcall_vm.dtypes import Array
from farcall_vm.target.target import TargetLike

__all__ = ["Session", "connect", "launch", "local"]

T = TypeVar("T")

# Each session has its own, since those that wait behind an endless call would use up the loop's.
_threads: WeakKeyDictionary[Client, ThreadPoolExecutor] = WeakKeyDictionary()


async def _in_thread(client: Client, operation: Callable[..., T], *args: Any) -> T:
    if client not in _threads:
        _threads[client] = ThreadPoolExecutor(thread_name_prefix="farcall aio")
    interruption, context = Interruption(client.connection), copy_context()
    context.run(INTERRUPTION.set, interruption)
    try:
        return await asyncio.wrap_future(_threads[client].submit(context.run, operation, *args))
    except asyncio.CancelledError:
        interruption.happen()
        raise


class Stream(StreamState):
    """The values that a function yields. Leaving a loop over it early stops the call."""

    def __init__(self, connection: Connection, pending: Pending, decode: Decode) -> None:
        self._items: asyncio.Queue[StreamItem] = asyncio.Queue()
        put = partial(_put_soon, asyncio.get_running_loop(), self._items)
        super().__init__(connection, pending, decode, put)

    async def __aiter__(self) -> AsyncIterator[Any]:
        try:
            while (item := await self._next_item()) is not None:
                yield item[0]
        finally:
            self._abandon()

    async def __anext__(self) -> Any:
        if (item := await self._next_item()) is None:
            raise StopAsyncIteration
        return item[0]

    async def result(self) -> Any:
        while await self._next_item() is not None:
            pass
        return self._returned()

    async def _next_item(self) -> StreamItem | None:
        if self._end is not None:
            return None
        try:
            item = await self._items.get()
        except BaseException:
            self.close()
            raise
        if not item[2]:
            self._items.put_nowait(item)  # Every reader must see the end.
        return item if self._accept(item) else None


def _put_soon(
    loop: asyncio.AbstractEventLoop, items: asyncio.Queue[StreamItem], item: StreamItem
) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(items.put_nowait, item)


class Function(Callee):
    def submit(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Start a call now. The arguments may be changed at once."""
        return self._start(args, kwargs, self._client.value)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self.submit(*args, **kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        return Stream(self._client.connection, self._request(args, kwargs), self._client.value)

    def _start(
        self, args: Sequence[Any], kwargs: dict[str, Any], decode: Decode
    ) -> asyncio.Future[Any]:
        return asyncio.wrap_future(
            Future(self._client.connection, self._plain_request(args, kwargs), decode)
        )


class Model(ModelTable, Function):
    def __getitem__(self, name: str) -> Function:
        return self._look_up(name, Function)

    async def invoke(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return await self[name](*args, **kwargs)


class Machine(FunctionTable, Function):
    def __getitem__(self, name: str) -> Function:
        return self._look_up(name, Function)

    async def invoke(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return await self[name](*args, **kwargs)

    def time_evaluator(
        self,
        name: str | None = None,
        *,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        cooldown_interval_ms: float = 0,
    ) -> Callable[..., Awaitable[Timings]]:
        plan = measuring(number, repeat, min_repeat_ms, cooldown_interval_ms)
        function = self[name or self.entry]._with(plan)
        return lambda *args, **kwargs: function._start(
            args, kwargs, lambda reply, _: Timings.from_proto(reply.timings)
        )

    async def profile(self, name: str, /, *args: Any, **kwargs: Any) -> Profile:
        function = self[name]._with(Call(profile=Call.Profile()))
        profile: Profile = await function._start(args, kwargs, Profile.decoder(self._client.decode))
        return profile


class RemoteValue(Held):
    async def fetch(self) -> Any:
        return await _in_thread(self._client, self._client.fetch, self)


class RemoteTensor(HeldTensor, RemoteValue):
    async def numpy(self) -> Array:
        return await _in_thread(
            self._client, self._client.fetch_tensor, self, self.shape, self.dtype
        )

    fetch = numpy


class RemoteTuple(HeldFields, RemoteValue):
    def __getitem__(self, index: int | slice) -> Awaitable[Any]:
        return _in_thread(self._client, self._select, index)

    # Python would otherwise loop over `__getitem__`, whose IndexError comes only when awaited.
    __iter__ = None


class RemoteClosure(RemoteValue):
    def options(
        self, *, keep: bool | Sequence[bool] | None = None, timeout: float | None = None
    ) -> Function:
        return closure_function(self, Function).options(keep=keep, timeout=timeout)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self.options()(*args, **kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        return self.options().submit(*args, **kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        return self.options().stream(*args, **kwargs)


_CLASSES = {
    "tensor": RemoteTensor,
    "tuple": RemoteTuple,
    "closure": RemoteClosure,
    "value": RemoteValue,
}


def _wrap_handle(client: Client, handle: Handle) -> RemoteValue:
    return _CLASSES[kind_of(handle)](client, handle)


class Session(farcall.session.SessionState):
    async def load(
        self,
        executable: Loadable,
        target: TargetLike | Sequence[TargetLike] | None = None,
        *,
        precision: str = "float32",
        progress: bool = False,
        jit: bool = True,
    ) -> Machine:
        loaded = await _in_thread(
            self._client, self._client.load, executable, target, precision, progress, jit
        )
        return Machine(self._client, *loaded)

    async def put(self, value: Any, target: TargetLike | None = None) -> Any:
        return await _in_thread(self._client, self._client.put, value, target)

    async def empty(
        self,
        shape: int | Iterable[int],
        dtype: npt.DTypeLike = "float32",
        target: TargetLike | None = None,
    ) -> Any:
        return await _in_thread(self._client, self._client.empty, shape, dtype, target)

    async def publish(
        self,
        name: str,
        executable: Loadable,
        target: TargetLike | Sequence[TargetLike] | None = None,
        *,
        precision: str = "float32",
        max_batch: int | None = None,
        max_delay: float = 0,
        pad: Pad | None = None,
        independent: bool = False,
        batch_inside: bool = False,
        progress: bool = False,
    ) -> ModelInfo:
        batching = batching_request(max_batch, max_delay, pad, independent, batch_inside)
        return await _in_thread(
            self._client,
            publish,
            self._client,
            name,
            executable,
            target,
            precision,
            batching,
            progress,
        )

    def model(self, name: str, version: int | None = None) -> Model:
        """Not awaited, since it asks the server nothing."""
        return Model(self._client, name, version)

    async def models(self) -> list[ModelInfo]:
        return await _in_thread(self._client, list_models, self._client)

    async def rollback(self, name: str, version: int | None = None) -> ModelInfo:
        return await _in_thread(self._client, rollback, self._client, name, version)

    async def remove_model(self, name: str) -> None:
        await _in_thread(self._client, remove_model, self._client, name)

    async def close(self) -> None:
        await asyncio.to_thread(self._client.connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _Opening:
    """Either awaited or used in `async with`."""

    def __init__(self, open_blocking: Callable[[], farcall.session.Session]) -> None:
        self._open_blocking = open_blocking

    def __await__(self) -> Generator[Any, None, Session]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Session:
        blocking = await asyncio.to_thread(self._open_blocking)
        blocking._client.wrap = _wrap_handle
        self._session = Session(blocking._client, blocking.address, blocking.token)
        return self._session

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()


def connect(
    address: str = "localhost:9090",
    token: str | None = None,
    tls: bool | TLS | None = None,
    **options: Any,
) -> _Opening:
    return _Opening(partial(farcall.session.connect, address, token, tls, **options))


def launch(**flags: Any) -> _Opening:
    return _Opening(partial(farcall.launcher.launch, **flags))


def local(target: TargetLike | Sequence[TargetLike] = "llvm") -> _Opening:
    return _Opening(partial(farcall.session.local, target))
