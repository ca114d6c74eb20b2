"""Embed sentences with all-MiniLM-L6-v2 on a farcall server, and print the closest pair.

pip install 'farcall[examples]'
python examples/embed.py ["a sentence" "another" ...]
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import farcall

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SENTENCES = [
    "The server runs the model and sends back the result.",
    "A kitten is asleep on the windowsill.",
    "Interest rates rose again in the spring.",
    "A small cat naps by the window.",
    "Knead the dough for ten minutes.",
]


def build() -> farcall.Executable:
    """The model, mean pooling and normalisation, as one executable."""
    encoder = farcall.load(hf_hub_download(MODEL, "onnx/model.onnx"))

    @farcall.script(inputs={"ids": "int64[batch, tokens]", "mask": "int64[batch, tokens]"})
    def embed(ids, mask):
        hidden = encoder(ids, mask, np.zeros_like(ids))
        weights = mask[:, :, None].astype(np.float32)
        mean = (hidden * weights).sum(axis=1) / weights.sum(axis=1)
        return mean / np.linalg.norm(mean, axis=1, keepdims=True)

    return embed


def tokenize(sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    encoded = tokenizer.encode_batch(sentences)
    return np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences")

    print(f"Fetching {MODEL}", flush=True)
    executable = build()
    ids, mask = tokenize(sentences)

    # Without shared memory, calls go over TCP, as they would to another machine.
    with farcall.launch(shared_memory=False) as session:
        print(f"Started a server on {session.address}", flush=True)
        embed = session.load(executable, progress=True)
        embed(ids, mask)  # The first call warms the engine up.
        start = time.perf_counter()
        vectors = embed(ids, mask)
        seconds, transport = time.perf_counter() - start, session.transport

    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    first, second = np.unravel_index(similarity.argmax(), similarity.shape)
    print(f"Embedded {len(sentences)} sentences over {transport} in {seconds * 1e3:.1f} ms")
    print(f"The closest pair, with a cosine similarity of {similarity[first, second]:.2f}:")
    print(f"  {sentences[first]}\n  {sentences[second]}")


if __name__ == "__main__":
    main()
