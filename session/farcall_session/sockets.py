"""The options that both ends of a direct TCP link set."""

import socket

# As gRPC's pings do by default, these find a vanished peer in half a minute.
_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 2}


def tune_tcp(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _OPTIONS.items():
        if hasattr(socket, name):  # A client's system may lack some.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
