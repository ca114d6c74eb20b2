"""OpenVINO on the CPU, for Targets with -libs=openvino."""

import io
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.context import CallContext, Span
from farcall_vm.devices.base import Device
from farcall_vm.dtypes import Array
from farcall_vm.engines.base import EngineOptions
from farcall_vm.engines.cache import CacheEntry
from farcall_vm.engines.cross_check import CrossCheckedKernel
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.indices import Lookup, check_lookups, expose_lookups, find_lookups
from farcall_vm.engines.graphs.kernel import GraphKernel, engine_failure, is_plain
from farcall_vm.engines.graphs.structure import external_range, set_external_range
from farcall_vm.errors import Error, ExecutionError, InvalidArgument, InvalidExecutable, NotFound

# Without this, importing OpenVINO sends an analytics event.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
try:
    import openvino
except ImportError:
    raise NotFound(
        "-libs=openvino needs OpenVINO where the model runs: pip install 'farcall[openvino]'"
    ) from None

_IN_MEMORY = "*/_ORT_MEM_ADDR_/*"  # with this location, a tensor's offset is an address
_COMPILED_MODEL = "model.blob"
_STOP_POLL_MS = 10
_INT32 = np.iinfo(np.int32)
_NOISE = re.compile(r"(?:Exception from|Check '.*' failed at) \S+:\d+:\s*")


def prepare(graph: CheckedGraph, device: Device, options: EngineOptions) -> GraphKernel:
    return CrossCheckedKernel(OpenVinoKernel(graph, device, options), device, options)


class OpenVinoKernel(GraphKernel):
    """A graph that OpenVINO has compiled, and whose results nothing has checked yet."""

    def __init__(self, graph: CheckedGraph, device: Device, options: EngineOptions) -> None:
        super().__init__(graph)
        for spec in (*graph.signature.inputs, *graph.signature.outputs):
            if not is_plain(spec) or spec.optional:
                raise InvalidExecutable(
                    f"{graph.name}: OpenVINO takes and gives only tensors of numpy's own number "
                    f"types, not {spec}; load the model without -libs=openvino"
                )
        self._core = openvino.Core()
        self._settings = _settings(self._core, device.threads, options.precision)
        self.engine = "OpenVINO", openvino.__version__
        self.restored = False
        self._lookups = find_lookups(onnx.ModelProto.FromString(graph.model).graph)
        entry = CacheEntry(graph, options, (*self.engine, len(self._lookups)))
        compiled = entry.read_or_build(self._restore, self._compile)
        self._request = compiled.create_infer_request()
        self._counting_request: Any = None

    def run(self, args: Sequence[Any], context: CallContext) -> list[Any]:
        inputs = []
        for spec, arg in zip(self.graph.signature.inputs, args, strict=True):
            if not spec.has_default:
                inputs.append(_checked_input(spec, arg))
            elif arg is not None:
                raise InvalidArgument(f"OpenVINO cannot replace the default of input {spec.name!r}")
        if context.record is not None and self._counting_request is None:
            with self.profiling():
                return self.run(args, context)
        request = self._request if context.record is None else self._counting_request
        with _reporting(ExecutionError, "OpenVINO"):
            _infer(request, inputs, context)
            if context.record is not None:
                for span in _operator_spans(request):
                    context.record(span)
            results = [np.array(tensor.data) for tensor in request.output_tensors]
        count = len(self.graph.signature.outputs)
        check_lookups(self._lookups, results[count:])
        return results[:count]

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Compile the twin that counts operators' time now, and drop it afterwards."""
        outer = self._counting_request
        self._counting_request = self._compile(None, PERF_COUNT=True).create_infer_request()
        try:
            yield
        finally:
            self._counting_request = outer

    def _compile(self, save_in: Path | None, **settings: object) -> Any:
        with _reporting(InvalidExecutable, f"{self.graph.name}: OpenVINO cannot load the graph"):
            model = _convert(self.graph, self._lookups)
            compiled = self._core.compile_model(model, "CPU", self._settings | settings)
            if save_in is not None:
                (save_in / _COMPILED_MODEL).write_bytes(compiled.export_model().getbuffer())
            return compiled

    def _restore(self, saved_in: Path) -> Any:
        # Mapped copy-on-write, since OpenVINO shares only memory that it could write to.
        self._saved = np.memmap(saved_in / _COMPILED_MODEL, np.uint8, "c")
        with _reporting(InvalidExecutable, "OpenVINO"):
            saved = openvino.Tensor(self._saved, shared_memory=True)
            compiled = self._core.import_model(saved, "CPU", self._settings)
        self.restored = True
        return compiled


def _settings(core: Any, threads: int, precision: str) -> dict[str, object]:
    # Asked for bfloat16 on such a CPU, OpenVINO would run in float32 without a word.
    if precision == "bfloat16" and "BF16" not in core.get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    ):
        raise InvalidArgument(
            f"this CPU ({core.get_property('CPU', 'FULL_DEVICE_NAME').strip()}) cannot compute in "
            "bfloat16, which needs AVX-512 BF16 or AMX; leave precision at 'float32'"
        )
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the same cores
        # Left alone, each of these three can lower precision.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "KV_CACHE_PRECISION": "bf16" if precision == "bfloat16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }


def _convert(graph: CheckedGraph, lookups: Sequence[Lookup]) -> Any:
    model = onnx.ModelProto.FromString(graph.model)
    expose_lookups(model.graph, lookups)
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location, offset, length = external_range(tensor)
            start = np.frombuffer(graph.weights[location].data, np.uint8).ctypes.data
            set_external_range(tensor, _IN_MEMORY, start + offset, length or 0)
    # Named outright, since `read_model` guesses among formats that have not been checked.
    frontend = openvino.frontend.FrontEndManager().load_by_framework("onnx")
    converted = frontend.convert(frontend.load(io.BytesIO(model.SerializeToString())))
    for operator in converted.get_ops():
        if any(out.get_element_type() == openvino.Type.f64 for out in operator.outputs()):
            raise InvalidExecutable(
                f"{graph.name}: OpenVINO would compute {operator.get_friendly_name()!r} in float32 "
                "rather than float64; load the model without -libs=openvino"
            )
    _separate_square_weights(converted)
    return converted


def _separate_square_weights(model: Any) -> None:
    """OpenVINO repacks a weight once for each address and shape, so it takes W.T for a square W."""
    for constant in model.get_ops():
        if constant.get_type_name() != "Constant":
            continue
        shape = list(constant.shape)
        if len(shape) < 2 or shape[-1] != shape[-2]:
            continue
        uses: dict[object, list[Any]] = {}
        for port in constant.output(0).get_target_inputs():
            user = port.get_node()
            use = user.get_type_name(), user.get_attributes().get("transpose_b")
            uses.setdefault(use, []).append(port)
        for ports in list(uses.values())[1:]:
            copy = openvino.op.Constant(constant.get_tensor_view(), shared_memory=False)
            for port in ports:
                port.replace_source_output(copy.output(0))


def _checked_input(spec: ValueSpec, arg: Any) -> Array:
    # OpenVINO shares a read-only array, unless it has no axes.
    array = np.asarray(arg, order="C", copy=None if arg.ndim else True)
    if array.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, np.int32):
        for extreme in (array.min(), array.max()):
            if not _INT32.min <= extreme <= _INT32.max:
                raise InvalidArgument(
                    f"OpenVINO computes integers in 32 bits, but {spec.name!r} holds {extreme}"
                )
    return array


def _infer(request: Any, inputs: list[Array], context: CallContext) -> None:
    """Polls, since OpenVINO forgets a cancel that comes just before a run starts."""
    context.check()
    request.start_async(dict(enumerate(inputs)), share_inputs=True)
    try:
        while not request.wait_for(_STOP_POLL_MS):
            context.check()
    except BaseException:
        request.cancel()
        with suppress(RuntimeError):
            request.wait()
        raise


def _operator_spans(request: Any) -> Iterator[Span]:
    """OpenVINO gives durations alone, so the spans are laid end to end, up to the present."""
    ran = [node for node in request.profiling_info if node.status.name == "EXECUTED"]
    durations = [round(node.real_time.total_seconds() * 1e9) for node in ran]
    start = time.perf_counter_ns() - sum(durations)
    for node, duration in zip(ran, durations, strict=True):
        yield Span("operator", node.node_type, start, start + duration)
        start += duration


@contextmanager
def _reporting(error_type: type[Error], prefix: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        message = " ".join(_NOISE.sub("", str(error)[:4000]).split())
        raise engine_failure(f"{prefix}: {message}", error_type) from None
