"""Stream text from distilgpt2 in one call. The loop and the KV cache stay on the server.

pip install 'farcall[examples,torch]' transformers
python examples/generate.py "The best way to learn is" --temperature 0.8 --seed 1
"""

import argparse
import sys
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import farcall

MODEL = "distilbert/distilgpt2"
END_OF_TEXT, MAX_TOKENS = 50256, 1024
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
# The keys and the values of each layer, for no tokens so far.
EMPTY_CACHE = (np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32),) * (2 * LAYERS)


def pick(logits, temperature, rng):
    if temperature == 0:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    return int(rng.choice(len(weights), p=weights / weights.sum()))


def build(model: farcall.Executable) -> farcall.Executable:
    @farcall.script(inputs={"prompt": "int64[tokens]"})
    def generate(prompt, count, temperature=0.0, seed=0, cache=None):
        """Yield up to `count` tokens. Return the cache, and the token that is not in it yet."""
        if cache is None:
            cache = EMPTY_CACHE
        assert len(prompt) > 0, "the prompt is empty"
        assert temperature >= 0, "the temperature is negative"
        length = cache[0].shape[2] + len(prompt) + count
        assert length <= MAX_TOKENS, f"{length} tokens pass the model's limit of {MAX_TOKENS}"

        rng = np.random.default_rng(seed)
        unread = prompt
        for _ in range(count):
            logits, *cache = model(unread[None], *cache)
            token = pick(logits, temperature, rng)
            unread = np.array([token])
            if token == END_OF_TEXT:
                break
            yield token
        return tuple(cache), unread

    return generate


def export(path: Path) -> None:
    """Write a model from (ids, *cache) to (the next token's logits, *the longer cache)."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")

        def forward(self, ids, cache):
            past = DynamicCache()
            for layer in range(LAYERS):
                past.update(cache[2 * layer], cache[2 * layer + 1], layer)
            logits = self.model(ids, past_key_values=past, logits_to_keep=1).logits
            return logits[0, 0], *(t for layer in past.layers for t in (layer.keys, layer.values))

    cache = [torch.zeros(1, HEADS, 5, HEAD_SIZE) for _ in EMPTY_CACHE]
    program = torch.onnx.export(
        Step().eval(),
        (torch.zeros(1, 3, dtype=torch.int64), cache),
        dynamic_shapes=({1: "new"}, [{2: "past"} for _ in cache]),
        dynamo=True,
        verbose=False,
    )
    program.save(path, external_data=False)


def onnx_path() -> Path:
    """The hub has only PyTorch weights, so they are exported once and kept beside its downloads."""
    path = cached_assets_path("farcall", *MODEL.split("/")) / "model.onnx"
    if not path.exists():
        print(f"Exporting {MODEL} to {path}", file=sys.stderr, flush=True)
        with warnings.catch_warnings(action="ignore"):
            export(draft := path.with_name("draft.onnx"))
        draft.replace(path)
    return path


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def show(tokens: Iterable[int], tokenizer: Tokenizer) -> int:
    """Print the text as it arrives, and count its tokens. A character may span several."""
    decoder, count = DecodeStream(), 0
    for token in tokens:
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
        count += 1
    print()
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    tokenizer = load_tokenizer()
    executable = build(farcall.load(onnx_path()))
    with farcall.launch() as session:
        generate = session.load(executable, progress=True)
        prompt = tokenizer.encode(options.prompt).ids
        print(options.prompt, end="", flush=True)
        start = time.perf_counter()
        # With keep, the cache that the function returns stays on the server.
        stream = generate.options(keep=True).stream(
            prompt, options.tokens, options.temperature, options.seed
        )
        count = show(stream, tokenizer)
        print(f"[{count} tokens, {count / (time.perf_counter() - start):.1f} a second]")


if __name__ == "__main__":
    main()
