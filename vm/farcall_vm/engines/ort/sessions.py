"""Opening ONNX Runtime sessions, and reading its errors."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime

from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.kernel import engine_failure
from farcall_vm.engines.ort.unsharing import unshare_int8
from farcall_vm.errors import InvalidExecutable

SETTINGS = {
    "session.load_model_format": "ONNX",
    # By default, a product with quantised weights has its other operand quantised to 8 bits.
    "session.qdq_matmulnbits_accuracy_level": "1",
    # Without VNNI, its default product of uint8 and int8 saturates at 16 bits.
    "session.x64quantprecision": "1",
}
_SPINNING = {
    "session.intra_op.allow_spinning": "1",
    "session.intra_op.spin_duration_us": "1000",  # bridges the gaps between operators
    # After a run the cores are for the server's front, the client, or a script's next model.
    "session.force_spinning_stop": "1",
}
_SLEEPING = {"session.intra_op.allow_spinning": "0"}

_FATAL_ONLY = 4
_OPTIMISED_MODEL = "model.onnx"
_SHARED_INT8 = "Attempt to replace the existing tensor"
_MISSING_LOCALE = re.compile(r"Failed to construct locale with name:\s*([\w.@-]+)")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S+\.(?:cc|cpp|h):\d+ (?:[\w:<>,&* ]+\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )"
)

log = logging.getLogger(__name__)


def session_options(threads: int, spin: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    settings = SETTINGS | (_SPINNING if spin else _SLEEPING)
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    return options


def open_session(
    graph: CheckedGraph, options: Any, providers: Sequence[Any], save_in: Path | None = None
) -> Any:
    """Optimise the graph. Its weights are used where they lie, and must outlive the session."""
    if graph.weights:
        blobs = graph.weights.values()
        options.add_external_initializers_from_files_in_memory(
            list(graph.weights), [blob.data for blob in blobs], [blob.size for blob in blobs]
        )
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
    if save_in is not None:
        options.optimized_model_filepath = str(save_in / _OPTIMISED_MODEL)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        # Restored sessions then map the weights in their final layout, and so all share one copy.
        options.add_session_config_entry(
            "session.save_external_prepacked_constant_initializers", "1"
        )
    try:
        return _open(graph.name, graph.model, options, providers)
    except InvalidExecutable as error:
        if _SHARED_INT8 not in str(error):
            raise
    with suppress(InvalidExecutable):
        return _open(graph.name, unshare_int8(graph.model), options, providers)
    log.warning("%r: its products with int8 weights may saturate on this CPU", graph.name)
    options.add_session_config_entry("session.x64quantprecision", "0")
    return _open(graph.name, graph.model, options, providers)


def restore_session(name: str, options: Any, providers: Sequence[Any], saved_in: Path) -> Any:
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _open(name, saved_in / _OPTIMISED_MODEL, options, providers)


def plain_message(error: Exception) -> str:
    """The engine's words, without the status codes and C++ signatures around them."""
    return _NOISE.sub("", str(error)[:4000]).strip()


def _open(name: str, model: bytes | Path, options: Any, providers: Sequence[Any]) -> Any:
    try:
        return onnxruntime.InferenceSession(
            model, options, providers, enable_fallback=0, read_config_from_model=0
        )
    except Exception as error:
        message = f"{name}: ONNX Runtime cannot load the graph: {plain_message(error)}"
        if locale := _MISSING_LOCALE.search(message):
            message = (
                f"{name}: the operator StringNormalizer needs the locale {locale[1]} where the "
                f"model runs; on Debian, `apt install locales-all` adds it"
            )
        raise engine_failure(message, InvalidExecutable) from None
