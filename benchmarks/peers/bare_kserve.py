"""The least that a KServe server on grpc.aio can do: give every call the same ready answer."""

import grpc
import numpy as np
import uvloop

from farcall_protos.v1.kserve_pb2 import ModelInferResponse

ANSWER = ModelInferResponse(
    outputs=[{"name": "y", "datatype": "FP32", "shape": [16]}],
    raw_output_contents=[np.arange(1, 17, dtype=np.float32).tobytes()],
).SerializeToString()


async def infer(request: bytes, context: object) -> bytes:
    return ANSWER


async def serve() -> None:
    server = grpc.aio.server()
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    handler = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server.add_generic_rpc_handlers([handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve())
