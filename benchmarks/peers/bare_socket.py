"""The floor: floats go over a TCP socket, numpy adds one in place, and they come back."""

import socket
import sys
import threading

import numpy as np


class BareSocket:
    """A client of a server that knows the size already, and checks nothing."""

    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self._socket = _without_delay(socket.create_connection((host, int(port))))

    def __call__(self, array: np.ndarray) -> np.ndarray:
        self._socket.sendall(array)
        _fill(self._socket, result := np.empty_like(array))
        return result


def _without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _fill(connection: socket.socket, array: np.ndarray) -> bool:
    return connection.recv_into(array, 0, socket.MSG_WAITALL) == array.nbytes


def _serve(listener: socket.socket, size: int) -> None:
    connection, array = _without_delay(listener.accept()[0]), np.empty(size, np.float32)
    while _fill(connection, array):
        array += 1
        connection.sendall(array)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=_serve, args=(server, int(sys.argv[1])), daemon=True).start()
        print(server.getsockname()[1], flush=True)
        sys.stdin.read()
