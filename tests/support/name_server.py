"""A DNS server on loopback that gives the same IPv4 addresses for every name."""

import socket
import socketserver
import struct
import threading

_A = 1


class NameServer(socketserver.UDPServer):
    def __init__(self, addresses):
        super().__init__(("127.0.0.1", 0), None)
        self.addresses = addresses
        self.asked_types = set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def name(self, port):
        """In gRPC's notation, which says what server to ask."""
        return f"dns://127.0.0.1:{self.server_address[1]}/replicas.test:{port}"

    def finish_request(self, request, client):
        query, connection = request
        question = query[12 : query.index(0, 12) + 5]
        (kind,) = struct.unpack("!H", question[-4:-2])
        self.asked_types.add(kind)
        # Each record points back at the question's name, and may not be cached.
        record = struct.pack("!HHHIH", 0xC00C, _A, 1, 0, 4)
        answers = [record + socket.inet_aton(ip) for ip in self.addresses if kind == _A]
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0)
        connection.sendto(b"".join([header, question, *answers]), client)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
