"""`farcall serve`: flags and FARCALL_* variables into a server's settings."""

import os
import re
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import fields
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from farcall_cli.connecting import find_token
from farcall_server.monitoring.logs import configure_logging
from farcall_server.settings import Settings
from farcall_vm.errors import Unavailable

_DEFAULT = Settings()
_SIZE = re.compile(
    r"\s*([0-9]{1,30}|[0-9]{0,30}\.[0-9]{1,30})\s*(?:([kmgtpe])(i?))?b?\s*", re.I | re.A
)


def _parse_size(text: str | int) -> int:
    if (match := _SIZE.fullmatch(str(text))) is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 500MB or 1.5GiB")
    number, prefix, is_binary = match.groups()
    power = "kmgtpe".index(prefix.lower()) + 1 if prefix else 0
    size = Fraction(number) * (1024 if is_binary else 1000) ** power
    if not prefix and "." in number and size < 1000:  # 10.000 may mean ten thousand.
        raise typer.BadParameter(f"{text!r} has a fraction, and so needs a unit such as MB")
    return int(size)


def _flag(text: str) -> Any:
    return typer.Option(help=text)


def _size(text: str) -> Any:
    return typer.Option(help=text, parser=_parse_size, metavar="SIZE")


def serve(
    host: Annotated[str, _flag("The address to listen on.")] = _DEFAULT.host,
    port: Annotated[int, _flag("0 picks a free port.")] = _DEFAULT.port,
    http_port: Annotated[int | None, _flag("Also serve published models here, over HTTP.")] = None,
    allow_origin: Annotated[
        list[str] | None, _flag("A web origin whose pages may call that port; may be repeated.")
    ] = None,
    health_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Also serve health here, without TLS.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics here, over HTTP.")
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"] | None,
        _flag("info, the default, logs failed calls, and debug all of them."),
    ] = None,
    target: Annotated[list[str] | None, _flag("A device to host; may be repeated.")] = None,
    store: Annotated[Path | None, _flag("The folder for uploads and published models.")] = None,
    plugin: Annotated[list[str] | None, _flag("A module or .py file of packed functions.")] = None,
    allow_native: Annotated[bool, _flag("Run clients' compiled libraries.")] = False,
    sandbox: Annotated[
        Literal["auto", "require", "off"],
        _flag("Confine workers. With --plugin or --allow-native, only require does."),
    ] = _DEFAULT.sandbox,
    allow_read: Annotated[
        list[Path] | None, _flag("A path that confined workers may read; may be repeated.")
    ] = None,
    shared_memory: Annotated[bool, _flag("Offer it to clients on this host.")] = True,
    direct: Annotated[bool, _flag("Offer TCP links straight to the workers.")] = True,
    direct_port: Annotated[int, _flag("Where they arrive; 0 picks a free port.")] = 0,
    published_port: Annotated[
        int | None, _flag("The port that clients dial, where a container maps it to --port.")
    ] = None,
    jit: Annotated[bool, _flag("Compile the hot regions of scripts to native code.")] = True,
    token_file: Annotated[Path | None, _flag("Holds the token; or set FARCALL_TOKEN.")] = None,
    publish_token_file: Annotated[
        Path | None, _flag("Holds the only token that may publish; or set FARCALL_PUBLISH_TOKEN.")
    ] = None,
    tls_cert: Annotated[Path | None, _flag("The server's certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, _flag("Its private key.")] = None,
    tls_client_ca: Annotated[Path | None, _flag("Want client certificates signed by this.")] = None,
    insecure: Annotated[bool, _flag("Let in anyone who reaches the port.")] = False,
    max_session_memory: Annotated[int, _size("Engines' included.")] = _DEFAULT.max_session_memory,
    max_sessions: int = _DEFAULT.max_sessions,
    max_models: int = _DEFAULT.max_models,
    keep_versions: Annotated[int, _flag("Of a model, on disk.")] = _DEFAULT.keep_versions,
    max_queued_calls: Annotated[int, _flag("In one session or model.")] = _DEFAULT.max_queued_calls,
    max_queued_bytes: Annotated[int, _size("In all sessions.")] = _DEFAULT.max_queued_bytes,
    max_call_time: Annotated[float, _flag("Seconds.")] = _DEFAULT.max_call_time,
    max_upload_size: Annotated[int, _size("Of one blob.")] = _DEFAULT.max_upload_size,
    max_store_size: Annotated[int, _size("Of all uploads.")] = _DEFAULT.max_store_size,
    max_instructions: Annotated[int, _flag("In one executable.")] = _DEFAULT.max_instructions,
    max_registers: Annotated[int, _flag("In one function.")] = _DEFAULT.max_registers,
    max_call_depth: int = _DEFAULT.max_call_depth,
    max_nesting: Annotated[int, _flag("Of an argument or result.")] = _DEFAULT.max_nesting,
    resume_grace: Annotated[
        float, _flag("Seconds a session awaits its client.")
    ] = _DEFAULT.resume_grace,
    keep_warm: Annotated[float, _flag("Seconds a replica's worker idles.")] = _DEFAULT.keep_warm,
    kill_grace: Annotated[float, _flag("Seconds a kernel has to stop.")] = _DEFAULT.kill_grace,
    drain_time: Annotated[float, _flag("Seconds calls have after SIGTERM.")] = _DEFAULT.drain_time,
    keepalive: Annotated[float, _flag("Seconds between pings.")] = _DEFAULT.keepalive,
    # For `farcall.launch`: use a temporary store, and stop when standard input speaks or closes.
    private: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Host devices. Each flag has a variable, such as FARCALL_PORT for --port."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise Unavailable("the server needs 64-bit Linux")
    from farcall_server import server

    given = locals()
    values = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    values.update(
        targets=_rejoin(target or []) or _DEFAULT.targets,
        allowed_origins=tuple(allow_origin or ()),
        allow_read=tuple(allow_read or ()),
        plugins=tuple(plugin or ()),
        token=find_token(token_file),
        publish_token=find_token(publish_token_file, "FARCALL_PUBLISH_TOKEN"),
    )
    configure_logging(log_level or ("warning" if private else "info"))
    with ExitStack() as stack:
        if private:
            threading.Thread(target=_stop_on_input, daemon=True).start()
            if store is None:
                values["store"] = Path(
                    stack.enter_context(tempfile.TemporaryDirectory("", "farcall-"))
                )
        server.serve(Settings(**values), lambda address: print("listening on", address, flush=True))


def _rejoin(words: list[str]) -> tuple[str, ...]:
    """FARCALL_TARGET is split at blanks, which parts a Target from its attributes."""
    targets: list[str] = []
    for word in words:
        if targets and word.startswith("-"):
            targets[-1] += f" {word}"
        else:
            targets.append(word)
    return tuple(targets)


def _stop_on_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
