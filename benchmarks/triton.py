"""Published models beside NVIDIA's Triton, whose Python backend runs the same ONNX Runtime.

Clients and servers share this machine's cores. `tritonserver` must be on PATH.
"""

import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import farcall
from benchmarks.add_one import ADD_ONE, ADD_ONE_MODEL, checked
from benchmarks.harness import Figure, Report, alternate, main
from benchmarks.serving import MAX_BATCH, compare, largest_difference, make_feeds
from examples import embed
from farcall.launcher import ServerProcess
from farcall.transport.channels import Credentials, call_once
from farcall_protos.v1.service_pb2 import DescribeRequest

AT_ONCE = 16
BARE = "bare grpc.aio"
# With a delay, both servers wait until their batches are full.
DELAYED, DELAY = "minilm-delayed", 0.02
OWN = "farcall's client"
X = np.arange(16, dtype=np.float32)


def triton_client(stack: ExitStack, protocol: str, address: str, model: str) -> Callable[..., Any]:
    import tritonclient.grpc
    import tritonclient.http
    from tritonclient.utils import np_to_triton_dtype

    module = getattr(tritonclient, protocol)
    client = stack.enter_context(module.InferenceServerClient(address))
    output = "y" if model == "tiny" else "last_hidden_state"

    def call(**feed: np.ndarray) -> np.ndarray:
        inputs = [
            module.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in feed.items()
        ]
        return client.infer(model, inputs).as_numpy(output)

    return call


def analyzed_rate(protocol: str, address: str) -> float:
    """By a client in C++, which leaves more of the cores to the server."""
    command = f"perf_analyzer -m tiny -i {protocol} -u {address} --shape x:16"
    command += f" --concurrency-range {AT_ONCE} --measurement-interval 500 -s 999"
    output = subprocess.run(command.split(), capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"Throughput: ([\d.]+)", output)[0])


def start_bare(stack: ExitStack, *arguments: str) -> str:
    command = [sys.executable, "-m", "benchmarks.peers.bare_kserve", *arguments]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.terminate)
    return process.stdout.readline().strip()


def time_tiny_calls(
    report: Report, stack: ExitStack, addresses: dict[str, dict[str, str]], own: farcall.Session
) -> None:
    functions = {OWN: own.model("tiny")}
    for server, by_protocol in addresses.items():
        for protocol, address in by_protocol.items():
            call = triton_client(stack, protocol, address, "tiny")
            functions[f"{server}, tritonclient.{protocol}"] = lambda x, call=call: call(x=x)
    report.timings |= alternate(checked(functions, X), blocks=12, block_seconds=0.25, pause=0.05)
    report.ratio(f"{BARE}, tritonclient.grpc", "Triton, tritonclient.grpc")
    report.ratio("farcall, tritonclient.grpc", "Triton, tritonclient.grpc", at_most=1.4)
    report.ratio("farcall, tritonclient.http", "Triton, tritonclient.http", at_most=1.4)
    report.ratio(OWN, "Triton, tritonclient.grpc", at_most=0.5)
    report.ratio(OWN, "Triton, tritonclient.http")


def run() -> Report:
    report = Report("Beside Triton")
    if not shutil.which("tritonserver"):
        report.title += ": skipped, since tritonserver is not on PATH (peers/install-triton)"
        return report
    from benchmarks.peers.triton_server import start_triton

    path = hf_hub_download(embed.MODEL, "onnx/model.onnx")
    feeds = make_feeds([16] * 64, "input_ids", "attention_mask", "token_type_ids")
    with ExitStack() as stack:
        # Like Triton, it has no token.
        process = ServerProcess({"port": 0, "http_port": 0, "drain_time": 0}, None)
        stack.callback(process.stop)
        own = stack.enter_context(farcall.connect(process.address))
        own.publish("tiny", ADD_ONE)
        own.publish("minilm", path, max_batch=MAX_BATCH)
        own.publish(DELAYED, path, max_batch=MAX_BATCH, max_delay=DELAY)
        models = {
            "tiny": (ADD_ONE_MODEL, 0, 0.0),
            "minilm": (minilm := onnx.load(path), MAX_BATCH, 0.0),
            DELAYED: (minilm, MAX_BATCH, DELAY),
        }
        theirs = start_triton(stack, models, threads := own.targets[0].attrs["num-cores"])
        about = call_once(
            process.address, Credentials(None, None), "Describe", DescribeRequest(), 10
        )
        addresses = {
            "farcall": {"grpc": process.address, "http": f"127.0.0.1:{about.http_port}"},
            "Triton": dict(zip(("grpc", "http"), theirs, strict=True)),
        }
        with_bare = addresses | {BARE: {"grpc": start_bare(stack)}}
        time_tiny_calls(report, stack, with_bare, own)

        contenders = {
            f"{server}, {model}, {AT_ONCE} at once": (
                [triton_client(stack, "grpc", at["grpc"], model) for _ in range(AT_ONCE)],
                inputs,
            )
            for model, inputs, servers in (
                ("tiny", [{"x": X}], with_bare),
                (
                    "minilm",
                    feeds,
                    addresses | {BARE: {"grpc": start_bare(stack, path, str(threads))}},
                ),
                (DELAYED, feeds, addresses),
            )
            for server, at in servers.items()
        }
        sessions = [stack.enter_context(farcall.connect(process.address)) for _ in range(AT_ONCE)]
        contenders[f"{OWN}, minilm, {AT_ONCE} at once"] = (
            [s.model("minilm") for s in sessions],
            feeds,
        )
        ours, others, bare = (contenders[f"{s}, minilm, {AT_ONCE} at once"][0] for s in with_bare)
        pairs = (ours, others), (others, ours), (bare, others)
        difference = max(largest_difference(many, one[0], feeds) for many, one in pairs)
        report.figures.append(Figure("largest difference of MiniLM's results", difference, 1e-4))
        rates = compare(report, contenders, blocks=11, block_seconds=0.8)
        for who, model, wanted in (
            ("farcall", "tiny", 0.8),
            (BARE, "tiny", None),
            ("farcall", "minilm", 1),
            (BARE, "minilm", None),
            ("farcall", DELAYED, 1),
            (OWN, "minilm", 1),
        ):
            name = f"{model}, {AT_ONCE} at once"
            # Within each round, since the machine's speed drifts.
            ratio = float(np.median(np.divide(rates[f"{who}, {name}"], rates[f"Triton, {name}"])))
            report.figures.append(Figure(f"rate, {name}: {who} / Triton", ratio, at_least=wanted))
        assert not any(model.error for model in own.models())

        for protocol in ("grpc", "http") if shutil.which("perf_analyzer") else ():
            for server, at in addresses.items():
                name = f"{server}, tiny, perf_analyzer over {protocol}: calls a second"
                report.figures.append(Figure(name, analyzed_rate(protocol, at[protocol])))
    return report


if __name__ == "__main__":
    main(run)
