"""`farcall status`: a server's Targets, models and sessions."""

from collections.abc import Sequence
from typing import Annotated

import typer
from google.protobuf.json_format import MessageToJson
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from farcall.transport.channels import Credentials, call_once
from farcall_cli import connecting
from farcall_protos.v1.models_pb2 import ModelStatus
from farcall_protos.v1.service_pb2 import ServerStatus, StatusRequest
from farcall_vm.target.matching import device_names
from farcall_vm.target.messages import target_from_proto

_WAIT = 10.0


def status(
    server: connecting.Server = connecting.DEFAULT_SERVER,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    token_file: connecting.TokenFile = None,
    tls: connecting.UseTls = False,
    tls_ca: connecting.TlsCa = None,
    client_cert: connecting.ClientCert = None,
    client_key: connecting.ClientKey = None,
) -> None:
    """Show a server's Targets, models, sessions and memory."""
    access = connecting.Access(token_file, tls, tls_ca, client_cert, client_key)
    credentials = Credentials(access.token, access.tls)
    report = call_once(server or "", credentials, "Status", StatusRequest(), _WAIT)
    if as_json:
        print(MessageToJson(report, always_print_fields_with_no_presence=True))
    else:
        _show(report)


def _show_models(console: Console, models: Sequence[ModelStatus]) -> None:
    console.print(f"Models: {len(models)}, using {decimal(sum(m.memory for m in models))}")
    table = Table("", "version", "state", "max batch", "calls", "queued", "memory", box=None)
    table.columns[0].overflow = "fold"
    for m in models:
        state = (
            "failed" if m.HasField("failure") else "ready" if m.HasField("loaded") else "loading"
        )
        batch = "stopped" if m.batching_refused else m.spec.batching.max_batch or "-"
        cells = m.spec.name, m.version, state, batch, m.calls, m.queued_calls, decimal(m.memory)
        table.add_row(*map(str, cells))
    if table.rows:
        console.print(table)
    for model in models:
        if problem := model.failure.message or model.batching_refused:
            console.print(f"{model.spec.name}: {problem!r}")


def _show(report: ServerStatus) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"farcall {report.farcall_version}, with {decimal(report.store_size)} stored")
    targets = [target_from_proto(target) for target in report.targets]
    for name, target in zip(device_names(targets), targets, strict=True):
        console.print(f"Target {name}: {target}")
    _show_models(console, report.models)
    memory = decimal(sum(session.memory for session in report.sessions))
    console.print(f"Sessions: {len(report.sessions)}, using {memory}")
    table = Table(
        "", "peer", "link", "age", "calls", "queued", "loaded", "handles", "memory", box=None
    )
    for s in report.sessions:
        counts = map(str, (s.calls, s.queued_calls, s.machines, s.handles))
        link, age = s.link or s.transport or "away", f"{s.age_seconds:.0f} s"
        table.add_row(str(s.number), s.peer, link, age, *counts, decimal(s.memory))
    if table.rows:
        console.print(table)
