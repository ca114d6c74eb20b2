"""A loopback TCP relay that can delay, throttle, count and cut what passes through it."""

import queue
import socket
import struct
import threading
import time
from contextlib import suppress


class Relay:
    """Listens at `address` and forwards to `target`. `rate` is in bytes a second, on the way up."""

    def __init__(self, target, round_trip=0.0, rate=None, listen=("127.0.0.1", 0)):
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._delay = round_trip / 2
        self._rate = rate
        self._listener = socket.create_server(listen)
        if rate:  # or the kernel's buffers would swallow the transfer
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.port = self._listener.getsockname()[1]
        self.address = f"{listen[0]}:{self.port}"
        self.refusing = False
        self.bytes = {"up": 0, "down": 0}
        self._sockets = set()
        _spawn(self._accept)

    @property
    def total_bytes(self):
        return sum(self.bytes.values())

    def cut(self):
        """Break every open connection. New ones are let through, unless `refusing` is set."""
        for each in list(self._sockets):
            # With a reset: after a mere end of file, gRPC waits for a write that is blocked.
            with suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            _hang_up(each)

    def close(self):
        _hang_up(self._listener)
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, suppress(OSError):
            if self.refusing:
                return
            with socket.create_connection(self._target) as server:
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets |= {client, server}
                down = _spawn(self._pump, server, client, "down")
                self._pump(client, server, "up")
                down.join()
                self._sockets -= {client, server}

    def _pump(self, source, destination, direction):
        held = queue.SimpleQueue()
        sender = _spawn(self._send_when_due, held, destination)
        throttled = self._rate and direction == "up"
        with suppress(OSError):
            while data := source.recv(1 << 16 if throttled else 1 << 20):
                self.bytes[direction] += len(data)
                held.put((time.perf_counter() + self._delay, data))
                if throttled:
                    time.sleep(len(data) / self._rate)
        held.put(None)
        sender.join()

    def _send_when_due(self, held, destination):
        with suppress(OSError):
            for due, data in iter(held.get, None):
                if (wait := due - time.perf_counter()) > 0:
                    time.sleep(wait)
                destination.sendall(data)
        _hang_up(destination)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _spawn(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
