"""`farcall status`: a server's Targets, models and sessions."""

import json
from datetime import datetime
from typing import Annotated, Any

import typer
from google.protobuf.json_format import MessageToDict
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from farcall.callees import signatures_of
from farcall.transport.channels import Credentials, call_once
from farcall_cli import connecting
from farcall_protos.v1.models_pb2 import ModelStatus
from farcall_protos.v1.service_pb2 import ServerStatus, StatusRequest
from farcall_vm.target.matching import device_names
from farcall_vm.target.messages import target_from_proto

_WAIT = 10.0
_WIDTH = 240  # A table takes what it needs of this, and cuts no cell short.


def status(
    server: connecting.Server = connecting.DEFAULT_SERVER,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Add the CPU flags, and to JSON the function tables.")
    ] = False,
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
        print(json.dumps(_as_json(report, full), indent=2))
    else:
        _show(report, full)


def _as_json(report: ServerStatus, full: bool) -> dict[str, Any]:
    data: dict[str, Any] = MessageToDict(report, always_print_fields_with_no_presence=True)
    for key in ("models", "retiring"):
        for model, entry in zip(getattr(report, key), data[key], strict=True):
            entry["signature"] = _signature(model)
            if not full:
                entry.get("loaded", {}).pop("functions", None)
    return data if full else _without_cpu_flags(data)


def _without_cpu_flags(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_without_cpu_flags, data))
    if not isinstance(data, dict):
        return data
    if "attrs" in data:
        data = data | {"attrs": [each for each in data["attrs"] if each["name"] != "mattr"]}
    return {key: _without_cpu_flags(value) for key, value in data.items()}


def _signature(model: ModelStatus) -> str:
    """Of the default entry. Empty until it has loaded."""
    loaded = model.loaded
    for info in (each.info for each in loaded.functions if each.info.name == loaded.entry):
        signature = signatures_of(loaded)[info.name] or f"({', '.join(info.param_names)})"
        return f"{info.name}{signature}"
    return ""


def _time(seconds: float) -> str:
    """In this machine's time zone. An older server does not say."""
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else "-"


def _show_models(console: Console, report: ServerStatus) -> None:
    memory = sum(m.memory for m in (*report.models, *report.retiring))
    console.print(f"Models: {len(report.models)}, using {decimal(memory)}")
    headings = "", "version", "state", "max batch", "calls", "queued", "memory", "published"
    table = Table(*headings, box=None)
    states = [(m, _state(m)) for m in report.models] + [(m, "retiring") for m in report.retiring]
    for m, state in states:
        batch = "stopped" if m.batching_refused else m.spec.batching.max_batch or "-"
        cells = m.spec.name, m.version, state, batch, m.calls, m.queued_calls, decimal(m.memory)
        table.add_row(*map(str, cells), _time(m.published))
    if table.rows:
        console.print(table)
    for m in report.models:
        name, others = m.spec.name, [kept for kept in m.kept if kept.version != m.version]
        if signature := _signature(m):
            console.print(f"{name}: {signature if signature.isprintable() else repr(signature)}")
        if others:
            listed = ", ".join(f"{kept.version} ({_time(kept.published)})" for kept in others)
            console.print(f"{name}: also keeps version{'s' * (len(others) > 1)} {listed}")
        if problem := m.failure.message or m.batching_refused:
            console.print(f"{name}: {problem!r}")


def _state(model: ModelStatus) -> str:
    if model.HasField("failure"):
        return "failed"
    return "ready" if model.HasField("loaded") else "loading"


def _show(report: ServerStatus, full: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=_WIDTH)
    console.print(f"farcall {report.farcall_version}, with {decimal(report.store_size)} stored")
    # A server that does not say is from before there was one.
    console.print(f"Sandbox: {report.sandbox.level or 'off'}")
    for gap in report.sandbox.gaps:
        console.print(f"  {gap if gap.isprintable() else repr(gap)}")
    targets = [target_from_proto(target) for target in report.targets]
    for name, target in zip(device_names(targets), targets, strict=True):
        console.print(f"Target {name}: {target if full else target.summary()}")
    _show_models(console, report)
    memory = decimal(sum(s.memory + s.mapped_memory for s in report.sessions))
    console.print(f"Sessions: {len(report.sessions)}, using {memory}")
    table = Table(
        "", "peer", "link", "age", "calls", "queued", "loaded", "handles", "memory", box=None
    )
    for s in report.sessions:
        counts = map(str, (s.calls, s.queued_calls, s.machines, s.handles))
        link, age = s.link or s.transport or "away", f"{s.age_seconds:.0f} s"
        table.add_row(
            str(s.number), s.peer, link, age, *counts, decimal(s.memory + s.mapped_memory)
        )
    if table.rows:
        console.print(table)
