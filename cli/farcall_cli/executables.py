"""`farcall inspect` and `farcall compile`, which run nothing."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

import farcall
from farcall.callees import signatures_of
from farcall_cli import connecting
from farcall_cli.inputs import parameters
from farcall_cli.published import look_up, names_a_model, needing_a_server
from farcall_cli.workload import AsJson, File, FileOrName
from farcall_protos.v1.models_pb2 import ModelStatus
from farcall_session.models.history import options_of
from farcall_vm.bytecode.executable import FuncKind, VMFuncInfo
from farcall_vm.bytecode.signature import Signature, ValueSpec
from farcall_vm.bytecode.verifier import verify
from farcall_vm.dtypes import dtype_name
from farcall_vm.formats.messages import info_from_proto


def inspect(
    file: FileOrName,
    code: Annotated[bool, typer.Option("--code", help="Print the .fasm text instead.")] = False,
    as_json: AsJson = False,
    server: connecting.Server = None,
    token_file: connecting.TokenFile = None,
    tls: connecting.UseTls = False,
    tls_ca: connecting.TlsCa = None,
    client_cert: connecting.ClientCert = None,
    client_key: connecting.ClientKey = None,
) -> None:
    """Show the functions, signatures and sizes of a file or a published model."""
    if code and as_json:
        raise farcall.InvalidArgument("give --code or --json, not both")
    if names_a_model(file, server):
        if code:
            raise farcall.InvalidArgument(
                f"there is no file {file}, and a server gives out no code"
            )
        access = connecting.Access(token_file, tls, tls_ca, client_cert, client_key)
        with needing_a_server(file):
            session = farcall.connect(server or connecting.DEFAULT_SERVER, access.token, access.tls)
        with session:
            summary = _published_summary(look_up(session, file))
        return print(json.dumps(summary, indent=2)) if as_json else _show(file, summary)
    executable = farcall.load(file)
    if code:
        print(executable.text(data=False), end="")
    elif as_json:
        print(json.dumps(_summary(executable), indent=2))
    else:
        _show(file, _summary(executable))


def compile_file(
    file: File,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .fcx or .fasm file. The default is FILE as .fcx."),
    ] = None,
    kernel: Annotated[
        list[str] | None,
        typer.Option(metavar="PRIMITIVE=NAME", help="The packed function for a Relay primitive."),
    ] = None,
) -> None:
    """Verify a file of any format, and write it as one .fcx file."""
    kernels = {old: new for old, _, new in (text.partition("=") for text in kernel or ())}
    if not all(kernels) or not all(kernels.values()):
        raise farcall.InvalidArgument("--kernel takes the form PRIMITIVE=NAME")
    executable = farcall.load(file, kernels=kernels)
    try:
        verify(executable)
    except farcall.InvalidExecutable as error:
        raise farcall.InvalidExecutable(f"{file}: {error}") from None
    output = output or file.with_suffix(".fcx")
    executable.save(output)
    if output.is_file():  # Not into a pipe, where this line would follow the data.
        print(f"Wrote {output} ({decimal(output.stat().st_size)})")


def _summary(executable: farcall.Executable) -> dict[str, Any]:
    return {
        "digest": executable.digest,
        "bytes": sum(len(blob.data) for blob in executable.blobs().values()),
        "entry": executable.entry,
        "instructions": len(executable.instructions),
        "constants": len(executable.constants),
        "targets": [str(d.target) for d in executable.virtual_devices if d.target is not None],
        "functions": [_function(executable, info) for info in executable.functions],
    }


def _function(executable: farcall.Executable, info: VMFuncInfo) -> dict[str, Any]:
    if info.kind == FuncKind.PACKED_FUNC:
        return {"name": info.name, "kind": "packed"}
    if kernel := executable.kernels.get(info.name):
        weights = sum(len(blob.data) for blob in kernel.weights)
        body: dict[str, Any] = {
            "kind": kernel.format,
            "code_bytes": len(kernel.code.data),
            "weight_bytes": weights,
        }
    else:
        body = _bytecode(info)
    return _with_signature(info, body, executable.signatures.get(info.name))


def _published_summary(status: ModelStatus) -> dict[str, Any]:
    """What the server tells: neither the code nor the size of each kernel."""
    signatures, functions = signatures_of(status.loaded), []
    for info in (info_from_proto(each.info) for each in status.loaded.functions):
        if info.kind == FuncKind.PACKED_FUNC:
            functions.append({"name": info.name, "kind": "packed"})
        else:
            body = _bytecode(info) if info.kind == FuncKind.VM_FUNC else {"kind": "kernel"}
            functions.append(_with_signature(info, body, signatures[info.name]))
    return {
        "digest": status.spec.executable.digest,
        "bytes": status.mapped_memory,
        "entry": status.loaded.entry,
        "version": status.version,
        "versions": [kept.version for kept in status.kept],
        "options": {key: str(value) for key, value in options_of(status.spec).items() if value},
        "targets": [],
        "functions": functions,
    }


def _bytecode(info: VMFuncInfo) -> dict[str, Any]:
    length = info.end_instr - info.start_instr
    return {"kind": "bytecode", "instructions": length, "registers": info.register_file_size}


def _with_signature(
    info: VMFuncInfo, body: dict[str, Any], signature: Signature | None
) -> dict[str, Any]:
    return {
        "name": info.name,
        **body,
        "inputs": list(map(_value, parameters(info, signature))),
        "outputs": list(map(_value, signature.outputs if signature else ())),
    }


def _value(spec: ValueSpec) -> dict[str, Any]:
    dtype = None if spec.dtype is None else dtype_name(spec.dtype)
    return {"name": spec.name, "dtype": dtype, "shape": spec.shape, "text": str(spec)}


def _show(file: str, summary: dict[str, Any]) -> None:
    print(f"{file}: {decimal(summary['bytes'])}")
    print(f"Digest: {summary['digest']}")
    if "version" in summary:
        print(f"Version: {summary['version']}; kept: {', '.join(map(str, summary['versions']))}")
        print(f"Options: {', '.join(map('='.join, summary['options'].items()))}")
    else:
        print(f"Instructions: {summary['instructions']:,}; constants: {summary['constants']:,}")
    for target in summary["targets"]:
        print(f"Needs: {target}")
    if packed := [f["name"] for f in summary["functions"] if f["kind"] == "packed"]:
        print(f"Packed functions: {', '.join(packed)}")
    for function in summary["functions"]:
        if function["kind"] != "packed":
            entry = " (the entry)" if function["name"] == summary["entry"] else ""
            print(f"\n{function['name']}{entry}: {_body(function)}")
            for side, label in (("inputs", "in "), ("outputs", "out")):
                for value in function[side]:
                    print(f"  {label} {value['text']}")


def _body(function: dict[str, Any]) -> str:
    if function["kind"] == "bytecode":
        return f"{function['instructions']:,} instructions, {function['registers']:,} registers"
    if function["kind"] == "kernel":
        return "a compiled kernel"
    return (
        f"{function['kind'].upper()} kernel, {decimal(function['code_bytes'])} of code, "
        f"{decimal(function['weight_bytes'])} of weights"
    )
