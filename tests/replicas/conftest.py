from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import Server


@pytest.fixture(scope="session")
def pair(server):
    """Two servers on one port, as the addresses of one name are."""

    def start(host):
        return Server(host=host, port=server.port)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(start, ["127.0.0.2", "127.0.0.3"])
    with first, second:
        yield first, second
