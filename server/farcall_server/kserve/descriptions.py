"""What the protocol tells of a server and its models. kserve.proto says what each field means."""

import time

from farcall_protos.v1 import kserve_pb2 as pb
from farcall_protos.v1.session_pb2 import ModelName
from farcall_server.kserve.inference import Inference
from farcall_server.kserve.questions import version_number
from farcall_server.kserve.tensors import DATATYPES
from farcall_server.models.version import Version
from farcall_vm import __version__
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.errors import Error

_PLATFORM = "farcall"
_EXTENSIONS = ("binary_tensor_data", "generate", "model_configuration", "statistics")


class Descriptions:
    """The answers to every request but inference, the same over gRPC and HTTP."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._models = inference.models

    def server(self) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name=_PLATFORM, version=__version__, extensions=_EXTENSIONS
        )

    def is_server_ready(self) -> bool:
        return not self._models.state.draining and not any(map(self._why_not_ready, self._models))

    def is_ready(self, name: str, version: str) -> bool:
        try:
            return not self._why_not_ready(self._models.find(model_name(name, version)))
        except Error:
            return False

    async def metadata(self, name: str, version: str) -> pb.ModelMetadataResponse:
        interface = await self._inference.interface(model := model_name(name, version))
        number = self._models.find(model).number
        metadata = pb.ModelMetadataResponse(name=name, versions=[str(number)], platform=_PLATFORM)
        for specs, tensors in (
            (interface.inputs, metadata.inputs),
            (interface.outputs, metadata.outputs),
        ):
            for each, spec in specs.items():
                tensors.add(name=each, datatype=_datatype(spec), shape=_shape(spec))
        return metadata

    async def config(self, name: str, version: str) -> pb.ModelConfig:
        interface = await self._inference.interface(model := model_name(name, version))
        batching = self._models.find(model).spec.batching
        config = pb.ModelConfig(name=name, platform=_PLATFORM, backend=_PLATFORM)
        config.model_transaction_policy.decoupled = interface.yields
        # Triton's batch size is an axis of every tensor, and one that `dims` leaves out.
        specs = (*interface.inputs.values(), *interface.outputs.values())
        if batching.max_batch and all(_shape(spec)[:1] == [-1] for spec in specs):
            config.max_batch_size = min(batching.max_batch, 2**31 - 1)
            config.dynamic_batching.max_queue_delay_microseconds = round(batching.max_delay * 1e6)

        def dims(spec: ValueSpec) -> list[int]:
            return _shape(spec)[bool(config.max_batch_size and spec.shape) :]

        for each, spec in interface.inputs.items():
            optional = each in interface.optional
            config.input.add(name=each, data_type=_type(spec), dims=dims(spec), optional=optional)
        for each, spec in interface.outputs.items():
            config.output.add(name=each, data_type=_type(spec), dims=dims(spec))
        return config

    def statistics(self, name: str, version: str) -> pb.ModelStatisticsResponse:
        wanted = [self._models.find(model_name(name, version))] if name else self._models
        return pb.ModelStatisticsResponse(model_stats=map(_statistics, wanted))

    def index(self, only_ready: bool) -> pb.RepositoryIndexResponse:
        index = pb.RepositoryIndexResponse()
        for version in self._models:
            reason = self._why_not_ready(version)
            if not (reason and only_ready):
                state = "LOADING" if reason == _LOADING else "UNAVAILABLE" if reason else "READY"
                index.models.add(
                    name=version.name, version=str(version.number), state=state, reason=reason
                )
        return index

    def _why_not_ready(self, version: Version) -> str:
        if self._models.state.draining:
            return "the server is shutting down"
        if version.failure is not None:
            return version.failure.message or "it failed to load"
        return _LOADING if version.loaded is None else ""


_LOADING = "it is loading"


def model_name(name: str, version: str) -> ModelName:
    return ModelName(name=name, version=version_number(version))


def _datatype(spec: ValueSpec) -> str:
    return "" if spec.dtype is None or spec.kind != "tensor" else DATATYPES.get(spec.dtype, "")


def _type(spec: ValueSpec) -> str:
    return f"TYPE_{_datatype(spec).replace('BYTES', 'STRING') or 'INVALID'}"


def _shape(spec: ValueSpec) -> list[int]:
    """The protocol has no word for an unknown rank, and an empty shape would mean a scalar."""
    if spec.shape is None or spec.kind != "tensor":
        return [-1]
    return [size if isinstance(size, int) else -1 for size in spec.shape]


def _statistics(version: Version) -> pb.ModelStatistics:
    sums = version.statistics
    ago_ns = time.monotonic_ns() - sums.last_ns

    def for_each_success(ns: int) -> pb.StatisticDuration:
        return pb.StatisticDuration(count=sums.successes, ns=ns)

    return pb.ModelStatistics(
        name=version.name,
        version=str(version.number),
        last_inference=sums.last_ns and (time.time_ns() - ago_ns) // 10**6,
        inference_count=sums.batch_rows or sums.successes,
        execution_count=sums.batches or sums.successes,
        inference_stats=pb.InferStatistics(
            success=for_each_success(sums.success_ns),
            fail=pb.StatisticDuration(count=sums.failures, ns=sums.failure_ns),
            queue=for_each_success(max(sums.success_ns - sums.compute_ns, 0)),
            compute_input=for_each_success(0),
            compute_infer=for_each_success(sums.compute_ns),
            compute_output=for_each_success(0),
        ),
    )
