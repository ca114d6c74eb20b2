"""The session stream, driven by hand as a client in another language would."""

import queue

import grpc

from farcall.transport.channels import method_of
from farcall_protos.v1.session_pb2 import ClientFrame, Open, ServerFrame
from farcall_session.frames import PROTOCOL_VERSION


class RawSession:
    def __init__(self, channel, acknowledged=0, **open_fields):
        self._outbox = queue.SimpleQueue()
        method = method_of(channel, "Session", unparsed=True)
        self._stream = method(iter(self._outbox.get, None), timeout=30)
        opening = Open(**{"protocol_version": PROTOCOL_VERSION, **open_fields})
        self.send(ClientFrame(open=opening, acknowledged=acknowledged))
        self.opened = ServerFrame.FromString(next(self._stream)).opened

    def send(self, frame):
        self._outbox.put(frame if isinstance(frame, bytes) else frame.SerializeToString())

    def replies(self):
        for data in self._stream:
            yield from ServerFrame.FromString(data).replies

    def ask(self, **request):
        self.send(ClientFrame(requests=[request]))
        return next(reply for reply in self.replies() if reply.id == request["id"])

    def drop(self):
        """Break the stream, and leave the session waiting."""
        self._stream.cancel()
        self._outbox.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.send(ClientFrame(close=True))
        self._outbox.put(None)
        try:
            for _ in self._stream:
                pass
        except grpc.RpcError:
            pass
