import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import farcall
from examples import generate as example
from tests.support.hub import require_hub
from tests.support.relay import Relay

# The first run exports the model.
pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.timeout(600)]

PROMPT, COUNT = [464, 1266, 835, 284, 2193, 318], 20


@pytest.fixture(scope="module")
def executable():
    for module in ("torch", "onnxscript", "transformers"):
        pytest.importorskip(module)
    require_hub(example.MODEL)
    return example.build(farcall.load(example.onnx_path()))


@pytest.fixture(scope="module")
def relay(server):
    with Relay(server.address) as running:
        yield running


@pytest.fixture(scope="module")
def generate(executable, server, relay):
    with farcall.connect(relay.address, server.token, shared_memory=False) as session:
        yield session.load(executable).options(keep=[True, False])


@pytest.fixture(scope="module")
def greedy(executable):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(example.MODEL)

    def continue_text(ids):
        output = model.generate(torch.tensor([ids]), max_new_tokens=COUNT, do_sample=False)
        return output[0, len(ids) :].tolist()

    return continue_text


def test_greedy_tokens_equal_those_of_transformers(generate, greedy):
    assert list(generate.stream(PROMPT, COUNT)) == greedy(PROMPT)


def test_seeded_sampling_equals_the_undecorated_function(generate, executable):
    plain = executable.__wrapped__
    texts = [list(generate.stream(PROMPT, COUNT, 0.9, seed)) for seed in (1, 2)]
    assert texts == [list(plain(np.array(PROMPT), COUNT, 0.9, seed)) for seed in (1, 2)]
    assert texts[0] != texts[1]


def test_the_cache_stays_on_the_server_between_turns(generate, greedy, relay):
    before, more = relay.total_bytes, [290, 262, 1306, 2239, 318]
    stream = generate.stream(PROMPT, COUNT)
    first = list(stream)
    cache, unread = stream.result()
    second = list(generate.stream([*unread, *more], COUNT, cache=cache))
    assert relay.total_bytes - before < 20_000  # One token's cache is 36,864 bytes.
    assert second == greedy(PROMPT + first + more)
    assert cache[0].shape == (1, 12, len(PROMPT) + COUNT - 1, 64)


def test_text_past_the_models_limit_is_refused(generate):
    with pytest.raises(farcall.ExecutionError, match="2006 tokens pass the model's limit"):
        list(generate.stream(PROMPT, 2000))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("generate.py", ["Once upon a", "--temperature=0", "--tokens=3"], "Once upon a time"),
        ("two_turns.py", [], "[the server keeps 12 tensors of shape (1, 12, "),
    ],
)
def test_the_examples_run(executable, name, arguments, expected, monkeypatch, capsys):
    path = Path(example.__file__).with_name(name)
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(path), run_name="__main__")
    assert expected in capsys.readouterr().out
