"""Calls of published models with inputs and outputs by name, for the gRPC and HTTP codecs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

from farcall_protos.v1.session_pb2 import ModelName, Reply, ServerFrame
from farcall_server.bulk import Bulk
from farcall_server.kserve.interface import Interface
from farcall_server.kserve.plans import Plan, Plans
from farcall_server.kserve.questions import Form, Question, write_answer
from farcall_server.models.calls import ModelCall
from farcall_server.models.catalog import Catalog
from farcall_server.models.repeats import RepeatedCall
from farcall_server.models.version import Version
from farcall_server.workers.calls import check_message_size, join_bytes
from farcall_session.failures import error_from
from farcall_session.frames import CHUNK_SIZE, MAX_FRAME_SIZE, READ_SIZE
from farcall_vm.errors import Cancelled, Error, InvalidArgument

# How many values a generator may make ahead of those that its reader has been sent.
_STREAM_WINDOW = 16


class Caller(NamedTuple):
    """Whose turn a call takes, and when it is due on the monotonic clock."""

    client: Hashable
    deadline: float | None


class Answer(NamedTuple):
    """A whole message for the client."""

    data: bytes | memoryview
    head_size: int | None  # what comes before its raw tensors, if it has any
    version: int


class Inference:
    """The published models of a server, as KServe's clients see them."""

    def __init__(self, models: Catalog) -> None:
        self.models = models
        self._state = models.state
        self.convert = models.state.convert
        self.plans = Plans()
        self._interfaces: WeakKeyDictionary[Version, Interface] = WeakKeyDictionary()

    async def interface(self, model: ModelName) -> Interface:
        """That of the version which is served as this returns. It waits for one that loads."""
        while (interface := self._interfaces.get(version := self.models.find(model))) is None:
            try:
                await self._interface_of(version)
            except Error:
                if version is self.models.find(model):
                    raise
        return interface

    def holding(self, size: int) -> AbstractContextManager[None]:
        """Count a message against the server's limit. A small one is never refused."""
        return self._state.holding(size) if size > READ_SIZE else nullcontext()

    async def answer(self, question: Question, caller: Caller) -> Answer:
        _refuse_generator(call := self._call(question, caller))
        return await self._run(call, question.take_payload(), question.form)

    async def repeat(
        self,
        plan: Plan,
        tensors: Sequence[bytes],
        request_id: str,
        add_id: Callable[[bytes, str], bytes],
        caller: Caller,
    ) -> Answer:
        """Like `answer`, for a request with a plan. `add_id` puts an id into an answer's head."""
        recorder = self._state.journal.unary_recorder(request_id)
        timeout = plan.timeout if caller.deadline is None else _timeout(plan.timeout, caller)
        call = RepeatedCall(self.models, plan.layout, recorder, caller.client, 1, timeout)
        version = call.version
        _refuse_generator(call)
        result = await call.result(plan.layout, tensors)
        plan.was_quick = result is not None and call.was_quick
        if result is None:
            return await self._run(call, (), plan.form_for(request_id))
        frame, layout, holes = result
        if (known := plan.answers.get(layout)) is None:
            (reply,) = ServerFrame.FromString(frame).replies
            answer = await self._write(plan.form_for(request_id), version, reply, None, None)
            plan.learn(layout, frame, self._interfaces[version], version.number)
            return answer
        head = add_id(known.head, request_id) if request_id else known.head
        if known.rest is None:
            return Answer(head, None, version.number)
        rest = known.rest % tuple(map(holes.__getitem__, known.holes))
        return Answer(head + rest, len(head), version.number)

    async def stream(
        self, question: Question, caller: Caller, send: Callable[[Answer], Awaitable[None]]
    ) -> int:
        """Send each value that a generator yields, and give the model's version.

        Values wait here for a slow reader, since a model's worker never waits for one client.
        """
        unsent: asyncio.Queue[tuple[Answer, ExitStack] | None] = asyncio.Queue()

        async def take(reply: Reply, payload: memoryview | None, bulk: Bulk) -> None:
            if reply.more:
                answer, held = (
                    await self._write(question.form, call.version, reply, payload, bulk),
                    ExitStack(),
                )
                held.enter_context(self.holding(len(answer.data)))
                unsent.put_nowait((answer, held))

        async def forward() -> None:
            sent = 0
            while (item := await unsent.get()) is not None:
                with item[1]:
                    await send(item[0])
                if (sent := sent + 1) % (_STREAM_WINDOW // 2) == 0:
                    call.grant(sent + _STREAM_WINDOW)

        question.request.call.stream.credit = _STREAM_WINDOW
        call = self._call(question, caller)
        forwarding = asyncio.create_task(forward())
        forwarding.add_done_callback(lambda _: call.cancel(Cancelled("the reader has left")))
        try:
            try:
                await call.run(question.take_payload(), take)
            except Exception:  # The values that came before it are still due.
                unsent.put_nowait(None)
                await forwarding
                raise
            unsent.put_nowait(None)
            await forwarding
        finally:
            forwarding.cancel()
            while not unsent.empty():
                if (item := unsent.get_nowait()) is not None:
                    item[1].close()
        return call.version.number

    def _call(self, question: Question, caller: Caller) -> ModelCall:
        request = question.request
        if (timeout := _timeout(question.timeout, caller)) is not None:
            request.timeout = timeout
        recorder = self._state.journal.unary_recorder(question.id)
        call = ModelCall(self.models, request, recorder, caller.client)
        call.bulk, question.bulk = question.bulk, None
        call.stays_warm = question.stays_warm
        if (problem := question.problem) is not None:
            call.cancel(error_from(problem.kind, problem.message))
        return call

    async def _run(
        self, call: ModelCall, payload: Iterable[bytes | memoryview], form: Form
    ) -> Answer:
        answers: list[Answer] = []

        async def take(reply: Reply, payload: memoryview | None, bulk: Bulk) -> None:
            answers.append(await self._write(form, call.version, reply, payload, bulk))

        await call.run(payload, take)
        return answers.pop()

    async def _interface_of(self, version: Version) -> Interface:
        if version not in self._interfaces:
            loaded = version.loaded or await version.described()
            self._interfaces.setdefault(version, Interface.of(loaded))
        return self._interfaces[version]

    async def _write(
        self, form: Form, version: Version, reply: Reply, payload: memoryview | None, bulk: Bulk
    ) -> Answer:
        check_message_size(reply.payload.size)
        interface = self._interfaces.get(version) or await self._interface_of(version)
        size, result = reply.payload.size + len(bulk or b""), (reply.values, bulk, payload)
        pieces = await self.convert(
            write_answer, size, form, interface, version.number, *result, held=False
        )
        if len(pieces) == 1 and CHUNK_SIZE < len(pieces[0]) <= MAX_FRAME_SIZE:
            return Answer(pieces[0], None, version.number)  # A head is no view of `payload`.
        data = await join_bytes(pieces)
        return Answer(data, len(pieces[0]) if len(pieces) > 1 else None, version.number)


def _refuse_generator(call: ModelCall) -> None:
    if call.version.yields:
        call.cancel(
            InvalidArgument("the model yields values: use generate_stream or ModelStreamInfer")
        )


def _timeout(seconds: float | None, caller: Caller) -> float | None:
    """The shorter of the message's own and the caller's."""
    if caller.deadline is None:
        return seconds
    left = max(caller.deadline - time.monotonic(), 0)
    return left if seconds is None else min(seconds, left)
