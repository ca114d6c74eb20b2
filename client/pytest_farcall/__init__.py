"""pytest fixtures that give tests a farcall server.

pytest imports this in every suite, so it lies outside `farcall`, which only a fixture imports.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import farcall

# Each is a flag, as in --farcall-server, and a setting, as in farcall_server.
_OPTIONS = {
    "server": ("HOST:PORT", "Use this running server, and start none."),
    "image": ("IMAGE", "Run the private server in a container of this Docker image."),
    "token_file": ("FILE", "Holds the running server's token. FARCALL_TOKEN works too."),
    "tls_ca": ("FILE", "Use TLS, trusting this authority."),
    "client_cert": ("FILE", "For mutual TLS."),
    "client_key": ("FILE", "For mutual TLS."),
}
_TLS_HELP = "Use TLS, trusting the public authorities."


@dataclass(frozen=True)
class Server:
    """The server that the tests use, and what it takes to reach it."""

    address: str
    token: str | None = field(repr=False)  # pytest prints the fixtures of a test that fails.
    tls: bool | farcall.TLS | None = None

    def connect(self, **options: Any) -> farcall.Session:
        """Open a session. The keywords are those of `farcall.connect`."""
        import farcall

        options = {"token": self.token, "tls": self.tls, **options}
        return farcall.connect(self.address, **options)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("farcall")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--farcall-{name.replace('_', '-')}", metavar=metavar, help=text)
        parser.addini(f"farcall_{name}", text)
    group.addoption("--farcall-tls", action="store_true", help=_TLS_HELP)
    parser.addini("farcall_tls", _TLS_HELP, type="bool")


@pytest.fixture(scope="session")
def farcall_server_options() -> dict[str, Any]:
    """Keywords for `farcall.launch`. Override this to set up the private server."""
    return {}


@pytest.fixture(scope="session")
def farcall_server(
    pytestconfig: pytest.Config, farcall_server_options: dict[str, Any]
) -> Iterator[Server]:
    """One server for the test run, with `address`, `token`, `tls` and `connect()`."""
    import farcall

    with ExitStack() as stack:
        try:
            server = _open_server(pytestconfig, farcall_server_options, stack)
        except farcall.Error as error:
            raise pytest.fail.Exception(f"farcall_server: {error}", pytrace=False) from None
        yield server


@pytest.fixture
def farcall_session(farcall_server: Server) -> Iterator[farcall.Session]:
    """A session of this test's own, which is closed after it."""
    with farcall_server.connect() as session:
        yield session


def _open_server(config: pytest.Config, options: dict[str, Any], stack: ExitStack) -> Server:
    import farcall
    from farcall_session.auth import read_token

    # A flag for either one overrides the settings for both.
    address, image = config.getoption("farcall_server"), config.getoption("farcall_image")
    if address is None and image is None:
        address, image = config.getini("farcall_server"), config.getini("farcall_image")
    if address and image:
        raise farcall.InvalidArgument("name a running server or an image, but not both")
    if not address:
        owner = stack.enter_context(
            farcall.launch(**options | ({"docker": image} if image else {}))
        )
        return Server(str(owner.address), owner.token, options.get("tls"))

    token_file = _path(config, "farcall_token_file")
    token = read_token(token_file) if token_file else os.environ.get("FARCALL_TOKEN")
    files = [_path(config, f"farcall_{name}") for name in ("tls_ca", "client_cert", "client_key")]
    use_tls = any(files) or config.getoption("farcall_tls") or config.getini("farcall_tls")
    server = Server(address, token, farcall.TLS(*files) if use_tls else None)
    server.connect().close()  # pytest remembers a failure, so no other test waits for the server.
    return server


def _path(config: pytest.Config, name: str) -> str | None:
    """Relative to where it was written, since a test may change the working directory."""
    if given := config.getoption(name):
        folder = config.invocation_params.dir
    elif given := config.getini(name):
        folder = config.inipath.parent if config.inipath else config.rootpath
    else:
        return None
    return os.path.join(folder, os.path.expanduser(given))
