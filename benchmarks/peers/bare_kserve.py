"""The least that a KServe server on grpc.aio can do, if its model runs in another process.

It parses and checks nothing: the last 64 bytes of a request are its tensor, and so are a reply's.
"""

import asyncio
import os
import socket
from collections import deque

import grpc
import numpy as np
import onnxruntime
import uvloop

from benchmarks.add_one import ADD_ONE_MODEL
from farcall_protos.v1.kserve_pb2 import ModelInferResponse

SIZE = 64
HEAD = ModelInferResponse(
    outputs=[{"name": "y", "datatype": "FP32", "shape": [16]}], raw_output_contents=[bytes(SIZE)]
).SerializeToString()[:-SIZE]


def work(front: socket.socket) -> None:
    session = onnxruntime.InferenceSession(ADD_ONE_MODEL.SerializeToString())
    while data := front.recv(SIZE):
        front.send(session.run(None, {"x": np.frombuffer(data, np.float32)})[0])


async def serve(worker: socket.socket) -> None:
    loop, waiting = asyncio.get_running_loop(), deque()

    async def infer(request: bytes, context: object) -> bytes:
        waiting.append(result := loop.create_future())
        worker.send(request[-SIZE:])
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
        work(theirs)
