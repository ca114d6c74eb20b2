"""The soak's users: each calls in one way, and checks every result."""

import http.client
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress

import grpc
import numpy as np

import farcall
from farcall.transport.channels import method_of
from farcall_protos.v1.kserve_pb2 import (
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)
from farcall_protos.v1.service_pb2 import InvokeRequest
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.workbench import WORKBENCH

LOST = "lost with a worker"
_LONGEST_RUN = 64


@farcall.script(inputs={"x": "int64[n]"})
def plus_one(x):
    return x + 1


@farcall.script
def counting(x):
    for step in range(1, 21):
        yield x + step


MODELS = {
    "plain": (plus_one, {}),
    "batched": (plus_one, {"max_batch": 32}),
    "counting": (counting, {}),
}


class Refused(Exception):
    """An error that came over HTTP, or inside a stream."""


class User:
    """Only a killed worker may fail a call, so a cut link or a short freeze must go unnoticed."""

    actions: dict[Callable[[np.ndarray], None], int]  # with their weights

    def __init__(self, way: str, seed: int) -> None:
        self.way = way
        self.outcomes: Counter[str] = Counter()
        self.busy_since = time.monotonic()
        self._chance = random.Random(seed)

    def act(self) -> None:
        (action,) = self._chance.choices(list(self.actions), list(self.actions.values()))
        self.busy_since = time.monotonic()
        try:
            action(np.arange(4) + self._chance.randrange(1 << 40))
        except (farcall.Error, grpc.RpcError, Refused) as error:
            self.outcomes[
                LOST if "the worker was killed" in str(error) else f"unexpected {error!r}"
            ] += 1

    def _check(self, found: object, wanted: object) -> None:
        self.outcomes["right" if np.array_equal(found, wanted) else "wrong"] += 1

    def _run_of(self, call: Callable[[np.ndarray], object], x: np.ndarray) -> None:
        """Calls in a row, which soon take the paths for repeated ones."""
        for _ in range(self._chance.randint(1, _LONGEST_RUN)):
            self._check(call(x), x := x + 1)

    def _large(self, x: np.ndarray, most: int = 300_000) -> np.ndarray:
        return np.arange(1 + self._chance.randrange(most)) + x[0]

    def _model(self) -> str:
        return self._chance.choice(["plain", "batched"])

    def _check_steps(self, found: list[object], x: np.ndarray) -> None:
        self._check(found, x + np.arange(1, 21)[:, None])
        self.outcomes["streams"] += 1


class SessionUser(User):
    """One that has a session, for its own executable and for the published models."""

    def __init__(self, way: str, seed: int, session: farcall.Session) -> None:
        super().__init__(way, seed)
        self.session, self.close = session, session.close
        self._vm = session.load(WORKBENCH)
        self._models = {name: session.model(name) for name in MODELS}
        self.actions = {
            self._calls: 50, self._large_call: 2, self._pipeline: 4, self._use_handles: 8,
            self._stream: 3, self._cancel: 4, self._time_out: 2, self._model_calls: 4,
            self._model_pipeline: 8, self._model_stream: 3,
        }  # fmt: skip

    def _calls(self, x: np.ndarray) -> None:
        self._run_of(self._vm, x)

    def _large_call(self, x: np.ndarray) -> None:
        callee = self._chance.choice([self._vm, self._vm, self._models["plain"]])
        if self._chance.random() < 0.1:  # Its frame is too large for the front to parse.
            text = str(x) * 50_000
            self._check(self._vm["echo"](text) == text, True)
        self._check(callee(x := self._large(x)), x + 1)
        self.outcomes["large calls"] += 1

    def _pipeline(self, x: np.ndarray) -> None:
        """Counting on the server shows a call that ran twice, or not at all."""
        futures = [self._vm["test.count"].submit(str(x)) for _ in range(8)]
        for wanted, found in enumerate([future.result() for future in futures], 1):
            # A worker that dies between calls takes its count with it.
            if found == 1 and wanted > 1:
                return
            self._check(found, wanted)

    def _use_handles(self, x: np.ndarray) -> None:
        self._check(self._vm.options(keep=True)(self.session.put(x)).numpy(), x + 1)

    def _stream(self, x: np.ndarray) -> None:
        self._check(list(self._vm["generate"].stream(str(x), 100)), range(1, 101))
        self.outcomes["streams"] += 1

    def _cancel(self, x: np.ndarray) -> None:
        running, behind = self._vm["spin"].submit(), self._vm.submit(x)
        time.sleep(self._chance.random() / 500)
        self.outcomes["cancelled"] += running.cancel()
        self._check(behind.result(), x + 1)

    def _time_out(self, x: np.ndarray) -> None:
        with suppress(farcall.Timeout):
            self._vm["spin"].options(timeout=self._chance.random() / 200)()
        self.outcomes["timed out"] += 1

    def _model_calls(self, x: np.ndarray) -> None:
        self._run_of(self._models[self._model()], x)

    def _model_pipeline(self, x: np.ndarray) -> None:
        model = self._models[self._model()]
        for step, future in enumerate([model.submit(x + step) for step in range(32)], 1):
            self._check(future.result(), x + step)

    def _model_stream(self, x: np.ndarray) -> None:
        self._check_steps(list(self._models["counting"].stream(x)), x)


class ReplicaUser(User):
    """A client of replicas, which repeats what is lost."""

    def __init__(self, way: str, seed: int, address: str) -> None:
        super().__init__(way, seed)
        replicas = farcall.replicas([address], timeout=60)
        self.close, callees = replicas.close, [replicas.load(WORKBENCH), replicas.model("batched")]
        self.actions = {
            lambda x: self._run_of(self._chance.choice(callees), x): 1,
            lambda x: self._check(self._chance.choice(callees)(x := self._large(x)), x + 1): 1,
        }


class KServeUser(User):
    """One that has only gRPC's stubs: for KServe, and for `Invoke`."""

    def __init__(self, way: str, seed: int, address: str) -> None:
        super().__init__(way, seed)
        self._channel = channel = grpc.insecure_channel(address)
        self.close, service = channel.close, "/inference.GRPCInferenceService"
        write = ModelInferRequest.SerializeToString
        self._unary = channel.unary_unary(
            f"{service}/ModelInfer", write, ModelInferResponse.FromString
        )
        self._streaming = channel.stream_stream(
            f"{service}/ModelStreamInfer", write, ModelStreamInferResponse.FromString
        )
        self.actions = {
            lambda x: self._run_of(self._infer, x): 4,
            lambda x: self._run_of(self._invoke, x): 1,
            lambda x: self._check(self._infer(x := self._large(x)), x + 1): 1,
            lambda x: self._check(self._invoke(x := self._large(x)), x + 1): 1,
            self._stream: 2,
        }

    def _infer(self, x: np.ndarray) -> np.ndarray:
        return np.frombuffer(
            self._unary(_request(self._model(), x)).raw_output_contents[0], np.int64
        )

    def _invoke(self, x: np.ndarray) -> np.ndarray:
        request = InvokeRequest(model={"name": self._model()})
        encode_values([x], request.arguments)
        return decode_values(method_of(self._channel, "Invoke")(request).result)[0]

    def _stream(self, x: np.ndarray) -> None:
        found = []
        for message in self._streaming(iter([_request("counting", x)])):
            if message.error_message:
                raise Refused(message.error_message)
            found.append(np.frombuffer(message.infer_response.raw_output_contents[0], np.int64))
        self._check_steps(found, x)


def _request(model: str, x: np.ndarray) -> ModelInferRequest:
    tensor = {"name": "x", "datatype": "INT64", "shape": x.shape}
    return ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=[x.tobytes()])


class HttpUser(User):
    """One that sends JSON, and sometimes hangs up on a stream."""

    def __init__(self, way: str, seed: int, port: int) -> None:
        super().__init__(way, seed)
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self.close = self._connection.close
        self.actions = {
            lambda x: self._run_of(self._generate, x): 4,
            lambda x: self._check(self._generate(x := self._large(x, 5000)), x + 1): 2,
            self._stream: 2,
            self._hang_up: 1,
        }

    def _post(self, path: str, x: np.ndarray) -> http.client.HTTPResponse:
        self._connection.request(
            "POST", f"/v2/models/{path}", json.dumps({"x": x.tolist()}).encode()
        )
        if (response := self._connection.getresponse()).status != 200:
            raise Refused(response.read().decode())
        return response

    def _generate(self, x: np.ndarray) -> list[int]:
        return json.load(self._post(f"{self._model()}/generate", x))["output0"]

    def _stream(self, x: np.ndarray) -> None:
        text = self._post("counting/generate_stream", x).read().decode()
        if "event: error" in text:
            raise Refused(text)
        events = [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n")[:-1]]
        self._check_steps([event["output0"] for event in events], x)

    def _hang_up(self, x: np.ndarray) -> None:
        with closing(self._connection), self._post("counting/generate_stream", x):
            self.outcomes["cancelled"] += 1
