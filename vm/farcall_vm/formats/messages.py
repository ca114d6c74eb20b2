"""Executables as protobuf messages, with their large parts beside them as blobs."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import cast, get_args

from google.protobuf.message import DecodeError, EncodeError

from farcall_protos.v1 import executable_pb2 as pb
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.constants import Constant, decode_one, encode_one
from farcall_vm.bytecode.executable import (
    CompiledKernel,
    Executable,
    FuncKind,
    KernelFormat,
    SourceLine,
    VirtualDevice,
    VMFuncInfo,
)
from farcall_vm.bytecode.signature import NO_DEFAULT, Dimension, Signature, ValueKind, ValueSpec
from farcall_vm.bytecode.verifier import check_size
from farcall_vm.context import checkpoint
from farcall_vm.dtypes import dtype_from_proto, dtype_to_proto
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats.instruction_messages import decode_instruction, encode_instruction
from farcall_vm.limits import Limits
from farcall_vm.target.messages import target_from_proto, target_to_proto

FORMAT_VERSION = 1
_DIGEST = re.compile("[0-9a-f]{64}")
_VALUE_KINDS: dict[int, ValueKind] = {
    pb.ValueSpec.Kind.Value(kind.upper()): kind for kind in get_args(ValueKind)
}


def check_version(what: str, found: int, known: int) -> None:
    if found != known:
        advice = "; upgrade farcall" if found > known else ""
        raise InvalidExecutable(
            f"{what} has format version {found}, but this farcall reads version {known}{advice}"
        )


def info_to_proto(info: VMFuncInfo) -> pb.VMFuncInfo:
    return pb.VMFuncInfo(**{name: getattr(info, name) for name in VMFuncInfo.__match_args__})


def info_from_proto(message: pb.VMFuncInfo) -> VMFuncInfo:
    checkpoint()
    if message.kind not in pb.VMFuncInfo.FuncKind.values():
        raise InvalidExecutable(f"function {message.name!r} has the unknown kind {message.kind}")
    return VMFuncInfo(
        FuncKind(message.kind),
        message.name,
        message.start_instr,
        message.end_instr,
        message.num_args,
        message.register_file_size,
        tuple(message.param_names),
    )


def signature_to_proto(signature: Signature) -> pb.Signature:
    return pb.Signature(
        inputs=map(_spec_to_proto, signature.inputs), outputs=map(_spec_to_proto, signature.outputs)
    )


def signature_from_proto(message: pb.Signature) -> Signature:
    return Signature(
        tuple(map(_spec_from_proto, message.inputs)), tuple(map(_spec_from_proto, message.outputs))
    )


def _spec_to_proto(spec: ValueSpec) -> pb.ValueSpec:
    shape = None if spec.shape is None else map(_dimension_to_proto, spec.shape)
    return pb.ValueSpec(
        name=spec.name,
        kind=pb.ValueSpec.Kind.Value(spec.kind.upper()),
        dtype=None if spec.dtype is None else dtype_to_proto(spec.dtype),
        shape=None if shape is None else pb.ValueSpec.Shape(dims=shape),
        optional=spec.optional,
        default_value=encode_one(spec.default) if spec.has_default else None,
    )


def _dimension_to_proto(size: Dimension) -> pb.ValueSpec.Dimension:
    if size is None:
        return pb.ValueSpec.Dimension()
    if isinstance(size, str):
        return pb.ValueSpec.Dimension(name=size)
    return pb.ValueSpec.Dimension(size=size)


def _spec_from_proto(message: pb.ValueSpec) -> ValueSpec:
    if message.kind not in _VALUE_KINDS:
        raise InvalidExecutable(f"value {message.name!r} has the unknown kind {message.kind}")
    shape = (
        getattr(d, kind) if (kind := d.WhichOneof("value")) else None for d in message.shape.dims
    )
    return ValueSpec(
        message.name,
        _VALUE_KINDS[message.kind],
        dtype_from_proto(message.dtype) if message.HasField("dtype") else None,
        tuple(shape) if message.HasField("shape") else None,
        message.optional,
        decode_one(message.default_value) if message.HasField("default_value") else NO_DEFAULT,
    )


def store_executable(exe: Executable) -> tuple[str, dict[str, Blob]]:
    """The digest of the serialised executable, and every blob by digest, that one first."""
    blobs: dict[str, Blob] = {}

    def refer(blob: Blob) -> pb.BlobRef:
        blobs.setdefault(blob.digest, blob)
        return pb.BlobRef(digest=blob.digest, size=blob.size)

    try:
        root = Blob(_executable_to_proto(exe, refer).SerializeToString(deterministic=True))
    except (EncodeError, InvalidArgument, OverflowError, TypeError, ValueError) as error:
        # Protobuf's complaints about an operand of the wrong type or past 64 bits.
        raise InvalidExecutable(f"the executable cannot be stored: {error}") from None
    return root.digest, {root.digest: root, **blobs}


def _executable_to_proto(exe: Executable, refer: Callable[[Blob], pb.BlobRef]) -> pb.Executable:
    message = pb.Executable(
        format_version=FORMAT_VERSION, entry=exe.entry, host_device_index=exe.host_device_index
    )
    for info in exe.functions:
        function = message.functions.add(
            info=info_to_proto(info), param_device_indexes=exe.param_device_indexes.get(info.name)
        )
        if (signature := exe.signatures.get(info.name)) is not None:
            function.signature.CopyFrom(signature_to_proto(signature))
        if (kernel := exe.kernels.get(info.name)) is not None:
            function.kernel.format, function.kernel.symbol = kernel.format, kernel.symbol
            function.kernel.code.CopyFrom(refer(kernel.code))
            function.kernel.weights.extend(map(refer, kernel.weights))
    for instruction in exe.instructions:
        encode_instruction(instruction, message.instructions.add())
    for constant in exe.constants:
        payload = None if constant.payload is None else refer(constant.payload)
        message.constants.add(
            value=constant.table, payload=payload, device_index=constant.device_index
        )
    for device in exe.virtual_devices:
        message.virtual_devices.add(
            device_type=device.device_type,
            device_id=device.device_id,
            memory_scope=device.memory_scope,
            target=None if device.target is None else target_to_proto(device.target),
        )
    positions = defaultdict(list)
    for position, source in sorted(exe.source_lines.items()):
        positions[source].append(position)
    for source, instructions in positions.items():
        message.source_lines.add(**source._asdict(), instructions=instructions)
    return message


def restore_executable(
    digest: str, fetch: Callable[[str], Blob], limits: Limits
) -> tuple[Executable, dict[str, Blob]]:
    """The executable with that digest, and the blobs that it took. Each is fetched once."""
    blobs: dict[str, Blob] = {}

    def take(name: str) -> Blob:
        if name not in blobs:
            if not _DIGEST.fullmatch(name):
                raise InvalidExecutable(f"{name[:80]!r} is no digest of 64 lower-case hex digits")
            found = fetch(name)
            blobs[name] = Blob(found.data, name, found.path)
        return blobs[name]

    def resolve(reference: pb.BlobRef) -> Blob:
        blob = take(reference.digest)
        if blob.size != reference.size:
            raise InvalidExecutable(
                f"blob {blob.digest} has {blob.size} bytes, but {reference.size} were announced"
            )
        return blob

    message = pb.Executable()
    try:
        message.ParseFromString(take(digest).data)  # type: ignore[arg-type,unused-ignore]
        check_version("the executable", message.format_version, FORMAT_VERSION)
        check_size(len(message.instructions), len(message.functions), limits)
        return _executable_from_proto(message, resolve, limits), blobs
    except (DecodeError, InvalidArgument) as error:
        raise InvalidExecutable(f"the executable is malformed: {error}") from None


def _executable_from_proto(
    message: pb.Executable, resolve: Callable[[pb.BlobRef], Blob], limits: Limits
) -> Executable:
    functions = list(message.functions)
    source_lines: dict[int, SourceLine] = {}
    for line in message.source_lines:
        source = SourceLine(line.file, line.line, line.text)
        source_lines.update(dict.fromkeys(line.instructions, source))
    return Executable(
        tuple(info_from_proto(function.info) for function in functions),
        tuple(map(decode_instruction, message.instructions)),
        tuple(
            Constant.from_stored(
                c.value,
                resolve(c.payload) if c.HasField("payload") else None,
                c.device_index,
                limits,
            )
            for c in message.constants
        ),
        kernels={
            f.info.name: _kernel_from_proto(f.kernel, resolve)
            for f in functions
            if f.HasField("kernel")
        },
        signatures={
            f.info.name: signature_from_proto(f.signature)
            for f in functions
            if f.HasField("signature")
        },
        entry=message.entry,
        virtual_devices=tuple(map(_device_from_proto, message.virtual_devices)),
        host_device_index=message.host_device_index,
        param_device_indexes={
            f.info.name: tuple(f.param_device_indexes) for f in functions if f.param_device_indexes
        },
        source_lines=source_lines,
    )


def _kernel_from_proto(
    message: pb.Executable.Kernel, resolve: Callable[[pb.BlobRef], Blob]
) -> CompiledKernel:
    code, weights = resolve(message.code), tuple(map(resolve, message.weights))
    return CompiledKernel(cast(KernelFormat, message.format), code, weights, message.symbol)


def _device_from_proto(message: pb.Executable.VirtualDevice) -> VirtualDevice:
    target = target_from_proto(message.target) if message.HasField("target") else None
    return VirtualDevice(message.device_type, message.device_id, message.memory_scope, target)
