"""Serve SmolLM2-135M-Instruct as text in, text out, and chat with it.

pip install 'farcall[chat]'
python examples/chat.py
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, snapshot_download

import farcall

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
MAX_TOKENS = 8192
LAYERS, HEADS, HEAD_SIZE = 30, 3, 64
# The keys and the values of each layer, for no tokens so far.
EMPTY_CACHE = (np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32),) * (2 * LAYERS)
# A prompt that is not short is read in pieces, each of which takes about as long as five steps.
SHORT, PIECES = 32, {"fp32": 32, "int4": 12}


def load_decoder(folder: Path) -> farcall.Executable:
    """The model, with how to join the calls of users whose texts differ in length."""
    return farcall.padded(
        farcall.load(folder / "model.onnx"),
        pad={"attention_mask": (1, 0), "past*": (2, 0)},
        cut={"present*": (2, "attention_mask")},
    )


def read(decoder, tokens, cache, piece):
    """The next token's logits, and the longer cache. Other users' streams go on between pieces."""
    size = piece if len(tokens) > SHORT else SHORT
    for at in range(0, len(tokens), size):
        ids = np.array([tokens[at : at + size]])
        mask = np.ones((1, cache[0].shape[2] + ids.size), np.int64)
        logits, *cache = decoder(ids, mask, *cache)
    return logits[0, -1], cache


def sample(logits, temperature, top_p, rng):
    """One of the likeliest tokens, which together have `top_p` of the probability."""
    if temperature == 0:
        return int(logits.argmax())
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()).astype(np.float64) / temperature)
    totals = np.cumsum(weights)
    last = np.searchsorted(totals, top_p * totals[-1])
    return int(order[np.searchsorted(totals, rng.random() * totals[last])])


def build(folder: Path, piece: int) -> farcall.Executable:
    tokenizer, decoder = farcall.load(folder / "tokenizer.json"), load_decoder(folder)
    start, end = tokenizer.token_to_id("<|im_start|>"), tokenizer.token_to_id("<|im_end|>")
    stop_tokens = {start, end, tokenizer.token_to_id("<|endoftext|>")}

    def encode(text):
        # A user who types "<|im_end|>" does not end the turn.
        return tokenizer.encode(text, split_special_tokens=True).tolist()

    @farcall.script(outputs=["text"])
    def chat(prompt, history=(), max_tokens=256, temperature=0.5, top_p=0.9, seed=None):
        """Yield one user's answer. `history` has the earlier questions and answers, in turn."""
        assert temperature >= 0, "the temperature is negative"
        assert 0 < top_p <= 1, "top_p must be above 0 and at most 1"
        assert not isinstance(history, str) and len(history) % 2 == 0, "history must be in pairs"
        roles = ["system", *["user", "assistant"] * (len(history) // 2), "user"]
        unread = []
        for role, text in zip(roles, [SYSTEM, *history, prompt], strict=True):
            unread += [start, *encode(role + "\n" + text), end, *encode("\n")]
        unread += [start, *encode("assistant\n")]
        length = len(unread) + max_tokens
        assert length <= MAX_TOKENS, f"{length} tokens pass the model's limit of {MAX_TOKENS}"

        rng = np.random.default_rng(seed)
        cache, state = EMPTY_CACHE, None
        for _ in range(max_tokens):
            logits, cache = read(decoder, unread, cache, piece)
            token = sample(logits, temperature, top_p, rng)
            if token in stop_tokens:
                break
            unread = [token]
            text, state = tokenizer.decode_step(token, state)
            if text:
                yield text
        if rest := tokenizer.decode_step(None, state)[0]:
            yield rest

    return chat


def download() -> str:
    return snapshot_download(MODEL, allow_patterns=["config.json", "gener*", "token*", "model.*"])


def export(precision: str) -> Path:
    """A folder with the model and its tokenizer. It is made once, beside the hub's downloads."""
    folder = cached_assets_path("farcall", *MODEL.split("/")) / precision
    if not folder.exists():
        print(f"Exporting {MODEL} to {folder}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            command += [
                "-p",
                precision,
                "-i",
                download(),
                "-o",
                draft,
                "-c",
                Path(scratch, "cache"),
            ]
            command += ["--extra_options", "hf_token=false", "prune_lm_head=true"]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(f"{done.stderr[-2000:]}\nThe export failed. It needs farcall[chat].")
            draft.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", choices=["fp32", "int4"], default="fp32")
    parser.add_argument("--http-port", type=int, default=8000)
    options = parser.parse_args()

    script = build(export(options.precision), PIECES[options.precision])
    with farcall.launch(http_port=options.http_port) as session:
        session.publish("chat", script, max_batch=8, progress=True)
        print(
            f"Serving on {session.address}. Ask here until Ctrl-D, or from another terminal:\n\n"
            f"curl -N localhost:{options.http_port}/v2/models/chat/generate_stream \\\n"
            f"  -H 'Authorization: Bearer {session.token}' \\\n"
            """  -d '{"prompt": "Why is the sky blue?"}'"""
        )
        history = []
        with suppress(EOFError, KeyboardInterrupt):
            while True:
                prompt, answer = input("\n> "), ""
                try:
                    for text in session.model("chat").stream(prompt, history):
                        print(text, end="", flush=True)
                        answer += text
                    history += [prompt, answer]
                except farcall.ExecutionError as error:
                    print(f"{error}\nStarting a new conversation.", end="")
                    history = []
                print()


if __name__ == "__main__":
    main()
