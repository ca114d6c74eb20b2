"""Repeated calls whose results are too large for a frame, and small enough for a layout."""

import socket
import threading

import numpy as np
import pytest

import farcall
from farcall.transport.pending import Repeated
from farcall.transport.socket_link import SocketLink
from farcall_protos.v1.session_pb2 import ClientFrame, ServerFrame
from farcall_session.frames import with_length
from farcall_session.holes import padded
from farcall_session.layouts import Layout
from farcall_vm.wire.tensors import Payload
from farcall_vm.wire.values import encode_values

SIDE = 100  # A matrix of 80 kB.
BYTES = np.arange(33_000).astype(np.uint8)


@farcall.script
def results(x, twice):
    first = np.full((SIDE, SIDE), x[0]) + np.arange(SIDE)
    return first, x + 1, first if twice else first.T, 2.5


@pytest.fixture(scope="module")
def server():
    with farcall.launch() as owner:
        yield owner


@pytest.fixture(params=["unix", "tcp"])
def machine(server, request):
    with farcall.connect(server.address, server.token, transport=request.param) as session:
        yield session.load(results)


def check(found, number, twice):
    expected = results.__wrapped__(np.array([float(number)]), twice)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert (found[0] is found[2]) == bool(twice)
    assert found[0].flags.writeable


def test_each_result_stays_the_callers_own(machine, monkeypatch):
    kept, keep = [], Repeated.keep
    monkeypatch.setattr(Repeated, "keep", lambda *args: kept.append(keep(*args)))
    found = [machine(np.array([float(n)]), 0) for n in range(30)]
    futures = [machine.submit(np.array([float(n)]), 0) for n in range(30, 200)]
    for number, each in enumerate(found + [future.result() for future in futures]):
        check(each, number, 0)
    assert len(kept) > 150


@pytest.mark.parametrize("first", [0, 1])
def test_a_tensor_returned_twice_shares_no_layout_with_two_tensors(machine, first):
    for number in range(24):
        twice = (number // 8 + first) % 2
        check(machine(np.array([float(number)]), twice), number, twice)


def reply_frame(request_id, array):
    """A result in its layout, with the length that goes before it."""
    frame, payload = ServerFrame(), Payload()
    reply = frame.replies.add(id=request_id)
    encode_values([array], reply.values, payload)
    reply.payload.size = payload.size
    template = Layout.of(frame, payloads=True).template
    return with_length(template % (padded(request_id), padded(0), padded(0), b""))


@pytest.fixture
def link_and_peer():
    """A link as over TCP, which knows the layout of `BYTES`."""
    ours, peer = socket.socketpair()
    with peer:
        link = SocketLink(ours, None)
        peer.sendall(reply_frame(1, BYTES) + BYTES.tobytes())
        while not link.arrived:
            link.read(10)
        link.arrived.clear()
        yield link, peer


def test_a_caller_can_be_stopped_while_a_payload_trickles_in(link_and_peer):
    link, peer = link_and_peer
    peer.sendall(reply_frame(2, BYTES))
    has_returned, left = threading.Event(), 2000

    def trickle():
        nonlocal left
        while left and not has_returned.wait(0.002):
            peer.sendall(b"\0")
            left -= 1

    (thread := threading.Thread(target=trickle)).start()
    link.read_eagerly(0.05)
    has_returned.set()
    thread.join()
    assert left


def test_a_caller_does_not_wait_for_the_payload_behind_its_reply(link_and_peer):
    link, peer = link_and_peer
    peer.sendall(reply_frame(2, BYTES) + BYTES.tobytes() + reply_frame(3, BYTES))
    assert link.read_eagerly(1)
    ((reply, _, _),) = link.arrived
    np.testing.assert_array_equal(reply.value(None), BYTES)


def test_a_call_whose_empty_tensor_lies_in_no_payload_has_no_layout():
    frame = ClientFrame()
    arguments = frame.requests.add(id=1, call={"machine": 1}).call.arguments
    encode_values([np.zeros(0)], arguments)
    assert Layout.of(frame) is not None
    arguments.table[0].tensor.payload.SetInParent()
    assert Layout.of(frame) is None
