"""A session's frames over a gRPC stream."""

import asyncio
import time

import grpc

from farcall_protos.v1.session_pb2 import ServerFrame
from farcall_server.rpc.reading import read_message
from farcall_server.sessions.session import Session
from farcall_session.failures import failure_from
from farcall_session.frames import CHUNK_SIZE, chunk_header
from farcall_vm.errors import Error


class GrpcLink:
    """The front's end of a `Session` stream."""

    shares_memory = False

    def __init__(self, session: Session, stream: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._session = session
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._more = self._loop.create_future()
        self._read_at = 0.0
        self._ended = False
        self._error: Error | None = None

    def flush(self) -> None:
        if not self._more.done():
            self._more.set_result(None)

    def end(self, error: Error | None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self.flush()

    async def run(self, greeting: bytes) -> None:
        """Carry frames both ways until the link ends, and raise the error that ended it."""
        reading = asyncio.create_task(self._read())
        try:
            await self._stream.write(greeting)
            await self._write()
        finally:
            reading.cancel()
            self._session.detach(self)
        if self._error is not None:
            await self._stream.write(
                ServerFrame(failure=failure_from(self._error)).SerializeToString()
            )
            raise self._error

    async def _read(self) -> None:
        try:
            while (frame := await read_message(self._stream)) is not None:
                self._read_at = time.monotonic()
                if (rest := self._session.receive(self, frame)) is not None:
                    del frame
                    await rest
        finally:
            self.end(None)

    async def _write(self) -> None:
        outbox, write = self._session.outbox, self._stream.write
        freeing = self._session.supervisor.staging.freeing
        while not self._ended:
            if freeing:
                await asyncio.wait(freeing)
                continue
            if not outbox.unsent:
                self._more = self._loop.create_future()
                await self._more
                continue
            frame, payload = outbox.take()
            if payload is None:
                await write(frame)
                self._session.note_answer(time.monotonic() - self._read_at)
                continue
            contents = self._session.supervisor.replies.view(payload.offset, payload.size)
            if len(frame) > CHUNK_SIZE:  # Joining it to its first chunk would copy it.
                await write(frame)
                frame = b""
            for start in range(0, len(contents), CHUNK_SIZE):
                chunk = contents[start : start + CHUNK_SIZE]
                await write(b"".join([frame, chunk_header(len(chunk)), chunk]))
                frame = b""
                if self._ended:
                    return
