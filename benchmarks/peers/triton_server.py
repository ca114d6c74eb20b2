"""Starts NVIDIA's Triton on loopback. `install-triton`, beside this file, installs it."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import onnx
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

_TYPES = {onnx.TensorProto.FLOAT: "TYPE_FP32", onnx.TensorProto.INT64: "TYPE_INT64"}


def start_triton(
    stack: ExitStack, models: dict[str, tuple[onnx.ModelProto, int, float]], threads: int
) -> tuple[str, str]:
    """A server's gRPC and HTTP addresses. Each model has its largest batch or 0, and its delay."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for name, (model, max_batch, delay) in models.items():
        (version := folder / "models" / name / "1").mkdir(parents=True)
        onnx.save(model, version / "model.onnx")
        shutil.copy(Path(__file__).with_name("triton_model.py"), version / "model.py")
        (version.parent / "config.pbtxt").write_text(_config(model, max_batch, delay, threads))
    command = ["tritonserver", f"--model-repository={folder}/models", "--allow-metrics=false"]
    command += ["--disable-auto-complete-config", "--exit-timeout-secs=1"]
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = {"grpc": a.getsockname()[1], "http": b.getsockname()[1]}
    for protocol, port in ports.items():
        command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={port}"]
    log = stack.enter_context((folder / "log").open("w"))
    process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
    stack.callback(process.terminate)
    addresses = f"127.0.0.1:{ports['grpc']}", f"127.0.0.1:{ports['http']}"
    while process.poll() is None:
        time.sleep(0.2)
        client = tritonclient.grpc.InferenceServerClient(addresses[0])
        with client, suppress(InferenceServerException):
            if client.is_server_ready():
                return addresses
    raise RuntimeError(f"Triton ended as it began:\n{(folder / 'log').read_text()[-2000:]}")


def _config(model: onnx.ModelProto, max_batch: int, delay: float, threads: int) -> str:
    lines = ['backend: "python"', f"max_batch_size: {max_batch}"]
    for kind, values in (("input", model.graph.input), ("output", model.graph.output[:1])):
        for value in values:
            tensor = value.type.tensor_type
            dims = [dim.dim_value or -1 for dim in tensor.shape.dim][bool(max_batch) :]
            fields = f'name: "{value.name}" data_type: {_TYPES[tensor.elem_type]} dims: {dims}'
            lines.append(f"{kind} {{ {fields} }}")
    lines.append("instance_group { kind: KIND_CPU }")
    lines.append(f'parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}')
    if max_batch:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {round(delay * 1e6)} }}")
    return "\n".join(lines)
