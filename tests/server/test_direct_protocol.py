"""The direct port, as a client in another language meets it, and as a stranger does."""

import socket
import time
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import psutil
import pytest

from farcall.client import load_request
from farcall.transport.channels import method_of
from farcall_protos.v1.service_pb2 import OfferLinkRequest
from farcall_protos.v1.session_pb2 import ClientFrame, Failure, ServerFrame
from farcall_protos.v1.values_pb2 import Values
from farcall_server.sessions.listener import MAX_GREETINGS, TICKET_LIFE
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.raw_session import RawSession
from tests.support.servers import wait_until
from tests.support.workbench import WORKBENCH

LOAD = load_request(WORKBENCH, None, "float32")
MIB = 1 << 20


class RawLink:
    """A socket to the direct port."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=20)
        self._file = self.socket.makefile("rb")

    def read(self, size):
        with suppress(ConnectionError):
            return self._file.read(size)
        return b""

    def enter(self, offer):
        """The worker's greeting, or None if the link is refused."""
        self.socket.sendall(offer.ticket)
        if self.read(32) != offer.proof:
            return None
        self.socket.sendall(offer.secret)
        return self.next_frame()

    def send(self, frame):
        data = frame if isinstance(frame, bytes) else frame.SerializeToString()
        self.socket.sendall(len(data).to_bytes(4, "little") + data)

    def next_frame(self):
        length = self.read(4)
        return (
            ServerFrame.FromString(self.read(int.from_bytes(length, "little"))) if length else None
        )

    def ask(self, **request):
        self.send(ClientFrame(requests=[request]))
        return self.next_frame().replies[0]

    def close(self):
        self._file.close()
        self.socket.close()


@pytest.fixture
def raw(server, channel):
    with server.connect() as holder, holder.load(WORKBENCH), RawSession(channel) as session:
        yield session


@pytest.fixture
def offer(raw, channel):
    def ask(**fields):
        request = OfferLinkRequest(**{"session_id": raw.opened.session_id, **fields})
        return method_of(channel, "OfferLink")(request)

    return ask


@pytest.fixture
def dial(server):
    port = server.describe().direct_port
    with ExitStack() as links:

        def connect():
            links.callback((link := RawLink(port)).close)
            return link

        yield connect


def call(function, *args):
    encode_values(args, message := Values())
    return {"function": function, "arguments": message}


def test_a_ticket_works_once(offer, dial):
    ticket, link = offer(), dial()
    assert link.enter(ticket).HasField("opened")
    assert dial().enter(ticket) is None
    assert link.ask(id=1, load=LOAD).HasField("loaded")
    assert decode_values(link.ask(id=2, call=call("main", 1)).values) == [2]


def test_a_ticket_is_void_after_the_next_and_without_its_secret(offer, dial):
    first, second = offer(), offer()
    assert dial().enter(first) is None
    secret, second.secret = second.secret, bytes(32)
    assert dial().enter(second) is None
    second.secret = secret
    assert dial().enter(second) is not None


def test_a_ticket_needs_its_session(raw, offer, dial):
    with pytest.raises(grpc.RpcError) as caught:
        offer(session_id="guess")
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    ticket = offer()
    raw.__exit__()
    assert dial().enter(ticket) is None


@pytest.mark.slow
def test_tickets_and_silent_connections_expire(offer, dial):
    ticket, silent = offer(), dial()
    time.sleep(TICKET_LIFE + 1)
    assert dial().enter(ticket) is None
    assert silent.read(1) == b""


@pytest.mark.slow
def test_strangers_hear_nothing_and_keep_nobody_out(server, raw, offer, dial):
    raw.ask(id=1, load=LOAD)  # Its worker has started.
    front = psutil.Process(server.process.pid)
    descriptors, processes = front.num_fds(), set(server.descendants())
    silent = [dial() for _ in range(2 * MAX_GREETINGS)]
    (talker := dial()).socket.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert talker.read(1) == silent[0].read(1) == b""
    assert dial().enter(offer()) is not None
    wait_until(lambda: front.num_fds() <= descriptors + MAX_GREETINGS + 5, seconds=3)
    assert set(server.descendants()) <= processes


def test_resuming_repeats_replies_and_never_requests(offer, dial):
    (link := dial()).enter(first := offer())
    link.ask(id=1, load=LOAD)
    link.ask(id=2, call=call("test.count", "key"))
    greeting = (link := dial()).enter(offer(generation=first.generation, acknowledged=1))
    assert greeting.opened.last_request == 2
    assert decode_values(link.next_frame().replies[0].values) == [1]
    link.send(ClientFrame(requests=[{"id": 2, "call": call("test.count", "key")}]))
    assert "came after" in link.next_frame().failure.message


def test_a_result_that_is_sent_again_is_as_it_was(offer, dial):
    """It is sent from the tensor itself, which a later request then writes to."""
    (link := dial()).enter(first := offer())
    tensor = {"dtype": {"code": 1, "bits": 8}, "shape": [MIB]}
    handle = link.ask(id=1, allocate={"tensor": tensor}).values.table[0].handle
    assert link.read(link.ask(id=2, fetch={"handle": handle}).payload.size) == bytes(MIB)
    link.send(
        ClientFrame(requests=[{"id": 3, "write": {"handle": handle}, "payload": {"size": 9}}])
    )
    link.socket.sendall(b"\1" * 9)
    assert not link.next_frame().replies[0].HasField("failure")
    (link := dial()).enter(offer(generation=first.generation, acknowledged=1))
    assert link.read(link.next_frame().replies[0].payload.size) == bytes(MIB)


def test_the_server_keeps_a_deadline_for_a_silent_client(offer, dial):
    (link := dial()).enter(offer())
    link.ask(id=1, load=LOAD)
    assert link.ask(id=2, timeout=0.05, call=call("spin")).failure.kind == Failure.TIMEOUT
    assert decode_values(link.ask(id=3, call=call("main", 1)).values) == [2]


@pytest.mark.slow
def test_a_client_that_never_acknowledges_is_made_to_wait(server, offer, dial):
    (link := dial()).enter(offer())
    link.ask(id=1, load=LOAD)
    (pid,) = decode_values(link.ask(id=2, call=call("test.pid")).values)
    zeros = call("zeros", 3000)
    link.send(ClientFrame(requests=[{"id": n, "call": zeros} for n in range(3, 5003)]))
    link.socket.settimeout(1)
    received = 0
    with suppress(TimeoutError):
        while True:
            received += link.next_frame().ByteSize()
    assert 15 * MIB < received < 17 * MIB
    assert [s.queued_calls > 4000 for s in server.status().sessions if s.worker_pid == pid] == [
        True
    ]


@pytest.mark.parametrize(
    ("frame", "message"),
    [(b"\xff" * 9, "not a ClientFrame"), (ClientFrame(acknowledged=9), "only 1 were sent")],
)
def test_a_broken_frame_ends_the_link_and_not_the_worker(offer, dial, frame, message):
    (link := dial()).enter(first := offer())
    link.ask(id=1, load=LOAD)
    link.send(frame)
    assert message in link.next_frame().failure.message
    assert link.next_frame() is None
    (link := dial()).enter(offer(generation=first.generation, acknowledged=1))
    result = decode_values(link.ask(id=2, call=call("main", np.arange(2))).values)
    assert list(result[0]) == [1, 2]
