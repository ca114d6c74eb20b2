"""`farcall publish` and `farcall rollback`, which change what a server serves under a name."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import farcall
from farcall_cli import connecting


def publish(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="Any file that `farcall run` takes.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Delete the model instead.")] = False,
    target: Annotated[
        str | None, typer.Option(help="The device. The default is the server's first.")
    ] = None,
    precision: Annotated[str, typer.Option(help="float32, or bfloat16.")] = "float32",
    max_batch: Annotated[
        int | None, typer.Option(help="Join concurrent calls, up to this many rows.")
    ] = None,
    max_delay: Annotated[float, typer.Option(help="Seconds a call may wait for others.")] = 0,
    pad: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=AXIS,VALUE", help="Pad an input in batches; may be repeated."),
    ] = None,
    independent: Annotated[
        bool, typer.Option("--independent", help="Batch also where rows cannot be checked.")
    ] = False,
    batch_inside: Annotated[
        bool, typer.Option("--batch-inside", help="Join a script's calls of its linked models.")
    ] = False,
    server: connecting.Server = connecting.DEFAULT_SERVER,
    token_file: connecting.TokenFile = None,
    tls: connecting.UseTls = False,
    tls_ca: connecting.TlsCa = None,
    client_cert: connecting.ClientCert = None,
    client_key: connecting.ClientKey = None,
) -> None:
    """Serve a file to all of a server's clients under a name."""
    if remove == (file is not None):
        raise farcall.InvalidArgument("give either a FILE to publish or --remove")
    padding = dict(map(_parse_padding, pad or ()))
    executable = None if file is None else farcall.load(file)
    access = connecting.Access(token_file, tls, tls_ca, client_cert, client_key)
    with _connect(server, access) as session:
        if executable is None:
            session.remove_model(name)
            return print(f"Removed {name}")
        model = session.publish(
            name,
            executable,
            target,
            precision=precision,
            max_batch=max_batch,
            max_delay=max_delay,
            pad=padding,
            independent=independent,
            batch_inside=batch_inside,
            progress=sys.stderr.isatty(),
        )
    print(f"Published {name}, version {model.version}, on {model.targets[0].kind}")
    if model.error:
        print(f"Calls run one by one: {model.error}")


def rollback(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    version: Annotated[
        int | None,
        typer.Argument(metavar="[VERSION]", help="The default is the one that was replaced."),
    ] = None,
    server: connecting.Server = connecting.DEFAULT_SERVER,
    token_file: connecting.TokenFile = None,
    tls: connecting.UseTls = False,
    tls_ca: connecting.TlsCa = None,
    client_cert: connecting.ClientCert = None,
    client_key: connecting.ClientKey = None,
) -> None:
    """Serve a kept version of a model again."""
    access = connecting.Access(token_file, tls, tls_ca, client_cert, client_key)
    with _connect(server, access) as session:
        model = session.rollback(name, version)
    print(f"Serving {name}, version {model.version}")
    for change in model.changed_options:
        print(f"Changed {change}")


def _connect(server: str | None, access: connecting.Access) -> farcall.Session:
    token = None if access.token_file else connecting.find_token(None, "FARCALL_PUBLISH_TOKEN")
    return farcall.connect(server or "", token or access.token, access.tls)


def _parse_padding(text: str) -> tuple[str, tuple[int, Any]]:
    name, _, rest = text.partition("=")
    axis, _, value = rest.partition(",")
    try:
        return name.strip(), (int(axis), json.loads(value))
    except ValueError:
        raise farcall.InvalidArgument(
            f"--pad takes INPUT=AXIS,VALUE, such as mask=1,0, with VALUE in JSON; not {text!r}"
        ) from None
