"""What each of the largest legal requests costs other clients, and the front's memory.

Each has a fresh server. Another process makes small calls through the front meanwhile. To run
only some, set CASES to a pattern of their names.
"""

import asyncio
import hashlib
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub, add_HealthServicer_to_server

import farcall
from benchmarks.harness import Figure, Report, main
from farcall.transport.channels import method_of
from farcall_protos.v1 import service_pb2 as pb
from farcall_protos.v1.kserve_pb2 import ModelInferRequest
from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_protos.v1.session_pb2 import ClientFrame, Failure, Load, Request
from farcall_server.bounds import MAX_BLOBS, MAX_MACHINES
from farcall_session.frames import MAX_FRAME_ENTRIES
from farcall_vm.wire.values import encode_values
from tests.support.http_client import Http
from tests.support.raw_session import RawSession
from tests.support.served import identity
from tests.support.servers import Server
from tests.support.workbench import WORKBENCH

MIB = 1 << 20
LARGEST = 255 * MIB - 1024
# Below this, what the front keeps for each entry outweighs the request's own bytes.
LEAST_COMPARED = 8 * MIB
# A growth that is within this factor of the bare server's counts as equal to it.
_NOISE = 1.02
_ANY_SIZE = [("grpc.max_receive_message_length", -1)]
_SPAWN = multiprocessing.get_context("spawn")
DIGESTS = {hashlib.sha256(b"%d" % n).hexdigest(): b"%d" % n for n in range(MAX_BLOBS - 1)}


class Sender:
    """The ways to send a large request. Each checks its answer, and gives the request's size."""

    def __init__(self, server: Server, channel: grpc.Channel) -> None:
        self.server, self.channel = server, channel

    def kserve(self, datatype: str, count: int, raw: bytes = b"", **contents: object) -> int:
        tensor = {"name": "x", "datatype": datatype, "shape": [count], "contents": contents or None}
        request = ModelInferRequest(model_name="echo", inputs=[tensor])
        request.raw_input_contents.extend([raw] if raw else [])
        infer = self.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        data = request.SerializeToString()
        assert infer(data).endswith(raw or bytes(4 * count))
        return len(data)

    def http_binary(self) -> int:
        tensor = {"name": "x", "datatype": "UINT8", "shape": [LARGEST]}
        tensor["parameters"] = {"binary_data_size": LARGEST}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        headers = {"Inference-Header-Content-Length": str(len(head))}
        answer = Http(self.server).call("echo", head + bytes(LARGEST), "infer", headers)
        assert answer.body.endswith(bytes(LARGEST))
        return LARGEST

    def http_json(self, value: bytes, at_once: int = 1) -> int:
        def call(body: bytes) -> None:
            with Http(self.server).open("POST", "/v2/models/echo/generate", body) as response:
                answer = response.read()
            assert len(answer) == len(value) + 12 and answer.startswith(value, 11)

        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(call, [b'{"x":%b}' % value] * at_once))
        return at_once * len(value)

    def invoke(self, value: object) -> int:
        request = pb.InvokeRequest(model={"name": "echo"})
        encode_values([value], request.arguments)
        invoke = method_of(self.channel, "Invoke", unparsed=True)
        answer = invoke(data := request.SerializeToString())
        assert pb.InvokeResponse.FromString(answer).result == request.arguments
        return len(data)

    def session(self, transport: str, value: object, *, of_model: bool) -> int:
        with self.server.connect(transport=transport) as session:
            echo = session.model("echo") if of_model else session.load(identity)
            assert len(result := echo(value)) == len(value) and result[-1] == value[-1]
        return len(value)

    def replica(self, value: bytes) -> int:
        with farcall.replicas([self.server.address]) as replicas:
            assert replicas.load(identity)(value) == value
        return len(value)

    def upload(self) -> int:
        blob = {"digest": hashlib.sha256(bytes(LARGEST)).hexdigest(), "size": LARGEST}
        message = pb.UploadBlobRequest(blob=blob, chunk=bytes(LARGEST))
        method_of(self.channel, "UploadBlob")(iter([message]))
        return LARGEST

    def full_frame(self, outcomes: set[int], **request: object) -> int:
        """`outcomes` are the kinds of failure that are due, where 0 stands for none."""
        frame, like = ClientFrame(), Request(**request)
        for number in range(1, MAX_FRAME_ENTRIES + 1):
            like.id = number
            frame.requests.append(like)
        with RawSession(self.channel, restore=[Load(digest=WORKBENCH.digest)]) as session:
            session.send(frame)
            for count, reply in enumerate(islice(session.replies(), MAX_FRAME_ENTRIES), 1):
                assert reply.failure.kind in outcomes, reply
                if count % 1024 == 0:
                    session.send(ClientFrame(acknowledged=count))
        assert count == MAX_FRAME_ENTRIES
        return frame.ByteSize()

    def echoes(self, size: int) -> int:
        arguments = {"table": [{"text": "x" * size}]}
        return self.full_frame({0}, call={"function": "echo", "arguments": arguments})

    def queue(self) -> int:
        """All wait behind the first, until they time out together."""
        with self.server.connect() as session:
            session.publish("bench", WORKBENCH)
        call = {"model": {"name": "bench"}, "function": "spin"}
        return self.full_frame({Failure.TIMEOUT, Failure.RESOURCE_EXHAUSTED}, call=call, timeout=5)

    def cancel(self) -> int:
        with RawSession(self.channel) as session:
            request = pb.CancelRequest(session_id=session.opened.session_id)
            for number in range(MAX_FRAME_ENTRIES):
                request.cancellations.add(id=number + 1, direct=True)
            method_of(self.channel, "Cancel")(request)
        return request.ByteSize()

    def restore(self) -> int:
        loads = [Load(machine=n, digest=d) for n, d in enumerate(islice(DIGESTS, MAX_MACHINES))]
        with RawSession(self.channel, restore=loads):
            return sum(load.ByteSize() for load in loads)

    def publish(self) -> int:
        listing = pb.FindMissingBlobsRequest(blobs=[{"digest": digest} for digest in DIGESTS])
        assert not method_of(self.channel, "FindMissingBlobs")(listing).digests
        spec = ModelSpec(name="wide", executable={"digest": WORKBENCH.digest, "blobs": DIGESTS})
        assert method_of(self.channel, "Publish")(spec).version == 1
        return spec.ByteSize()


def _numbers(size: int) -> bytes:
    return b"[%b0.5]" % (b"0.5," * (size // 4))


Cases = dict[str, Callable[[Sender], int]]
# grpcio alone holds each of these three times, so none is asked to grow less than a bare server.
IN_ONE_MESSAGE: Cases = {
    "KServe, a million strings": lambda s: s.kserve("BYTES", 10**6, b"\5\0\0\0hello" * 10**6),
    "KServe, 64 MiB typed": lambda s: s.kserve("FP32", 16 * MIB, fp32_contents=[0] * (16 * MIB)),
    "KServe, 255 MiB raw": lambda s: s.kserve("UINT8", LARGEST, bytes(LARGEST)),
    "Invoke, 255 MiB raw": lambda s: s.invoke(np.zeros(LARGEST, np.uint8)),
    "Invoke, a million values": lambda s: s.invoke(list(range(10**6))),
    "gRPC session, 255 MiB of bytes": lambda s: s.session("grpc", bytes(LARGEST), of_model=False),
    "gRPC session, 65,536 calls of 4 kB": lambda s: s.echoes(4000),
    "replica, 255 MiB of bytes": lambda s: s.replica(bytes(LARGEST)),
    "upload, one message of 255 MiB": Sender.upload,
}
CASES: Cases = IN_ONE_MESSAGE | {
    "HTTP, 255 MiB binary": Sender.http_binary,
    "HTTP, a string of 255 MiB": lambda s: s.http_json(b'"%b"' % (b"x" * LARGEST)),
    "HTTP, five of 20 MiB of numbers": lambda s: s.http_json(_numbers(20 * MIB), 5),
    "gRPC session, a tensor of 2 GiB": lambda s: s.session(
        "grpc", np.zeros(2048 * MIB, np.uint8), of_model=False
    ),
    "gRPC session, 65,536 tiny calls": lambda s: s.echoes(1),
    "gRPC session, 65,536 calls queued for a model": Sender.queue,
    "Unix session, 255 MiB of bytes": lambda s: s.session("unix", bytes(LARGEST), of_model=True),
    "Unix session, a tensor of 2 GiB": lambda s: s.session(
        "unix", np.zeros(2048 * MIB, np.uint8), of_model=True
    ),
    "65,536 cancellations": Sender.cancel,
    "8,192 executables to restore": Sender.restore,
    "16,384 blobs to publish": Sender.publish,
}


def _stand_by(pipe: Connection) -> None:
    """For each server, until it is told to stop: the longest wait of each kind."""
    while order := pipe.recv():
        address, has_model = order
        with ExitStack() as stack:
            check = HealthStub(stack.enter_context(grpc.insecure_channel(address))).Check
            asks = {"health check": partial(check, HealthCheckRequest())}
            if has_model:
                session = stack.enter_context(farcall.connect(address, transport="grpc"))
                asks["call"] = partial(session.model("other"), 1)
            for ask in asks.values():
                ask()
            pipe.send(None)
            with ThreadPoolExecutor(len(asks)) as threads:
                longest = list(threads.map(lambda ask: _longest(ask, pipe), asks.values()))
        pipe.recv()
        pipe.send(dict(zip(asks, longest, strict=True)))


def _longest(ask: Callable[[], object], pipe: Connection) -> float:
    longest = 0.0
    while not pipe.poll(0.005):
        start = time.perf_counter()
        ask()
        longest = max(longest, time.perf_counter() - start)
    return longest


@dataclass(frozen=True)
class Cost:
    """What one request did to a server."""

    size: int
    growth: int
    waits: dict[str, float]  # the longest of each kind, in seconds

    def figures(self, name: str, wait: float | None, growth: float | None) -> list[Figure]:
        """With those targets."""
        return [
            *(Figure(f"{name}: longest {k}, ms", s * 1e3, wait) for k, s in self.waits.items()),
            Figure(f"{name}: growth / request", self.growth / self.size, growth)
            if self.size >= LEAST_COMPARED
            else Figure(f"{name}: growth, MB", self.growth / 1e6),
        ]


def _memory(status: Path, key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", status.read_text())[0]) << 10


def _watch(pid: int, pipe: Connection, send: Callable[[], int]) -> Cost:
    """The bystander must have been given the server's address."""
    pipe.recv()
    front = Path(f"/proc/{pid}")
    (front / "clear_refs").write_text("5")  # Resets the high-water mark.
    before = _memory(front / "status", "VmRSS")
    try:
        size = send()
        time.sleep(0.3)  # Letting go of it takes time too.
    finally:
        pipe.send(None)
        waits = pipe.recv()
    return Cost(size, _memory(front / "status", "VmHWM") - before, waits)


def _measure(name: str, store: str, pipe: Connection) -> Cost:
    with (
        Server(http_port=0, store=store) as server,
        grpc.insecure_channel(server.address, _ANY_SIZE) as channel,
    ):
        with server.connect() as session:
            session.load(WORKBENCH)
            for model in ("echo", "other"):
                session.publish(model, identity)
        pipe.send((server.address, True))
        return _watch(server.process.pid, pipe, lambda: CASES[name](Sender(server, channel)))


def _serve_bare_echo(pipe: Connection) -> None:
    """Sends its port, and serves until it is told to stop."""

    async def echo(data: bytes, context: object) -> bytes:
        return data

    async def serve() -> None:
        server = grpc.aio.server(options=_ANY_SIZE)
        handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
        add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        pipe.send(port)
        await asyncio.to_thread(pipe.recv)
        await server.stop(0)

    asyncio.run(serve())


def _measure_bare_echo(size: int, bystander: Connection) -> Cost:
    """What grpcio's own copies of one message cost."""

    def send() -> int:
        assert channel.unary_unary("/bare/Echo")(bytes(size)) == bytes(size)
        return size

    pipe, theirs = _SPAWN.Pipe()
    (process := _SPAWN.Process(target=_serve_bare_echo, args=[theirs], daemon=True)).start()
    with grpc.insecure_channel(address := f"127.0.0.1:{pipe.recv()}", _ANY_SIZE) as channel:
        bystander.send((address, False))
        cost = _watch(process.pid or 0, bystander, send)
    pipe.send(None)
    process.join()
    return cost


def run() -> Report:
    report = Report("Bystanders")
    pipe, theirs = _SPAWN.Pipe()
    _SPAWN.Process(target=_stand_by, args=[theirs], daemon=True).start()
    bare = [_measure_bare_echo(size, pipe) for size in (9 * 10**6, 64 * MIB, LARGEST)]
    for cost in bare:
        report.figures += cost.figures(f"bare grpcio echo, {cost.size / MIB:.0f} MiB", None, None)
    with tempfile.TemporaryDirectory() as store:
        (blobs := Path(store, "blobs")).mkdir()
        for digest, data in DIGESTS.items():
            (blobs / digest).write_bytes(data)
        for name in filter(re.compile(os.environ.get("CASES", "")).search, CASES):
            cost, growth = _measure(name, store, pipe), 3.0
            if name in IN_ONE_MESSAGE:
                like = min(bare, key=lambda each: abs(each.size - cost.size))
                growth = max(growth, _NOISE * like.growth / like.size)
            report.figures += cost.figures(name, 250, growth)
    pipe.send(None)
    return report


if __name__ == "__main__":
    main(run)
