"""Reflection, so that tools such as grpcurl need no .proto files."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf import text_format
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from farcall_protos.v1 import kserve_pb2, service_pb2
from farcall_server.bounds import parse_plain
from farcall_server.kserve.service import PUBLIC_PACKAGE
from farcall_server.rpc.handlers import service_handler
from farcall_server.rpc.reading import Context, read_message


def enable_reflection(server: grpc.aio.Server) -> None:
    """A pool of its own holds the KServe service under the name that it has on the wire."""
    pool, services = DescriptorPool(), []

    def add(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add(dependency)
        text = str(FileDescriptorProto.FromString(file.serialized_pb))
        text = text.replace(kserve_pb2.DESCRIPTOR.package, PUBLIC_PACKAGE)
        pool.Add(text_format.Parse(text, FileDescriptorProto()))

    for module in (service_pb2, kserve_pb2, health_pb2, reflection_pb2):
        add(module.DESCRIPTOR)
        added = pool.FindFileByName(module.DESCRIPTOR.name)
        services += [service.full_name for service in added.services_by_name.values()]
    reflecting = _Reflection(reflection.aio.ReflectionServicer(services, pool))
    (service,) = reflection_pb2.DESCRIPTOR.services_by_name.values()
    server.add_generic_rpc_handlers([service_handler(service, reflecting, service.methods_by_name)])


class _Reflection:
    """gRPC's own service, behind the limit on a plain message."""

    def __init__(self, servicer: Any) -> None:
        self._servicer = servicer

    async def ServerReflectionInfo(self, messages: object, context: Context) -> None:
        async def requests() -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
            while (message := await read_message(context)) is not None:
                yield parse_plain(reflection_pb2.ServerReflectionRequest, message)

        async for response in self._servicer.ServerReflectionInfo(requests(), context):
            await context.write(response.SerializeToString())
