"""`farcall docker`: lasting servers in containers."""

from typing import Annotated, TypeAlias

import typer
from rich.console import Console
from rich.table import Table

from farcall.containers import DEFAULT_IMAGE, Resources, engine

app = typer.Typer(help="Run servers in Docker containers.", rich_markup_mode=None)

Name: TypeAlias = Annotated[str, typer.Option(help="Tells this server from others.")]
_DEFAULT_NAME = "default"


@app.command()
def up(
    flags: Annotated[
        list[str] | None, typer.Argument(metavar="[-- FLAGS]", help="For `farcall serve`.")
    ] = None,
    name: Name = _DEFAULT_NAME,
    image: Annotated[str, typer.Option(help="It is never pulled.")] = DEFAULT_IMAGE,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="On 127.0.0.1; 0 picks a free one.")
    ] = 9090,
    cpus: Annotated[float | None, typer.Option(help="Such as 1.5.")] = None,
    memory: Annotated[str | None, typer.Option(help="Such as 4g.")] = None,
    gpus: Annotated[str | None, typer.Option(help="A count, 'all', or 'device=0,2'.")] = None,
) -> None:
    """Start a server, wait until it is healthy, and print its address and a fresh token."""
    with engine() as docker:
        address, token = docker.up(name, image, port, flags or [], Resources(cpus, memory, gpus))
    print(f"export FARCALL_SERVER={address} FARCALL_TOKEN={token}")


@app.command()
def down(
    name: Name = _DEFAULT_NAME,
    volume: Annotated[
        bool, typer.Option("--volume", help="Delete its uploads and published models too.")
    ] = False,
) -> None:
    """Let a server finish its calls, and remove its container."""
    with engine() as docker:
        docker.down(name, volume)


@app.command()
def ls() -> None:
    """List the servers that farcall has started."""
    table = Table("name", "image", "address", "state", box=None, pad_edge=False)
    with engine() as docker:
        for server in docker.servers():
            table.add_row(server.name, server.image, server.address, server.state)
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


@app.command()
def logs(
    name: Name = _DEFAULT_NAME,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
) -> None:
    """Print a server's log."""
    with engine() as docker:
        for piece in docker.logs(name, follow):
            print(piece.decode(errors="replace"), end="", flush=True)
