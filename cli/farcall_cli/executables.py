"""`farcall inspect` and `farcall compile`, which run nothing."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

import farcall
from farcall_cli.inputs import parameters
from farcall_cli.workload import AsJson, File
from farcall_vm.bytecode.executable import FuncKind, VMFuncInfo
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.bytecode.verifier import verify
from farcall_vm.dtypes import dtype_name


def inspect(
    file: File,
    code: Annotated[bool, typer.Option("--code", help="Print the .fasm text instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a file's functions, signatures and sizes."""
    if code and as_json:
        raise farcall.InvalidArgument("give --code or --json, not both")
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
        length = info.end_instr - info.start_instr
        body = {"kind": "bytecode", "instructions": length, "registers": info.register_file_size}
    signature = executable.signatures.get(info.name)
    return {
        "name": info.name,
        **body,
        "inputs": list(map(_value, parameters(info, signature))),
        "outputs": list(map(_value, signature.outputs if signature else ())),
    }


def _value(spec: ValueSpec) -> dict[str, Any]:
    dtype = None if spec.dtype is None else dtype_name(spec.dtype)
    return {"name": spec.name, "dtype": dtype, "shape": spec.shape, "text": str(spec)}


def _show(file: Path, summary: dict[str, Any]) -> None:
    print(f"{file}: {decimal(summary['bytes'])}")
    print(f"Digest: {summary['digest']}")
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
    return (
        f"{function['kind'].upper()} kernel, {decimal(function['code_bytes'])} of code, "
        f"{decimal(function['weight_bytes'])} of weights"
    )
