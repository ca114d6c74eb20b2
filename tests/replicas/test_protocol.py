"""StatelessCall as a client in another language might get it wrong."""

import hashlib

import grpc
import psutil
import pytest

from farcall.transport.channels import method_of
from farcall_protos.v1.session_pb2 import Failure
from farcall_protos.v1.stateless_pb2 import StatelessRequest
from tests.support.fleet import warm_workers
from tests.support.servers import Server, wait_until

GOOD = {"protocol_version": 1, "client_secret": bytes(16), "request": {"call": {"machine": 1}}}


def converse(server, *messages, timeout=20):
    with grpc.insecure_channel(server.address) as channel:
        requests = (StatelessRequest(**fields) for fields in messages)
        return list(method_of(channel, "StatelessCall")(requests, timeout=timeout))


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


@pytest.mark.slow
def test_a_load_that_fails_after_its_call_has_given_up_logs_no_traceback(capfd):
    digest = hashlib.sha256(b"junk").hexdigest()
    offer = {"executable": {"digest": digest}, "blobs": {digest: 4}}
    with Server(kill_grace=60) as server:
        (template,) = psutil.Process(server.process.pid).children()
        template.suspend()
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            converse(server, GOOD, offer, {"chunk": b"junk"}, timeout=1)
        template.resume()
        wait_until(lambda: not warm_workers(server))
    assert "Traceback" not in capfd.readouterr().err
