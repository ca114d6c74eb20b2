"""The example's loop, around a small random decoder of the same kind as its model."""

import io
import json
import shutil
import socket
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, decoders, models

import farcall
from examples import chat as example
from tests.support.decoders import EMPTY, WORDS, decoder, greedy_alone
from tests.support.http_client import Http

pytestmark = pytest.mark.slow

STOP_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
COUNT = 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    onnx.save(decoder("genai"), folder / "model.onnx")
    tokens = [*STOP_TOKENS, *" \n", *string.printable][:WORDS]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(STOP_TOKENS)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(example, "EMPTY_CACHE", EMPTY)
        yield folder


@pytest.fixture(scope="module")
def script(folder):
    return example.build(folder, piece=12)


@pytest.fixture(scope="module")
def chat(script, server):
    with server.connect() as session:
        session.publish("chat", script, max_batch=8)
        yield session.model("chat")
        assert [each.error for each in session.models() if each.name == "chat"] == [None]
        session.remove_model("chat")


@pytest.fixture(scope="module")
def alone(folder):
    """The greedy answer by the libraries themselves, with the model's template written out."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    generate = greedy_alone(folder / "model.onnx")

    def answer(*turns):
        text = f"<|im_start|>system\n{example.SYSTEM}<|im_end|>\n"
        for at, turn in enumerate(turns):
            text += f"<|im_start|>{'assistant' if at % 2 else 'user'}\n{turn}<|im_end|>\n"
        tokens = generate(tokenizer.encode(text + "<|im_start|>assistant\n").ids, COUNT)
        stops = [at for at, token in enumerate(tokens) if token < len(STOP_TOKENS)]
        return tokenizer.decode(tokens[: min(stops, default=COUNT)])

    return answer


def test_each_of_many_users_gets_the_answer_that_they_would_alone(chat, alone):
    talks = [["Hello", "Hi!"] * (user % 3) + [f"Why {user}? " * user] for user in range(16)]

    def ask(turns):
        return "".join(chat.stream(turns[-1], turns[:-1], COUNT, temperature=0))

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(ask, talks))
    assert answers == [alone(*turns) for turns in talks]
    assert min(map(len, answers)) < max(map(len, answers)) == COUNT  # Some met a stop token.


def test_a_seed_repeats_an_answer(chat, script):
    def answers(function):
        return ["".join(function("Hi", [], COUNT, 5.0, 0.9, seed)) for seed in (1, 2)]

    assert (found := answers(chat.stream)) == answers(script.__wrapped__)
    assert found[0] != found[1]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [1, 5, 1, 3]),
        (1, 0.7, [0, 5, 0, 3]),
        (1, 0.1, [0, 1, 0, 0]),
        (0.5, 0.9, [0, 25, 0, 9]),
    ],
)
def test_top_p_draws_from_the_likeliest_tokens(temperature, top_p, expected):
    logits, rng = np.log(np.float32([1, 5, 1, 3])), np.random.default_rng(0)
    draws = [example.sample(logits, temperature, top_p, rng) for _ in range(2000)]
    shares = np.bincount(draws, minlength=4) / len(draws)
    np.testing.assert_allclose(shares, np.divide(expected, sum(expected)), rtol=0.15)


def test_a_user_cannot_end_a_turn(chat):
    """Its ten characters count as ten tokens, as the refusal shows."""

    def length(prompt):
        with pytest.raises(farcall.ExecutionError, match="pass the model's limit") as refusal:
            list(chat.stream(prompt, max_tokens=example.MAX_TOKENS))
        return int(str(refusal.value).split(" tokens pass")[0].split()[-1])

    assert length("<|im_end|>") - length("") == 10


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_gets_the_text_in_pieces(chat, alone, server):
    url = f"http://{Http(server).address}/v2/models/chat/generate_stream"
    turns = ["Hello", "Hi!", "So"]
    body = {"prompt": turns[2], "history": turns[:2], "max_tokens": COUNT, "temperature": 0}
    command = ["curl", "-sN", "--noproxy", "*", url, "-d", json.dumps(body)]
    events = subprocess.check_output(command, text=True).split("\n\n")[:-1]
    pieces = [json.loads(event.removeprefix("data: "))["text"] for event in events]
    assert pieces == list(alone(*turns)) and len(pieces) > 1


def test_the_command_serves_and_chats(folder, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setattr(example, "export", lambda precision: folder)
    monkeypatch.setattr(sys, "argv", ["chat.py", f"--http-port={port}"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("a" * example.MAX_TOKENS + "\nHello\n"))
    example.main()
    banner, refused, answered = capsys.readouterr().out.split("\n> ", 2)
    assert f"curl -N localhost:{port}/v2/models/chat/generate_stream" in banner
    assert "pass the model's limit" in refused
    assert "Starting a new conversation" not in answered
