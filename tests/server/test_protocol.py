"""The gRPC methods, as a client in another language meets them."""

import hashlib

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from farcall.client import load_request
from farcall.transport.channels import method_of
from farcall_protos.v1 import service_pb2 as pb
from farcall_protos.v1.session_pb2 import ClientFrame, Failure, Request
from farcall_protos.v1.values_pb2 import DataType, Values
from farcall_session.frames import PROTOCOL_VERSION
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.raw_session import RawSession
from tests.support.workbench import WORKBENCH

LOAD = load_request(WORKBENCH, None, "float32")
FLOAT32 = {"code": DataType.FLOAT, "bits": 32}


@pytest.fixture(scope="module", autouse=True)
def uploaded(server):
    with server.connect() as session:
        yield session.load(WORKBENCH)


def values(*python_values):
    encode_values(python_values, message := Values())
    return message


def call(function, *args):
    return {"machine": 0, "function": function, "arguments": values(*args)}


def status_of(action):
    with pytest.raises(grpc.RpcError) as caught:
        action()
    return caught.value.code().name, caught.value.details()


def test_describe_and_reflection(channel):
    description = method_of(channel, "Describe")(pb.DescribeRequest())
    assert description.protocol_version == PROTOCOL_VERSION
    assert description.targets[0].kind == "llvm"
    assert {"add", "test.pid"} <= set(description.kernels)
    assert description.limits.max_sessions > 0
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"farcall.v1.Farcall", "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol("farcall.v1.Farcall").service[0].method


def test_unary_invoke(channel):
    invoke, x = method_of(channel, "Invoke"), np.arange(50_000.0)
    answer = invoke(pb.InvokeRequest(executable=LOAD, arguments=values(x)))
    assert np.array_equal(decode_values(answer.result)[0], x + 1)
    for request, code in [
        (pb.InvokeRequest(), "INVALID_ARGUMENT"),
        (pb.InvokeRequest(executable=LOAD), "INVALID_ARGUMENT"),
        (pb.InvokeRequest(executable=LOAD, function="absent"), "NOT_FOUND"),
        (pb.InvokeRequest(executable={"digest": "0" * 64}), "NOT_FOUND"),
        (
            pb.InvokeRequest(executable=LOAD, function="test.fail", arguments=values("é" * 99_999)),
            "ABORTED",
        ),
    ]:
        assert status_of(lambda: invoke(request))[0] == code  # noqa: B023


@pytest.mark.parametrize("is_published", [False, True])
@pytest.mark.parametrize("request_id", [2**56 - 1, 2**56, 2**64 - 1])
def test_a_streams_values_bear_its_id_however_large(server, channel, request_id, is_published):
    stream = call("generate", "large-ids", 20) | {"stream": {"credit": 20}}
    with server.connect() as owner, RawSession(channel, restore=[LOAD]) as raw:
        if is_published:
            owner.publish("large-ids", WORKBENCH)
            stream["model"] = {"name": "large-ids"}
        raw.send(ClientFrame(requests=[{"id": request_id, "call": stream}]))
        for number, reply in zip(range(1, 21), raw.replies(), strict=False):
            assert (reply.id, decode_values(reply.values)) == (request_id, [number])
        if is_published:
            owner.remove_model("large-ids")
    assert number == 20


def test_a_newer_protocol_is_refused_naming_both(channel):
    code, details = status_of(lambda: RawSession(channel, protocol_version=PROTOCOL_VERSION + 1))
    assert code == "INVALID_ARGUMENT"
    assert f"version {PROTOCOL_VERSION + 1}" in details
    assert f"version {PROTOCOL_VERSION}" in details


@pytest.mark.parametrize("digest", ["../x", "/etc/passwd", "A" * 64, "0" * 63, "0" * 64 + "\n", ""])
def test_a_digest_is_no_path(channel, digest):
    blob = {"digest": digest, "size": 1}
    for method, request in [
        ("FindMissingBlobs", pb.FindMissingBlobsRequest(blobs=[blob])),
        ("UploadBlob", iter([pb.UploadBlobRequest(blob=blob, chunk=b"x")])),
        ("Invoke", pb.InvokeRequest(executable={"digest": digest})),
    ]:
        assert status_of(lambda: method_of(channel, method)(request))[0] == "INVALID_ARGUMENT"  # noqa: B023


@pytest.mark.parametrize("sent", [b"abd", b"ab", b"abcd"])
def test_an_upload_must_match_its_announcement(channel, sent):
    blob = {"digest": hashlib.sha256(b"abc").hexdigest(), "size": 3}
    upload = iter([pb.UploadBlobRequest(blob=blob, chunk=sent)])
    assert status_of(lambda: method_of(channel, "UploadBlob")(upload))[0] == "INVALID_ARGUMENT"
    assert method_of(channel, "FindMissingBlobs")(pb.FindMissingBlobsRequest(blobs=[blob])).digests


@pytest.mark.parametrize(
    ("shape", "size", "message"),
    [
        ([-1, 4], 16, "[-1, 4] came"),
        ([2, 2], 15, "16 bytes, but 15 came"),
        ([2**40] * 2, 0, "2**63"),
    ],
)
def test_impossible_tensors(channel, shape, size, message):
    tensor = {"dtype": FLOAT32, "shape": shape, "data": bytes(size)}
    with RawSession(channel, restore=[LOAD]) as raw:
        failure = raw.ask(
            id=1, call={"machine": 0, "arguments": {"table": [{"tensor": tensor}]}}
        ).failure
        assert failure.kind == Failure.INVALID_ARGUMENT
        assert message in failure.message
        assert decode_values(raw.ask(id=2, call=call("main", 1)).values) == [2]


def test_resuming_repeats_replies_and_never_requests(channel):
    first = RawSession(channel, restore=[LOAD])
    first.ask(id=1, call=call("test.count", "a"))
    original = first.ask(id=2, call=call("test.count", "a"))
    first.drop()
    with RawSession(channel, 1, session_id=first.opened.session_id) as second:
        assert second.opened.last_request == 2
        assert next(second.replies()) == original
        code, details = status_of(lambda: second.ask(id=2, call=call("test.count", "a")))
    assert (code, details) == ("INVALID_ARGUMENT", "request 2 came after 2")
    assert (
        status_of(lambda: RawSession(channel, session_id=first.opened.session_id))[0] == "NOT_FOUND"
    )


def test_a_cancel_may_come_before_its_call(channel):
    with RawSession(channel, restore=[LOAD]) as raw:
        early = pb.CancelRequest(session_id=raw.opened.session_id, cancellations=[{"id": 1}])
        method_of(channel, "Cancel")(early)
        assert raw.ask(id=1, call=call("spin")).failure.kind == Failure.CANCELLED


def messages(descriptor, depth=0):
    """Any message of a type, as a dict, with the numbers that tend to find faults."""

    def field_values(field):
        if field.message_type is not None:
            one = st.deferred(lambda: messages(field.message_type, depth + 1))
        elif field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT):
            one = st.sampled_from([0.0, 0.001, -1.0, float("nan"), float("inf"), 1e300])
        elif field.type == field.TYPE_STRING:
            one = st.sampled_from(["", "main", "echo", "llvm", "x", "\0", LOAD.digest])
        elif field.type == field.TYPE_BYTES:
            one = st.binary(max_size=8)
        elif field.type == field.TYPE_BOOL:
            one = st.booleans()
        else:
            wide = field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64)
            unsigned = field.cpp_type in (field.CPPTYPE_UINT32, field.CPPTYPE_UINT64)
            top = 2 ** ((64 if wide else 32) - (not unsigned)) - 1
            one = st.sampled_from(
                [0, 0, 1, 2, 4, 8, 32, top, top // 2, *([] if unsigned else [-1])]
            )
        return st.lists(one, max_size=2) if field.is_repeated else one

    fields = [
        f
        for f in descriptor.fields
        if not (f.message_type and f.message_type.GetOptions().map_entry)
    ]
    optional = {field.name: field_values(field) for field in fields if depth < 6}
    return st.fixed_dictionaries({}, optional=optional)


def operations():
    choices = Request.DESCRIPTOR.oneofs_by_name["operation"].fields
    return st.one_of(st.fixed_dictionaries({f.name: messages(f.message_type, 1)}) for f in choices)


@st.composite
def damaged_frames(draw):
    data = bytearray(
        ClientFrame(
            requests=[{"id": 1, "call": call("echo", np.ones(2), (1, "a"))}]
        ).SerializeToString()
    )
    for _ in range(draw(st.integers(1, 3))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.integers(1, len(data) * 4))])


@pytest.fixture(scope="module")
def fuzzed(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def check_only_typed_errors(channel, frames):
    last = 2**64 - 1
    with RawSession(channel, restore=[LOAD]) as raw:
        for frame in frames:
            raw.send(frame)
        # Whatever is unfinished is stopped, so that a last call shows that the session lives.
        ids = (request.id for f in frames if not isinstance(f, bytes) for request in f.requests)
        raw.send(ClientFrame(abandon=True, cancellations=[{"id": n} for n in ids if n < last]))
        raw.send(ClientFrame(requests=[{"id": last, "call": call("echo", "alive")}]))
        try:
            for reply in raw.replies():
                if reply.HasField("failure"):
                    assert reply.failure.kind not in (Failure.INTERNAL, Failure.UNAVAILABLE), reply
                if reply.id == last:
                    break
        except grpc.RpcError as status:
            assert status.code() == grpc.StatusCode.INVALID_ARGUMENT, status.details()


FRAMES = messages(ClientFrame.DESCRIPTOR).map(lambda fields: ClientFrame(**fields))


@settings(max_examples=60)
@given(frames=st.lists(FRAMES | damaged_frames() | st.binary(max_size=30), min_size=1, max_size=2))
def test_malformed_frames_get_typed_errors(fuzzed, frames):
    check_only_typed_errors(fuzzed, frames)


@settings(max_examples=25)
@given(requests=st.lists(operations(), min_size=8, max_size=8))
@pytest.mark.slow
def test_senseless_requests_get_typed_errors(fuzzed, requests):
    with RawSession(fuzzed, restore=[LOAD]) as raw:
        for number, request in enumerate(requests, 1):
            reply = raw.ask(id=number, timeout=0.2, **request)
            if reply.HasField("failure"):
                assert reply.failure.kind not in (Failure.INTERNAL, Failure.UNAVAILABLE), reply


def test_one_message_cannot_keep_the_front_busy(channel):
    many = [{"id": 1}] * 70_000
    with RawSession(channel) as raw:
        request = pb.CancelRequest(session_id=raw.opened.session_id, cancellations=many)
        assert status_of(lambda: method_of(channel, "Cancel")(request))[0] == "INVALID_ARGUMENT"
        raw.send(ClientFrame(cancellations=many))
        assert "65,536" in status_of(lambda: next(raw.replies()))[1]
