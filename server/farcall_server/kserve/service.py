"""The methods of GRPCInferenceService. kserve.proto says what each promises."""

import asyncio
import time

from farcall_protos.v1 import kserve_pb2 as pb
from farcall_server.kserve.descriptions import Descriptions
from farcall_server.kserve.inference import Answer, Caller, Inference
from farcall_server.kserve.messages import Response, add_id, find_plan, read_request
from farcall_server.kserve.questions import Question
from farcall_server.rpc.handlers import time_left
from farcall_server.rpc.reading import Context, only_message, read_message
from farcall_session.failures import failure_from

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
PUBLIC_PACKAGE = "inference"
# The second is what a stub made from our own kserve.proto calls.
NAMES = (f"{PUBLIC_PACKAGE}.{DESCRIPTOR.name}", DESCRIPTOR.full_name)

# Past this many unanswered requests, a stream is not read.
_MOST_IN_A_STREAM = 256


class InferenceService:
    """KServe's v2 protocol over gRPC. The methods named in `UNPARSED` read and write bytes."""

    UNPARSED = ("ModelInfer", "ModelStreamInfer")

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._about = Descriptions(inference)
        self._wakefulness = inference.models.state.wakefulness
        self._arrivals = 0  # of unary calls, by which one knows that others overlap it

    async def ServerLive(self, request: object, context: Context) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: object, context: Context) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._about.is_server_ready())

    async def ModelReady(
        self, request: pb.ModelReadyRequest, context: Context
    ) -> pb.ModelReadyResponse:
        return pb.ModelReadyResponse(ready=self._about.is_ready(request.name, request.version))

    async def ServerMetadata(self, request: object, context: Context) -> pb.ServerMetadataResponse:
        return self._about.server()

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        return await self._about.metadata(request.name, request.version)

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, context: Context
    ) -> pb.ModelConfigResponse:
        config = await self._about.config(request.name, request.version)
        return pb.ModelConfigResponse(config=config)

    async def ModelStatistics(
        self, request: pb.ModelStatisticsRequest, context: Context
    ) -> pb.ModelStatisticsResponse:
        return self._about.statistics(request.name, request.version)

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: Context
    ) -> pb.RepositoryIndexResponse:
        return self._about.index(request.ready)

    async def ModelInfer(self, requests: object, context: Context) -> bytes:
        self._arrivals = arrivals = self._arrivals + 1
        data = await only_message(context)
        caller, inference = _caller(context), self._inference
        if (found := find_plan(inference.plans, data)) is not None:
            answer = await inference.repeat(*found, add_id, caller)
            self._wakefulness.note_call(found[0].was_quick and arrivals == self._arrivals)
            return bytes(answer.data)
        question = await inference.convert(read_request, len(data), memoryview(data), False)
        del data
        return bytes((await inference.answer(question, caller)).data)

    async def ModelStreamInfer(self, requests: object, context: Context) -> None:
        try:
            await _Stream(self._inference, context).serve()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


class _Stream:
    """One call of `ModelStreamInfer`, whose requests run at the same time."""

    def __init__(self, inference: Inference, context: Context) -> None:
        self._inference = inference
        self._context = context
        self._caller = _caller(context)
        self._writing = asyncio.Lock()
        # Set once the latest request to a model that does not yield has been answered.
        self._in_order = asyncio.Event()
        self._in_order.set()

    async def serve(self) -> None:
        room, convert = asyncio.Semaphore(_MOST_IN_A_STREAM), self._inference.convert
        async with asyncio.TaskGroup() as tasks:
            while await room.acquire() and (data := await read_message(self._context)) is not None:
                question = await convert(read_request, len(data), memoryview(data), True)
                del data
                tasks.create_task(self._answer(question)).add_done_callback(
                    lambda _: room.release()
                )

    async def _answer(self, question: Question) -> None:
        inference, form = self._inference, question.form
        assert isinstance(form, Response)
        earlier, answered = self._in_order, asyncio.Event()
        self._in_order = answered
        try:
            if not (await inference.interface(question.request.call.model)).yields:
                message = (await inference.answer(question, self._caller)).data
            else:
                await earlier.wait()
                answered.set()
                version = await inference.stream(question, self._caller, self._send)
                message = form.ending(version) if form.wants_final else b""
        except Exception as error:
            message = form.ending(error=failure_from(error).message)
        with inference.holding(len(message)):
            await earlier.wait()
            if message:
                await self._write(message)
        answered.set()

    async def _send(self, answer: Answer) -> None:
        await self._write(answer.data)

    async def _write(self, message: bytes | memoryview) -> None:
        async with self._writing:
            await self._context.write(bytes(message))


def _caller(context: Context) -> Caller:
    seconds = time_left(context)
    return Caller(context.peer(), None if seconds is None else time.monotonic() + seconds)
