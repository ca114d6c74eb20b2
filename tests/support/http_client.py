"""Plain HTTP requests to a test server."""

import http.client
import json
import socket
from typing import Any, NamedTuple


class Answer(NamedTuple):
    status: int
    body: Any  # parsed, if it is JSON
    headers: http.client.HTTPMessage


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Http:
    """A client of a server's HTTP port, with a connection for each request."""

    def __init__(self, server=None, port=None, tls=None):
        self.port = port or server.describe().http_port
        self.address = f"127.0.0.1:{self.port}"
        self._tls = tls

    def open(self, method, path, body=None, headers=None):
        """The response, whose closing closes the connection."""
        if self._tls is None:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        else:
            connection = http.client.HTTPSConnection("localhost", self.port, context=self._tls)
        if isinstance(body, dict | list):
            body = json.dumps(body)
        connection.request(method, path, body, {"Connection": "close", **(headers or {})})
        return connection.getresponse()

    def ask(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as response:
            data = response.read()
        is_json = data and response.headers["Content-Type"] == "application/json"
        return Answer(response.status, strict_json(data) if is_json else data, response.headers)

    def get(self, path, headers=None):
        return self.ask("GET", path, None, headers)

    def call(self, model, body, action="generate", headers=None):
        return self.ask("POST", f"/v2/models/{model}/{action}", body, headers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)
