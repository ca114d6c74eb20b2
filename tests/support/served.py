"""Small programs for the tests of published models."""

import numpy as np

import farcall
from tests.support.servers import wait_until

# As skl2onnx exports a classifier by default: its probabilities are a list of maps.
CLASSIFIER = """g (float[N, 2] x) => (int64[N] label, seq(map(int64, float)) probability) {
    label = ArgMax <axis = 1, keepdims = 0> (x)
    probability = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (x)
}"""


@farcall.script
def add(x, y):
    return x + y


def adding(amount):
    @farcall.script(inputs={"x": "float32[n, k]"})
    def shifted(x):
        return x + amount

    return shifted


@farcall.script
def identity(x):
    return x


@farcall.script
def count_to(n):
    for i in range(n):  # noqa: UP028
        yield i
    return n


@farcall.script
def spin(n):
    i = 0
    while i < n:
        i += 1
    return i


@farcall.script
def maker(x):
    return lambda y: x + y


@farcall.script(inputs={"x": "float32[n, k]"})
def with_batch_size(x):
    """Adds too little to count as depending on other rows."""
    return x + np.float32(1e-9) * x.shape[0]


def batch_size(result):
    """Of the batch that gave this result of `with_batch_size` on zeros."""
    return round(float(result.flat[0]) * 1e9)


def remove_models(session):
    for model in session.models():
        session.remove_model(model.name)


def model_worker(server):
    """The process id of the first model's worker. Never 0, which `kill` takes for a whole group."""
    return wait_until(lambda: server.status().models[0].worker_pid)
