"""The methods of the Farcall service. service.proto says what each promises."""

import asyncio
from contextlib import suppress

from farcall_protos.v1 import models_pb2
from farcall_protos.v1 import service_pb2 as pb
from farcall_protos.v1.session_pb2 import (
    ClientFrame,
    DirectOffer,
    ModelName,
    Opened,
    Reply,
    ServerDescription,
    ServerFrame,
)
from farcall_server.bounds import (
    AT_ONCE,
    MAX_MACHINES,
    check_blob_count,
    check_limit,
    check_load,
    parse_plain,
)
from farcall_server.bulk import COPIES, Bulk, peel
from farcall_server.models.calls import ModelCall
from farcall_server.models.catalog import Catalog
from farcall_server.rpc.handlers import time_left
from farcall_server.rpc.reading import (
    CHUNK_WAIT,
    FIRST_MESSAGE_WAIT,
    Context,
    next_message,
    only_message,
)
from farcall_server.rpc.security import bears_token
from farcall_server.sessions.grpc_link import GrpcLink
from farcall_server.sessions.listener import LinkListener
from farcall_server.sessions.table import SessionTable
from farcall_server.state import ServerState
from farcall_server.stateless.calls import StatelessCall
from farcall_server.stateless.messages import read_invoke, write_invoked
from farcall_server.stateless.workers import WarmWorkers
from farcall_server.store import Chunks
from farcall_server.workers.calls import check_message_size, join_bytes
from farcall_session.frames import check_entries
from farcall_vm.errors import Error, InvalidArgument, PermissionDenied

_CHUNK = {pb.UploadBlobRequest.CHUNK_FIELD_NUMBER}


class FarcallService:
    """The `Farcall` service. The methods named in `UNPARSED` read and write bytes."""

    UNPARSED = ("Session", "StatelessCall", "UploadBlob", "Invoke")

    def __init__(
        self,
        state: ServerState,
        models: Catalog,
        sessions: SessionTable,
        links: LinkListener,
        port: int,
    ) -> None:
        self._port = port
        self._state = state
        self._models = models
        self._sessions = sessions
        self._links = links
        self._warm_workers = WarmWorkers(state, sessions)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> ServerDescription:
        return self._state.description

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.ServerStatus:
        return pb.ServerStatus(
            farcall_version=self._state.description.farcall_version,
            targets=self._state.description.targets,
            sessions=[entry.status() for entry in (*self._sessions, *self._warm_workers)],
            sandbox=self._state.sandbox,
            store_size=self._state.store.size,
            models=self._models.statuses(),
            retiring=[version.status() for version in self._models.retiring],
        )

    async def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, context: Context
    ) -> pb.FindMissingBlobsResponse:
        check_blob_count(len(request.blobs))
        sizes = {blob.digest: blob.size for blob in request.blobs}
        return pb.FindMissingBlobsResponse(digests=await self._state.store.find_missing(sizes))

    async def UploadBlob(self, requests: object, context: Context) -> bytes:
        first = await next_message(context, FIRST_MESSAGE_WAIT)
        if first is None:
            raise InvalidArgument("an upload begins with the blob's digest and size")
        others, _, chunk = peel(memoryview(first), _CHUNK)
        head = pb.UploadBlobRequest.FromString(others)

        async def chunks() -> Chunks:
            yield chunk
            while (message := await next_message(context, CHUNK_WAIT)) is not None:
                yield peel(memoryview(message), _CHUNK)[2]

        await self._state.store.add(head.blob.digest, head.blob.size, chunks())
        return pb.UploadBlobResponse().SerializeToString()

    async def Session(self, frames: object, context: Context) -> None:
        first = parse_plain(ClientFrame, await next_message(context, FIRST_MESSAGE_WAIT) or b"")
        if not first.HasField("open") or first.requests:
            raise InvalidArgument("a session's first frame holds Open, and no requests")
        check_limit(len(first.open.restore), MAX_MACHINES, "executables in one session")
        for load in first.open.restore:
            check_load(load)
        await self._state.store.verify(d for m in first.open.restore for d in (m.digest, *m.blobs))
        session = self._sessions.open(first.open, context.peer())
        link = GrpcLink(session, context)
        session.attach(link, first.acknowledged if first.open.session_id else 0)
        opened = Opened(
            session_id=session.id, server=self._state.description, last_request=session.last_id
        )
        # Another port means a tunnel or proxy, which the user wants the traffic to go through.
        if self._state.settings.shared_memory and first.open.dialled_port == self._port:
            opened.local.CopyFrom(self._links.offer_front(session))
        await link.run(ServerFrame(opened=opened).SerializeToString())

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        session = self._sessions.find(request.session_id)
        check_entries(len(request.cancellations))
        for count, cancellation in enumerate(request.cancellations, 1):
            session.cancel(cancellation)
            if count % AT_ONCE == 0:
                await asyncio.sleep(0)
        return pb.CancelResponse()

    async def OfferLink(self, request: pb.OfferLinkRequest, context: Context) -> DirectOffer:
        return self._links.offer_worker(self._sessions.find(request.session_id), request)

    async def Invoke(self, requests: object, context: Context) -> bytes:
        data = await only_message(context)
        state, peer, answers = self._state, context.peer(), []
        request, bulk, load = await state.convert(
            read_invoke, len(data), memoryview(data), copies=COPIES
        )
        del data

        async def take(reply: Reply, payload: memoryview | None, rest: Bulk) -> None:
            check_message_size(reply.payload.size)
            size, result = reply.payload.size + len(rest or b""), (reply.values, rest, payload)
            pieces = await state.convert(write_invoked, size, *result, copies=COPIES, held=False)
            answers.append(await join_bytes(pieces))

        if request.call.HasField("model"):
            if (seconds := time_left(context)) is not None:
                request.timeout = seconds
            call = ModelCall(self._models, request, state.journal.unary_recorder(), peer)
            call.bulk = bulk
            await call.run((), take)
        else:
            check_load(load)
            await state.store.verify([load.digest, *load.blobs])
            # A caller is known by its address, without the port, and by whether it may publish.
            caller = f"{peer.rpartition(':')[0]} {self._may_publish(context)}"
            await self._warm_workers.invoke(load, request, bulk, take, peer, caller)
        return answers.pop()

    async def StatelessCall(self, messages: object, context: Context) -> None:
        await StatelessCall(self._state, self._models, self._warm_workers, context).serve()

    async def Publish(
        self, request: models_pb2.ModelSpec, context: Context
    ) -> models_pb2.ModelStatus:
        self._check_may_publish(context)
        return await self._models.publish(request)

    async def Rollback(self, request: ModelName, context: Context) -> models_pb2.ModelStatus:
        self._check_may_publish(context)
        return await self._models.rollback(request)

    async def CopyModelToStore(
        self, request: ModelName, context: Context
    ) -> models_pb2.ModelStatus:
        return await self._models.copy_to_store(request)

    async def ListModels(
        self, request: models_pb2.ListModelsRequest, context: Context
    ) -> models_pb2.ListModelsResponse:
        if not request.HasField("model"):
            return models_pb2.ListModelsResponse(models=self._models.statuses())
        version = self._models.find(request.model)
        with suppress(Error):  # Its status has the failure.
            await version.described()
        return models_pb2.ListModelsResponse(models=[self._models.status(version)])

    async def RemoveModel(
        self, request: models_pb2.RemoveModelRequest, context: Context
    ) -> models_pb2.RemoveModelResponse:
        self._check_may_publish(context)
        await self._models.remove(request.name)
        return models_pb2.RemoveModelResponse()

    def _may_publish(self, context: Context) -> bool:
        token = self._state.settings.publish_token
        return not token or bears_token(context.invocation_metadata() or (), token)

    def _check_may_publish(self, context: Context) -> None:
        if not self._may_publish(context):
            raise PermissionDenied(
                "publishing, rolling back and removing models takes the server's publish token"
            )
