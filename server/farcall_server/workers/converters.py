"""Processes that parse and write large messages for the front.

A thread would not do: the parsers hold the interpreter's lock for as long as they run.
"""

import asyncio
import socket
from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from farcall_server.settings import Settings
from farcall_server.workers.converter_messages import NUMBER, pack, unpack_answer
from farcall_server.workers.memory import INTERPRETER_MEMORY, memory_beyond, no_room, trim_heap
from farcall_server.workers.pulse import Pulse
from farcall_server.workers.space import LARGE_PAYLOAD
from farcall_server.workers.spawner import Spawner
from farcall_server.workers.template_messages import Command
from farcall_session.failures import error_from
from farcall_session.frames import CHUNK_SIZE
from farcall_vm.errors import Error, ResourceExhausted, Timeout, Unavailable

T = TypeVar("T")

# Each class of sizes has its own turns, so that no message waits for a far larger one.
_SIZE_CLASSES = (1 << 20, 16 << 20)
_MOST_OF_A_CLASS = 4
_WATCH_PERIOD = 0.05
# After moving more than this, a converter ends, and so gives all of its memory back.
_LARGEST_REUSED = 16 << 20


class Converters:
    """A few processes, started when they are needed and ended when they idle."""

    def __init__(self, spawner: Spawner, settings: Settings) -> None:
        self._spawner = spawner
        self._settings = settings
        self._turns = [asyncio.Semaphore(_MOST_OF_A_CLASS) for _ in range(len(_SIZE_CLASSES) + 1)]
        self._idle: dict[_Converter, asyncio.TimerHandle] = {}

    async def run(self, size: int, function: Callable[..., T], *args: object, copies: int = 0) -> T:
        """Call a module's function on `size` bytes in a converter. Cancelling this kills it.

        The limit on its memory does not count that many `copies` of the bytes.
        """
        question, limit = (function, *args), self._settings.max_session_memory + copies * size
        if size >= LARGE_PAYLOAD:  # What gRPC has held would lie beside the answer.
            asyncio.get_running_loop().run_in_executor(None, trim_heap)
        async with self._turns[bisect_left(_SIZE_CLASSES, size)]:
            try:
                result, failure = await self._ask(self._take(), question, limit)
            except Unavailable:  # It died or froze, and a conversion is safe to repeat.
                fresh = _Converter(self._spawner, self._settings)
                result, failure = await self._ask(fresh, question, limit)
        if failure is not None:
            raise error_from(failure.kind, failure.message)
        return result  # type: ignore[no-any-return]

    def are_busy(self, size: int) -> bool:
        """Whether a message of that size would have to wait."""
        return self._turns[bisect_left(_SIZE_CLASSES, size)].locked()

    async def _ask(self, converter: "_Converter", question: object, limit: int) -> Any:
        is_reusable = False
        try:
            answer, moved = await converter.ask(question, limit)
            is_reusable = moved <= _LARGEST_REUSED and len(self._idle) < _MOST_OF_A_CLASS
            return answer
        finally:
            if is_reusable:
                seconds, loop = self._settings.keep_warm, asyncio.get_running_loop()
                self._idle[converter] = loop.call_later(seconds, self._end, converter)
            else:
                converter.close()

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
        self._pulse: Pulse | None = None
        self._death: Error = Unavailable("the process that converted the message has died")
        try:
            with ExitStack() as ours:
                self._socket, theirs = socket.socketpair()
                ours.enter_context(self._socket).setblocking(False)
                with theirs:
                    self._number = spawner.start(self, [theirs.fileno()], Command.START_CONVERTER)
                ours.pop_all()
        except OSError as error:
            raise no_room(error) from None

    def started(self, pid: int) -> None:
        self._pulse = Pulse(pid, self._settings, lambda: None)  # At work, it is never quiet.

    def ended(self, exit_code: int, reason: Error | None = None) -> None:
        self.is_alive = False
        self._death = reason or self._death

    def close(self) -> None:
        self._socket.close()
        self._spawner.kill(self._number)

    async def ask(self, question: object, max_memory: int) -> tuple[Any, int]:
        """The answer, and how many bytes went to and fro."""
        self._max_memory = max_memory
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
        pulse, limit = self._pulse if self.is_alive else None, self._max_memory
        memory = memory_beyond(self._spawner.ready.base_memory, pulse.pid if pulse else 0)
        if memory > limit + INTERPRETER_MEMORY:
            self._death = ResourceExhausted(
                f"converting the message passed the limit of {limit:,} bytes of memory "
                "(--max-session-memory); raw tensors take far less"
            )
        elif self._loop.time() > deadline:
            self._death = Timeout("converting the message took too long (--max-call-time)")
        elif pulse is not None and (freeze := pulse.check()):
            self._death = Unavailable(f"the message's converter was killed because {freeze.value}")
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
        return unpack_answer(parts), sum(map(len, parts))

    async def _read(self, size: int) -> memoryview:
        rest = buffer = np.empty(size, np.uint8).data
        while rest:
            if size > CHUNK_SIZE:  # A converter that keeps up would never make this wait.
                await asyncio.sleep(0)
            if not (count := await self._loop.sock_recv_into(self._socket, rest[:CHUNK_SIZE])):
                raise ConnectionResetError
            rest = rest[count:]
        return buffer
