"""Embed sentences with all-MiniLM-L6-v2 on a farcall server, and print the closest pair.

pip install 'farcall[examples]'
python examples/embed.py ["a sentence" "another" ...]
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download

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


def pool(hidden, mask):
    """The mean over each row's own tokens, at length 1."""
    weights = mask[:, :, None].astype(np.float32)
    mean = (hidden * weights).sum(axis=1) / weights.sum(axis=1)
    return mean / np.linalg.norm(mean, axis=1, keepdims=True)


def build() -> farcall.Executable:
    """The tokenizer, the model, mean pooling and normalisation, as one executable."""
    tokenizer = farcall.load(hf_hub_download(MODEL, "tokenizer.json"))
    encoder = farcall.load(hf_hub_download(MODEL, "onnx/model.onnx"))

    @farcall.script(inputs={"texts": "string[batch]"}, outputs={"vectors": "float32[batch, 384]"})
    def embed(texts):
        ids, mask, type_ids = tokenizer.encode_batch(texts, max_length=MAX_TOKENS)
        return pool(encoder(ids, mask, type_ids), mask)

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences")

    print(f"Fetching {MODEL}", flush=True)
    executable = build()

    # Without shared memory, calls go over TCP, as they would to another machine.
    with farcall.launch(shared_memory=False) as session:
        print(f"Started a server on {session.address}", flush=True)
        embed = session.load(executable, progress=True)
        embed(sentences)  # The first call warms the engine up.
        start = time.perf_counter()
        vectors = embed(sentences)
        seconds, transport = time.perf_counter() - start, session.transport

    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    first, second = np.unravel_index(similarity.argmax(), similarity.shape)
    print(f"Embedded {len(sentences)} sentences over {transport} in {seconds * 1e3:.1f} ms")
    print(f"The closest pair, with a cosine similarity of {similarity[first, second]:.2f}:")
    print(f"  {sentences[first]}\n  {sentences[second]}")


if __name__ == "__main__":
    main()
