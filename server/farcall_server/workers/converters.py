"""Processes that parse and write large messages for the front.

A thread would not do: the parsers hold the interpreter's lock for as long as they run.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import psutil

from farcall_server.settings import Settings
from farcall_server.workers.converter_messages import NUMBER, pack, unpack
from farcall_server.workers.memory import private_memory
from farcall_server.workers.spawner import Spawner
from farcall_server.workers.template_messages import Command
from farcall_server.workers.watch import INTERPRETER_MEMORY
from farcall_session.failures import error_from
from farcall_session.frames import CHUNK_SIZE
from farcall_vm.errors import Error, ResourceExhausted, Timeout, Unavailable

T = TypeVar("T")

_MOST_AT_ONCE = 4
_WATCH_PERIOD = 0.05
# After moving more than this, a converter ends, and so gives all of its memory back.
_LARGEST_REUSED = 16 << 20


class Converters:
    """A few processes, started when they are needed and ended when they idle."""

    def __init__(self, spawner: Spawner, settings: Settings) -> None:
        self._spawner = spawner
        self._settings = settings
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)
        self._idle: dict[_Converter, asyncio.TimerHandle] = {}

    async def run(self, function: Callable[..., T], *args: object) -> T:
        """Call a module's function in another process. Cancelling this kills that process."""
        settings = self._settings
        async with self._turns:
            converter, is_reusable = self._take(), False
            try:
                (result, failure), moved = await converter.ask((function, *args))
                is_reusable = moved <= _LARGEST_REUSED
            finally:
                if is_reusable:
                    loop = asyncio.get_running_loop()
                    self._idle[converter] = loop.call_later(
                        settings.keep_warm, self._end, converter
                    )
                else:
                    converter.close()
        if failure is not None:
            raise error_from(failure.kind, failure.message)
        return result  # type: ignore[no-any-return]

    def _take(self) -> "_Converter":
        while self._idle:
            converter, timer = self._idle.popitem()
            timer.cancel()
            if converter.is_alive:
                return converter
            converter.close()
        return _Converter(self._spawner, self._settings)

    def _end(self, converter: "_Converter") -> None:
        del self._idle[converter]
        converter.close()


class _Converter:
    """The front's hold on one converter process, with a worker's limits on memory and time."""

    def __init__(self, spawner: Spawner, settings: Settings) -> None:
        self.is_alive = True
        self._spawner = spawner
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._pid = 0
        self._death: Error = Unavailable("the process that converted the message has died")
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._number = spawner.start(self, [theirs.fileno()], Command.START_CONVERTER)

    def started(self, pid: int) -> None:
        self._pid = pid

    def ended(self, exit_code: int, reason: Error | None = None) -> None:
        self.is_alive = False

    def close(self) -> None:
        self._socket.close()
        self._spawner.kill(self._number)

    async def ask(self, question: object) -> tuple[Any, int]:
        """The answer, and how many bytes went to and fro."""
        self._watch_later(self._loop.time() + self._settings.max_call_time)
        try:
            sent = await self._send(question)
            answer, received = await self._receive()
        except ConnectionError:
            raise self._death from None
        finally:
            self._timer.cancel()
        return answer, sent + received

    def _watch_later(self, deadline: float) -> None:
        self._timer = self._loop.call_later(_WATCH_PERIOD, self._watch, deadline)

    def _watch(self, deadline: float) -> None:
        """From outside, since a parser that is refused memory may hang."""
        memory, limit = 0, self._settings.max_session_memory
        with suppress(psutil.Error):
            if self._pid and self.is_alive:
                memory = private_memory(psutil.Process(self._pid)) - self._spawner.ready.base_memory
        if memory > limit + INTERPRETER_MEMORY:
            self._death = ResourceExhausted(
                f"converting the message passed the limit of {limit:,} bytes of memory "
                "(--max-session-memory); raw tensors take far less"
            )
        elif self._loop.time() > deadline:
            self._death = Timeout("converting the message took too long (--max-call-time)")
        else:
            return self._watch_later(deadline)
        self._spawner.kill(self._number)

    async def _send(self, value: object) -> int:
        parts = pack(value)
        for part in parts:
            for start in range(0, len(part), CHUNK_SIZE):
                if start:
                    await asyncio.sleep(0)
                await self._loop.sock_sendall(self._socket, part[start : start + CHUNK_SIZE])
        return sum(map(len, parts))

    async def _receive(self) -> tuple[Any, int]:
        (count,) = NUMBER.unpack(await self._read(NUMBER.size))
        sizes = NUMBER.iter_unpack(await self._read(count * NUMBER.size))
        parts = [await self._read(size) for (size,) in sizes]
        return unpack(parts), sum(map(len, parts))

    async def _read(self, size: int) -> memoryview:
        rest = buffer = np.empty(size, np.uint8).data
        while rest:
            if not (count := await self._loop.sock_recv_into(self._socket, rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return buffer
