"""A session's frames over a gRPC stream."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress

import grpc
import numpy as np

from farcall.transport.channels import (
    Endpoint,
    error_from_status,
    is_reset,
    method_of,
    translated_errors,
)
from farcall.transport.link import Link
from farcall.transport.pending import Pending
from farcall_protos.v1.service_pb2 import CancelRequest
from farcall_protos.v1.session_pb2 import Cancellation, ClientFrame, Opened, ServerFrame
from farcall_session.frames import CHUNK_SIZE, COALESCE_SIZE, bare_chunk, chunk_frames
from farcall_vm.errors import Error, ResourceExhausted, Unavailable

_ABANDON = ClientFrame(abandon=True).SerializeToString()
_CANCEL_TIMEOUT = 10.0
_GOODBYE_WAIT = 2.0


class GrpcLink(Link):
    """A `Session` stream."""

    callers_read = False  # Ctrl-C inside grpcio can leave its locks held for ever.
    opened: Opened

    def __init__(self, endpoint: Endpoint, greeting: ClientFrame, timeout: float) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._outbox: queue.SimpleQueue[tuple[bytes, Pending | None] | None] = queue.SimpleQueue()
        self._cancellations: list[Cancellation] = []
        self._cancelling: grpc.Future[object] | None = None
        self._cancel_lock = threading.RLock()
        self._carried_request = False
        self.write(greeting)
        with translated_errors(endpoint.address):
            method = method_of(endpoint.channel, "Session", unparsed=True)
            self._stream = method(self._outgoing(), metadata=endpoint.metadata)
        timer = threading.Timer(timeout, self.close)
        timer.start()
        try:
            with translated_errors(endpoint.address):
                self.opened = ServerFrame.FromString(next(self._stream, b"")).opened
            if not self.opened.session_id:
                raise Unavailable(f"{endpoint.address} did not open a session")
        except BaseException:
            timed_out = self._stream.cancelled()
            self.close()
            if timed_out:
                raise Unavailable(f"{endpoint.address} did not answer in {timeout:g} s") from None
            raise
        finally:
            timer.cancel()

    def write(self, frame: ClientFrame) -> None:
        self._outbox.put((frame.SerializeToString(), None))

    def write_request(self, pending: Pending, acknowledged: int) -> None:
        self._carried_request = True
        if pending.payload is None:
            self._outbox.put((pending.encode(acknowledged), None))
        else:
            pending.frame.requests[0].payload.size = pending.size
            self._outbox.put((pending.encode(acknowledged), pending))

    def write_cancel(self, cancellation: Cancellation) -> None:
        """On the stream, which is sure to arrive, and beside it, which may arrive sooner."""
        self.write(ClientFrame(cancellations=[cancellation]))
        with self._cancel_lock:
            self._cancellations.append(cancellation)
            if self._cancelling is None and len(self._cancellations) == 1:
                # Not on the caller's thread: Ctrl-C there leaves a channel that never closes.
                name = "farcall cancels"
                threading.Thread(target=self._send_cancellations, name=name, daemon=True).start()

    def read(self, seconds: float) -> bool:
        try:
            data = next(self._stream, None)
            if data is None:
                self.ended = True
            elif (frame := self._parse(data)) is None:
                pass
            elif not (replies := frame.replies):
                self._take_verdict(frame)
            else:
                for reply in replies:
                    if not reply.HasField("payload"):
                        self.arrived.append((reply, None, len(data) // len(replies)))
                    else:
                        payload = read_payload(self._stream, reply.payload.size, frame.chunk)
                        self.arrived.append((reply, payload, len(payload)))
        except grpc.RpcError as status:
            self.ended, self.verdict = True, self._judge(status)
        except PayloadCutShort as cut:
            self.ended = True
            self._take_verdict(cut.last_frame)
        return True

    def close(self) -> None:
        self.closed = True
        self._outbox.put(None)
        self._stream.cancel()

    def say_goodbye(self) -> None:
        self.write(ClientFrame(close=True))
        timer = threading.Timer(_GOODBYE_WAIT, self.close)
        timer.start()
        while not self.ended:
            self.read(_GOODBYE_WAIT)
        timer.cancel()
        self.close()

    def _judge(self, status: grpc.RpcError) -> Error | None:
        """None if the session may be resumed."""
        endpoint = self._endpoint
        # A request that a proxy will never pass must not be sent for ever.
        if is_reset(status) and self._carried_request:
            endpoint.resets.append(start := (self.opened.session_id, self.opened.last_request))
            if endpoint.resets.count(start) == endpoint.resets.maxlen:
                return ResourceExhausted(
                    f"a proxy at {endpoint.address} limits the size of a request"
                )
        error = error_from_status(status, endpoint.address)
        return None if isinstance(error, Unavailable) else error

    def _outgoing(self) -> Iterator[bytes]:
        """Joins what has queued up: frames end to end are one valid frame."""
        outbox = self._outbox
        frames: list[bytes] = []
        size = 0
        while (entry := outbox.get()) is not None:
            frame, pending = entry
            if pending is None and not frames and outbox.empty():
                yield frame
                continue
            frames.append(frame)
            size += len(frame)
            if pending is not None:
                yield from _with_payload(b"".join(frames), pending)
            elif outbox.empty() or size >= COALESCE_SIZE:
                yield b"".join(frames)
            else:
                continue
            frames, size = [], 0
            del entry, pending

    def _send_cancellations(self, finished: object = None) -> None:
        """One call at a time carries all that have gathered."""
        with self._cancel_lock, suppress(Unavailable), translated_errors(self._endpoint.address):
            batch, self._cancellations, self._cancelling = self._cancellations, [], None
            if batch and not self._stream.done():
                self._cancelling = call = method_of(self._endpoint.urgent_channel, "Cancel").future(
                    CancelRequest(session_id=self.opened.session_id, cancellations=batch),
                    metadata=self._endpoint.metadata,
                    timeout=_CANCEL_TIMEOUT,
                )
                call.add_done_callback(self._send_cancellations)


class PayloadCutShort(Unavailable):
    """A stream's end in the middle of a payload, with the frame that says why, if any."""

    def __init__(self, last_frame: ServerFrame) -> None:
        super().__init__("the stream ended in the middle of a result")
        self.last_frame = last_frame


def read_payload(stream: Iterator[bytes], size: int, first_chunk: bytes) -> memoryview:
    payload = np.empty(size, np.uint8).data
    filled = len(first_chunk)
    payload[:filled] = first_chunk
    while filled < size:
        data = next(stream, None)
        if data is None:
            raise PayloadCutShort(ServerFrame())
        if (chunk := bare_chunk(data)) is None:
            if (frame := ServerFrame.FromString(data)).HasField("failure"):
                raise PayloadCutShort(frame)
            chunk = memoryview(frame.chunk)
        payload[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return payload


def _with_payload(head: bytes, pending: Pending) -> Iterator[bytes]:
    payload = pending.payload
    if payload is not None and payload.size <= CHUNK_SIZE:
        yield b"".join([head, *chunk_frames(payload)])
        return
    yield head
    for frame in chunk_frames(payload) if payload is not None else [b""]:
        # Without its payload, it has been refused already.
        if pending.stopped is not None or pending.payload is None:
            yield _ABANDON
            return
        yield frame
