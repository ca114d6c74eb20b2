"""The methods of GRPCInferenceService. kserve.proto says what each promises."""

import re
from typing import Any

from farcall_protos.v1 import kserve_pb2 as pb
from farcall_protos.v1.session_pb2 import Call, Loaded, ModelName, Reply, Request
from farcall_server.kserve.tensors import describe, read_inputs, write_output
from farcall_server.models.calls import ModelCall
from farcall_server.models.catalog import Catalog
from farcall_server.models.version import Version
from farcall_server.rpc.handlers import Context
from farcall_server.workers.calls import check_message_size
from farcall_session.failures import error_from, failure_from
from farcall_session.frames import payload_bytes
from farcall_vm import __version__
from farcall_vm.bytecode.signature import Signature, ValueSpec
from farcall_vm.errors import Error, InvalidArgument, NotFound
from farcall_vm.formats.messages import signature_from_proto
from farcall_vm.wire.tensors import Payload
from farcall_vm.wire.values import decode_values, encode_values

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
PUBLIC_PACKAGE = "inference"
PUBLIC_NAME = f"{PUBLIC_PACKAGE}.{DESCRIPTOR.name}"

# Triton's extensions. Ignoring these would give the client something other than it asked for.
_REFUSED_PARAMETERS = ("classification", "shared_memory_region")


class InferenceService:
    """KServe's v2 protocol over the published models."""

    def __init__(self, models: Catalog) -> None:
        self._models = models

    async def ServerLive(self, request: object, context: Context) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: object, context: Context) -> pb.ServerReadyResponse:
        ready = not self._models.state.draining and all(map(self._is_ready, self._models))
        return pb.ServerReadyResponse(ready=ready)

    async def ModelReady(
        self, request: pb.ModelReadyRequest, context: Context
    ) -> pb.ModelReadyResponse:
        try:
            version = self._models.find(_model_name(request.name, request.version))
        except Error:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=self._is_ready(version))

    async def ServerMetadata(self, request: object, context: Context) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name="farcall", version=__version__)

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        version = self._models.find(_model_name(request.name, request.version))
        signature = _entry_signature(await version.described())
        return pb.ModelMetadataResponse(
            name=version.name,
            versions=[str(version.number)],
            platform="farcall",
            inputs=[describe(spec.name, spec) for spec in signature.inputs],
            outputs=[
                describe(_output_name(position, spec.name), spec)
                for position, spec in enumerate(signature.outputs)
            ],
        )

    async def ModelInfer(
        self, request: pb.ModelInferRequest, context: Context
    ) -> pb.ModelInferResponse:
        response = pb.ModelInferResponse(model_name=request.model_name, id=request.id)

        async def take(reply: Reply, payload: memoryview | None) -> None:
            check_message_size(reply.payload.size)
            response.model_version = str(call.version.number)
            (result,) = decode_values(reply.values, payload)
            outputs = _name_outputs(result, await call.version.described())
            for name in [output.name for output in request.outputs] or outputs:
                if name not in outputs:
                    raise InvalidArgument(
                        f"the model has no output {name!r:.200}; it has {', '.join(outputs)}"
                    )
                write_output(response, name, outputs[name])

        recorder = self._models.state.journal.unary_recorder(request.id)
        ours = Request(call=Call(model=_model_name(request.model_name, request.model_version)))
        call, payload = ModelCall(self._models, ours, recorder), Payload()
        try:
            payload = _fill_arguments(ours.call, request)
            if payload.parts:
                ours.payload.size = payload.size
        except Exception as error:  # The call reports it, and only then lets go of its version.
            failure = failure_from(error)
            call.cancel(error_from(failure.kind, failure.message))
        await call.run(payload_bytes(payload), take)
        return response

    def _is_ready(self, version: Version) -> bool:
        return (
            version.loaded is not None
            and version.failure is None
            and not self._models.state.draining
        )


def _model_name(name: str, version: str) -> ModelName:
    if not re.fullmatch(r"([1-9][0-9]{0,17})?", version):
        raise NotFound(f"a model's versions are numbered from 1, so there is no {version!r:.80}")
    return ModelName(name=name, version=int(version or 0))


def _fill_arguments(call: Call, request: pb.ModelInferRequest) -> Payload:
    tensors: list[Any] = [*request.inputs, *request.outputs]
    for tensor in tensors:
        for parameter in _REFUSED_PARAMETERS:
            if parameter in tensor.parameters:
                raise InvalidArgument(
                    f"{tensor.name!r:.200} asks for {parameter}, which farcall lacks"
                )
    if len({output.name for output in request.outputs}) < len(request.outputs):
        raise InvalidArgument("an output is requested twice")
    inputs, payload = read_inputs(request), Payload()
    call.keywords.extend(inputs)
    encode_values(list(inputs.values()), call.arguments, payload)
    return payload


def _entry(loaded: Loaded) -> Loaded.Function:
    for function in loaded.functions:
        if function.info.name == loaded.entry:
            return function
    raise NotFound(f"the model lacks its default entry, {loaded.entry!r}")


def _entry_signature(loaded: Loaded) -> Signature:
    entry = _entry(loaded)
    if entry.HasField("signature"):
        return signature_from_proto(entry.signature)
    return Signature(tuple(map(ValueSpec, entry.info.param_names)))


def _name_outputs(result: Any, loaded: Loaded) -> dict[str, Any]:
    values = result if type(result) is tuple else (result,)
    names = [output.name for output in _entry(loaded).signature.outputs]
    if len(names) != len(values):
        names = [""] * len(values)
    return {_output_name(position, names[position]): v for position, v in enumerate(values)}


def _output_name(position: int, declared: str) -> str:
    return declared or f"output{position}"
