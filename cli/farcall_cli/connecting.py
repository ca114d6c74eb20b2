"""The flags that say which server a command talks to."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

import farcall
from farcall_session.auth import check_token, read_token

Server: TypeAlias = Annotated[
    str | None, typer.Option(envvar="FARCALL_SERVER", metavar="HOST:PORT", help="The server.")
]
TokenFile: TypeAlias = Annotated[
    Path | None,
    typer.Option(envvar="FARCALL_TOKEN_FILE", help="Holds the token. FARCALL_TOKEN works too."),
]
UseTls: TypeAlias = Annotated[
    bool, typer.Option("--tls", envvar="FARCALL_TLS", help="Use TLS, with the public authorities.")
]
TlsCa: TypeAlias = Annotated[
    Path | None, typer.Option(envvar="FARCALL_TLS_CA", help="Use TLS, with this authority.")
]
ClientCert: TypeAlias = Annotated[
    Path | None, typer.Option(envvar="FARCALL_CLIENT_CERT", help="For mutual TLS.")
]
ClientKey: TypeAlias = Annotated[
    Path | None, typer.Option(envvar="FARCALL_CLIENT_KEY", help="For mutual TLS.")
]

DEFAULT_SERVER = "localhost:9090"


def find_token(token_file: Path | None, variable: str = "FARCALL_TOKEN") -> str | None:
    """There is no flag for a token itself, since `ps` would show it."""
    if token_file is not None:
        return read_token(token_file)
    return check_token(os.environ[variable], variable) if os.environ.get(variable) else None


@dataclass(frozen=True)
class Access:
    token_file: Path | None
    use_tls: bool
    ca: Path | None
    cert: Path | None
    key: Path | None

    @property
    def token(self) -> str | None:
        return find_token(self.token_file)

    @property
    def tls(self) -> farcall.TLS | None:
        wanted = self.use_tls or self.ca or self.cert or self.key
        return farcall.TLS(self.ca, self.cert, self.key) if wanted else None
