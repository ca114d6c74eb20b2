"""The front moves large messages without parsing them, and bounds the lists that it walks."""

import asyncio
import socket
from contextlib import ExitStack, closing
from itertools import islice

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from hypothesis import given
from hypothesis import strategies as st

import farcall
from farcall.client import load_request
from farcall.transport.channels import method_of
from farcall_protos.v1 import service_pb2 as pb
from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_protos.v1.session_pb2 import ClientFrame, Failure, Load, Reply, ServerFrame
from farcall_server.bounds import AT_ONCE, MAX_BLOBS, MAX_ITEMS, MAX_MACHINES, MAX_PLAIN_SIZE
from farcall_server.bulk import LARGEST_PARSED, peel, split_reply
from farcall_server.workers.pipe import Pipe
from farcall_session.frames import CHUNK_SIZE, FrameSplitter, with_length
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.raw_session import RawSession
from tests.support.served import identity
from tests.support.servers import TRANSPORTS, Server, wait_until
from tests.support.workbench import WORKBENCH

LOAD = load_request(identity, None, "float32")
TENSOR = np.arange(300_000)
LARGE = np.random.default_rng(0).bytes(LARGEST_PARSED + 1)
UPLOADS = st.builds(
    pb.UploadBlobRequest, blob=st.none() | st.just({"digest": "d", "size": 300}), chunk=st.binary()
)


@pytest.fixture(scope="module")
def server():
    with Server() as running, running.connect() as session:
        session.publish("echo", identity)
        with session.load(identity):
            yield running


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as opened:
        yield opened


@given(messages=st.lists(UPLOADS, max_size=3), junk=st.binary(max_size=6))
def test_peeling_a_field_agrees_with_protobuf(messages, junk):
    def peeled(data):
        others, _, chunk = peel(memoryview(data), {pb.UploadBlobRequest.CHUNK_FIELD_NUMBER})
        return pb.UploadBlobRequest.FromString(others).blob, bytes(chunk)

    data = b"".join(message.SerializeToString() for message in messages)
    whole = pb.UploadBlobRequest.FromString(data)
    assert peeled(data) == (whole.blob, whole.chunk)
    try:
        found = peeled(data + junk)
    except DecodeError:
        return
    whole = pb.UploadBlobRequest.FromString(data + junk)
    assert found == (whole.blob, whole.chunk)


def test_a_large_reply_may_count_batches_of_many_sizes():
    reply = Reply(id=3, linked_batches=dict.fromkeys(range(1, 1000), 1))
    encode_values([LARGE], reply.values)
    head, bulk = split_reply(ServerFrame(replies=[reply]).SerializeToString())
    assert not head.values.table
    assert Reply.FromString(head.SerializeToString() + bulk) == reply


@pytest.mark.parametrize("step", [4099, 1 << 16, CHUNK_SIZE + 5, 8 * CHUNK_SIZE])
def test_large_frames_come_whole_however_they_are_read(step):
    frames = [b"a", LARGE, b"", LARGE[::-1], LARGE[:CHUNK_SIZE], b"z"]
    data, splitter, found = b"".join(map(with_length, frames)), FrameSplitter(), []
    for start in range(0, len(data), step):
        found += splitter.frames(data[start : start + step])
    assert found == frames


def test_a_pipe_sends_a_chunk_at_a_time_however_fast_it_is_read():
    class Eager(socket.socket):
        def send(self, data):
            sent.append(bytes(data))
            return len(data)

    async def check():
        ours, theirs = socket.socketpair()
        drained = asyncio.Event()
        with (
            theirs,
            closing(Pipe(Eager(fileno=ours.detach()), print, on_drained=drained.set)) as pipe,
        ):
            pipe.write(LARGE)
            await drained.wait()

    sent = []
    asyncio.run(check())
    assert b"".join(sent) == with_length(LARGE) and max(map(len, sent)) == CHUNK_SIZE


def test_a_pipe_takes_a_flood_of_tiny_frames_in_many_turns():
    async def check():
        ours, theirs = socket.socketpair()
        ended = asyncio.Event()
        with theirs:
            theirs.sendall(b"".join(map(with_length, frames)))

        def take(frames):
            turns.append(frames)
            had_more.append(pipe.has_more)

        with closing(Pipe(ours, take, ended.set)) as pipe:
            await ended.wait()

    frames, turns, had_more = [b"%30d" % n for n in range(4000)], [], []
    asyncio.run(check())
    assert [frame for turn in turns for frame in turn] == frames
    assert max(map(len, turns[1:])) <= AT_ONCE
    assert len(turns) > 2 and all(had_more[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("way", [*TRANSPORTS, "replicas"])
def test_a_large_message_keeps_its_tensors_and_its_place(server, way):
    is_session = way != "replicas"
    client = server.connect(transport=way) if is_session else farcall.replicas([server.address])
    with client:
        for echo in (client.load(identity), client.model("echo")):
            first, large, last = (echo.submit(x=x) for x in (1, [LARGE, TENSOR, "end"], 2))
            data, tensor, end = large.result()
            assert (first.result(), data == LARGE, end, last.result()) == (1, True, "end", 2)
            np.testing.assert_array_equal(tensor, TENSOR)


@pytest.mark.slow
@pytest.mark.parametrize("callee", [{"executable": LOAD}, {"model": {"name": "echo"}}])
def test_invoke_leaves_its_values_to_other_processes(server, channel, callee):
    def invoke(value):
        encode_values([value], (request := pb.InvokeRequest(**callee)).arguments)
        return decode_values(method_of(channel, "Invoke")(request).result)[0]

    def spent():
        others = sum(sum(each.cpu_times()[:4]) for each in server.descendants())
        return np.array([psutil.Process(server.process.pid).cpu_times().user, others])

    data, *tensors = invoke([LARGE, TENSOR, np.float32(2), -TENSOR])
    assert data == LARGE and all(map(np.array_equal, tensors, [TENSOR, 2, -TENSOR]))
    assert invoke([LARGE, "no tensor"]) == [LARGE, "no tensor"]
    words = [f"{n:30}" for n in range(100_000)]
    before, (*found, tensor) = spent(), invoke([*words, TENSOR])
    in_front, elsewhere = spent() - before
    assert found == words and np.array_equal(tensor, TENSOR)
    assert in_front < elsewhere / 3


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3000])
def test_a_frame_of_many_calls_is_answered_in_order(channel, size):
    frame, texts = ClientFrame(), [f"{n:{size}}" for n in range(3 * AT_ONCE + 1)]
    texts[700] *= 1000
    for number, text in enumerate(texts, 1):
        encode_values([text], frame.requests.add(id=number).call.arguments)
    frame.cancellations.add(id=len(texts))
    with RawSession(channel, restore=[LOAD]) as raw:
        raw.send(frame)
        replies = list(islice(raw.replies(), len(texts)))
    (cancelled,) = [reply for reply in replies if reply.HasField("failure")]
    assert (cancelled.id, cancelled.failure.kind) == (len(texts), Failure.CANCELLED)
    replies.remove(cancelled)
    assert [decode_values(reply.values)[0] for reply in replies] == texts[:-1]


@pytest.mark.slow
def test_a_closed_session_takes_all_of_its_calls_from_a_model(server, channel):
    def queued():
        return {each.spec.name: each.queued_calls for each in server.status().models}["bench"]

    with server.connect() as session:
        session.publish("bench", WORKBENCH)
    call, count = {"model": {"name": "bench"}, "function": "spin"}, 2 * AT_ONCE + 1
    with RawSession(channel) as raw:
        raw.send(ClientFrame(requests=[{"id": n + 1, "call": call} for n in range(count)]))
        wait_until(lambda: queued() == count)
    wait_until(lambda: queued() == 0)


@pytest.mark.slow
def test_lists_and_plain_messages_have_limits(channel):
    def ask(method, request):
        return lambda: method_of(channel, method)(request)

    blobs, health = ["b"] * (MAX_BLOBS + 1), HealthStub(channel)
    padding = {"pad": [{}] * (MAX_ITEMS + 1)}
    for limit, action in [
        (MAX_BLOBS, ask("FindMissingBlobs", pb.FindMissingBlobsRequest(blobs=[{}] * len(blobs)))),
        (MAX_BLOBS, ask("Invoke", pb.InvokeRequest(executable={"blobs": blobs}))),
        (MAX_BLOBS, ask("Publish", ModelSpec(name="m", executable={"blobs": blobs}))),
        (MAX_ITEMS, ask("Publish", ModelSpec(name="m", batching=padding))),
        (MAX_MACHINES, lambda: RawSession(channel, restore=[Load()] * (MAX_MACHINES + 1))),
        (MAX_PLAIN_SIZE, ask("Publish", ModelSpec(name="m" * MAX_PLAIN_SIZE))),
        (MAX_PLAIN_SIZE, lambda: health.Check(HealthCheckRequest(service="s" * MAX_PLAIN_SIZE))),
    ]:
        with pytest.raises(grpc.RpcError, match=f"the limit of {limit:,}") as caught:
            action()
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.slow
def test_a_result_past_the_warm_pages_reaches_a_models_caller_whole():
    tensor = np.arange(6_000_001)  # Only 32 MiB of it lie in those.
    with Server(max_session_memory=256 << 20) as server, server.connect() as session:
        session.publish("echo", identity)
        for _ in range(2):
            np.testing.assert_array_equal(session.model("echo")(tensor), tensor)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["grpc", "unix"])
def test_a_frame_with_no_room_to_wait_for_a_converter_comes_again(transport, capfd):
    small = np.arange(3)
    with Server(max_queued_bytes=1 << 20, kill_grace=60) as server, ExitStack() as stack:
        sessions = [stack.enter_context(server.connect(transport=transport)) for _ in range(5)]
        sessions[0].publish("echo", identity)
        models, kept = [each.model("echo") for each in sessions], [s.put(small) for s in sessions]
        (template,) = psutil.Process(server.process.pid).children()
        template.suspend()  # So four converters never start, and the fifth frame has to wait.
        try:
            calls = [model.submit(LARGE) for model in models]
            wait_until(lambda: "no room for a frame" in capfd.readouterr().err)
        finally:
            template.resume()
        for call, handle in zip(calls, kept, strict=True):
            with pytest.raises(farcall.ResourceExhausted, match="max-queued-bytes"):
                call.result()
            np.testing.assert_array_equal(handle.numpy(), small)


@pytest.mark.slow
def test_a_large_frame_of_junk_ends_only_its_session(server, channel):
    with RawSession(channel) as raw, server.connect(transport="grpc") as other:
        raw.send(b"\xff" * len(LARGE))
        with pytest.raises(grpc.RpcError, match="not a ClientFrame"):
            next(raw.replies())
        assert other.model("echo")(1) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [f"/{pb.DESCRIPTOR.package}.Farcall/Invoke", "/inference.GRPCInferenceService/ModelInfer"],
)
def test_a_call_without_its_request_is_refused(channel, method):
    with pytest.raises(grpc.RpcError, match="ended without a request"):
        channel.stream_unary(method)(iter([]), timeout=30)
