"""StatelessCall as a client in another language might get it wrong."""

import grpc
import pytest

from farcall.transport.channels import method_of
from farcall_protos.v1.session_pb2 import Failure
from farcall_protos.v1.stateless_pb2 import StatelessRequest
from tests.support.fleet import warm_workers
from tests.support.servers import wait_until

GOOD = {"protocol_version": 1, "client_secret": bytes(16), "request": {"call": {"machine": 1}}}


def converse(server, *messages):
    with grpc.insecure_channel(server.address) as channel:
        requests = (StatelessRequest(**fields) for fields in messages)
        return list(method_of(channel, "StatelessCall")(requests, timeout=20))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"protocol_version": 2}, "version 2, and this server version 1"),
        ({"client_secret": b""}, "16 to 64 bytes"),
        ({"request": {"put": {}}}, "loads a machine, or calls"),
        ({"request": {"call": {"machine": 1, "keep": {}}}}, "no keep"),
        ({"request": {"call": {"machine": 1, "stream": {}}}}, "no mode"),
    ],
)
def test_a_bad_first_message_gets_a_status(server, change, words):
    with pytest.raises(grpc.RpcError, match=words) as refusal:
        converse(server, GOOD | change)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("size", "rest", "words"),
    [
        (0, [], "the stream ended"),
        (4, [{"chunk": b"12"}], "the stream ended"),
        (4, [{"chunk": b"12345"}], "5 bytes came where 4 were due"),
        (0, [{"blobs": {"../x": 1}}], "64 lowercase hexadecimal"),
        (0, [{"blobs": {"a" * 64: 1}}, {"chunk": b"1"}], "SHA-256"),
    ],
)
def test_a_broken_call_fails_and_leaves_no_worker(server, size, rest, words):
    others = {worker.worker_pid for worker in warm_workers(server)}  # The server is shared.
    head = GOOD | {"request": {"call": {"machine": 1}, "payload": {"size": size}}}
    failure = converse(server, head, *rest)[-1].reply.failure
    assert failure.kind == Failure.INVALID_ARGUMENT and words in failure.message
    wait_until(lambda: others >= {worker.worker_pid for worker in warm_workers(server)})
