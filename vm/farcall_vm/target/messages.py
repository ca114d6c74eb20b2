"""Targets to and from their protobuf message."""

from typing import Any

from farcall_protos.v1 import target_pb2
from farcall_vm.errors import InvalidArgument
from farcall_vm.target.target import Target


def target_to_proto(target: Target) -> target_pb2.Target:
    message = target_pb2.Target(kind=target.kind, tag=target.tag, keys=target.keys)
    if target.host is not None:
        message.host.CopyFrom(target_to_proto(target.host))
    for name, value in target.attrs.items():
        if isinstance(value, str):
            message.attrs.add(name=name, text=value)
        elif isinstance(value, bool):
            message.attrs.add(name=name, boolean=value)
        elif isinstance(value, int):
            message.attrs.add(name=name, integer=value)
        else:
            message.attrs.add(name=name, list=target_pb2.Target.Strings(items=value))
    return message


def target_from_proto(message: target_pb2.Target) -> Target:
    config: dict[str, Any] = {
        "kind": message.kind,
        "tag": message.tag,
        "keys": list(message.keys),
        "host": target_from_proto(message.host) if message.HasField("host") else None,
    }
    for attribute in message.attrs:
        field = attribute.WhichOneof("value")
        if field is None or attribute.name in config:
            raise InvalidArgument(f"the Target's {attribute.name!r} is repeated or has no value")
        value = getattr(attribute, field)
        config[attribute.name] = list(value.items) if field == "list" else value
    return Target(config)
