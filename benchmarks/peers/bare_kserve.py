"""The least that a KServe server on grpc.aio can do, if its model runs in another process.

It parses, checks and counts nothing: it knows where a request's tensors lie, and a reply's head.
Without an argument it adds one to 16 floats. Given MiniLM's path and a number of threads, it runs
whatever calls of 1 x 16 tokens are waiting as one batch.
"""

import asyncio
import os
import socket
import sys
from collections import deque
from contextlib import suppress

import grpc
import numpy as np
import onnxruntime
import uvloop

from benchmarks.add_one import ADD_ONE_MODEL
from farcall_protos.v1.kserve_pb2 import ModelInferResponse

IS_TINY = len(sys.argv) == 1
# A request ends with its tensors. Each of MiniLM's three has a header of three bytes.
TAIL, OUTPUT, SHAPE = (64, "y", [16]) if IS_TINY else (3 * 131, "last_hidden_state", [1, 16, 384])
SIZE = 4 * int(np.prod(SHAPE))
HEAD = ModelInferResponse(
    outputs=[{"name": OUTPUT, "datatype": "FP32", "shape": SHAPE}],
    raw_output_contents=[bytes(SIZE)],
).SerializeToString()[:-SIZE]


def add_one(front: socket.socket) -> None:
    session = onnxruntime.InferenceSession(ADD_ONE_MODEL.SerializeToString())
    while data := front.recv(TAIL):
        front.send(session.run(None, {"x": np.frombuffer(data, np.float32)})[0])


def embed(front: socket.socket) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[2])
    # As in farcall: between runs, the cores are for the front and the clients.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    names = [value.name for value in session.get_inputs()]
    while data := front.recv(TAIL):
        with suppress(BlockingIOError):
            while more := front.recv(TAIL, socket.MSG_DONTWAIT):
                data += more
        tensors = np.frombuffer(data, np.uint8).reshape(-1, 3, 131)[:, :, 3:].swapaxes(0, 1).copy()
        for row in session.run(None, dict(zip(names, tensors.view(np.int64), strict=True)))[0]:
            front.send(row)


async def serve(worker: socket.socket) -> None:
    loop, waiting = asyncio.get_running_loop(), deque()

    async def infer(request: bytes, context: object) -> bytes:
        waiting.append(result := loop.create_future())
        worker.send(request[-TAIL:])
        return HEAD + await result

    loop.add_reader(worker, lambda: waiting.popleft().set_result(worker.recv(SIZE)))
    server = grpc.aio.server()
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    handler = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server.add_generic_rpc_handlers([handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        theirs.close()
        uvloop.run(serve(ours))
    else:
        ours.close()
        (add_one if IS_TINY else embed)(theirs)
