"""Bare grpcio, with no protobuf, checks or worker: bytes in, the same bytes out."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

CHUNK = 1 << 20


class Echo:
    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._unary = self._channel.unary_unary("/Echo/Unary")
        self._chunked = self._channel.stream_stream("/Echo/Chunked")

    def unary(self, array: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._unary(array.tobytes()), array.dtype)

    def chunked(self, array: np.ndarray) -> np.ndarray:
        data, echoed, filled = array.view(np.uint8), np.empty_like(array), 0
        chunks = (data[start : start + CHUNK].tobytes() for start in range(0, len(data), CHUNK))
        for chunk in self._chunked(chunks):
            echoed.view(np.uint8).data[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return echoed


def _echo_chunks(chunks: Iterator[bytes], context: object) -> Iterator[bytes]:
    """As a call must, it has all of its input before it answers."""
    return iter(list(chunks))


def _serve() -> None:
    handlers = {
        "Unary": grpc.unary_unary_rpc_method_handler(lambda data, context: data),
        "Chunked": grpc.stream_stream_rpc_method_handler(_echo_chunks),
    }
    service = grpc.method_handlers_generic_handler("Echo", handlers)
    server = grpc.server(ThreadPoolExecutor(2), [service])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    sys.stdin.read()
    server.stop(0).wait()


if __name__ == "__main__":
    _serve()
