"""Generate text in two turns. Between them, the KV cache waits on the server behind a handle.

pip install 'farcall[examples,torch]' transformers
python examples/two_turns.py
"""

import farcall
from generate import build, load_tokenizer, onnx_path, show

TURNS = ["My favourite city is Lisbon, because", " The best time to go there is"]


def main() -> None:
    tokenizer = load_tokenizer()
    executable = build(farcall.load(onnx_path()))
    with farcall.launch() as session:
        # Of the two results, the cache stays on the server and the last token comes back.
        generate = session.load(executable, progress=True).options(keep=[True, False])
        cache, unread = None, []
        for text in TURNS:
            print(text, end="", flush=True)
            stream = generate.stream([*unread, *tokenizer.encode(text).ids], 16, cache=cache)
            show(stream, tokenizer)
            cache, unread = stream.result()
            print(f"[the server keeps {len(cache)} tensors of shape {cache[0].shape}]")


if __name__ == "__main__":
    main()
