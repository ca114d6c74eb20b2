"""Small random decoders of the usual kinds, scripts for one request, and their answers alone."""

import numpy as np
import onnxruntime

import farcall
from tests.support.onnx_models import parse

WORDS, WIDTH, POSITIONS = 97, 32, 512
PAD = {"attention_mask": (1, 0), "past.*": (2, 0)}
CUT = {"present.*": (2, "attention_mask")}
SIDES = {"genai": "right", "position_ids": "left"}
EMPTY = (np.zeros((1, 1, 0, WIDTH), np.float32),) * 2

_INTERFACE = f"""g (int64[batch, new] ids, int64[batch, total] attention_mask, POSITION_IDS
    float[batch, 1, past, {WIDTH}] "past.key", float[batch, 1, past, {WIDTH}] "past.value") => (
    float[batch, new, {WORDS}] logits,
    float[batch, 1, total, {WIDTH}] "present.key", float[batch, 1, total, {WIDTH}] "present.value")
"""
# As ONNX Runtime GenAI's builder writes it: a row's position is the sum of its mask.
_GENAI = """{
    x = Gather(embedding, ids)
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    sums = ReduceSum <keepdims = 0> (attention_mask, axis1)
    last = Sub(sums, one)
    lengths = Cast <to = 6> (last)
    shape = Shape(attention_mask)
    size = Gather(shape, one)
    total = Cast <to = 6> (size)
    mixed, "present.key", "present.value" = com.microsoft.GroupQueryAttention
        <num_heads = 1, kv_num_heads = 1, do_rotary = 1>
        (q, k, v, "past.key", "past.value", lengths, total, cos, sin)
    logits = MatMul(mixed, head)
}"""
# As transformers' exports do it: new keys go at the end, and the mask hides any others.
_POSITION_IDS = """{
    words = Gather(embedding, ids) places = Gather(positions, position_ids)
    sum = Add(words, places)
    x = Unsqueeze(sum, axis1)
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    "present.key" = Concat <axis = 2> ("past.key", k)
    "present.value" = Concat <axis = 2> ("past.value", v)
    keys = Transpose <perm = [0, 1, 3, 2]> ("present.key")
    scores = MatMul(q, keys)
    past = Shape <start = 2, end = 3> ("past.key")
    diagonal = Squeeze(past)
    mask = Unsqueeze(attention_mask, axes12)
    shape = Shape(scores)
    wide = Expand(mask, shape)
    causal = Trilu <upper = 0> (wide, diagonal)
    seen = Cast <to = 9> (causal)
    masked = Where(seen, scores, low)
    weights = Softmax(masked)
    mixed = MatMul(weights, "present.value")
    flat = Squeeze(mixed, axis1)
    logits = MatMul(flat, head)
}"""


def weights_of(**shapes):
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, np.float32) / (4 if name[0] == "w" else 1)
        for name, shape in shapes.items()
    }


def decoder(kind):
    square = WIDTH, WIDTH
    weights = weights_of(
        embedding=(WORDS, WIDTH), wq=square, wk=square, wv=square, head=(WIDTH, WORDS)
    )
    weights["axis1"] = np.array([1])
    if kind == "genai":
        angles = np.outer(np.arange(POSITIONS), 0.7 ** np.arange(WIDTH // 2)).astype(np.float32)
        weights |= {"cos": np.cos(angles), "sin": np.sin(angles), "one": np.array(1)}
        graph = _INTERFACE.replace("POSITION_IDS", "") + _GENAI
        return parse(graph, '"" : 21, "com.microsoft" : 1', **weights)
    weights |= weights_of(positions=(POSITIONS, WIDTH))
    weights |= {"axes12": np.array([1, 2]), "low": np.array(-1e30, np.float32)}
    inputs = _INTERFACE.replace("POSITION_IDS", "int64[batch, new] position_ids,")
    return parse(inputs + _POSITION_IDS, **weights)


def declared(kind, side=None):
    return farcall.padded(farcall.load(decoder(kind)), PAD, CUT, side=side or SIDES[kind])


def greedy(model, kind, empty=EMPTY, piece=4, first=lambda: None):
    if kind == "genai":

        def step(ids, seen, cache):
            return model(ids[None], np.ones((1, seen), np.int64), *cache)
    else:

        def step(ids, seen, cache):
            positions = np.arange(seen - len(ids), seen)
            return model(ids[None], np.ones((1, seen), np.int64), positions[None], *cache)

    @farcall.script(inputs={"prompt": "int64[n]"})
    def generate(prompt, count):
        first()
        cache, seen, unread = list(empty), 0, prompt
        while count:
            ids, unread = unread[:piece], unread[piece:]
            seen += len(ids)
            logits, *cache = step(ids, seen, cache)
            if len(unread) == 0:
                token = int(logits[0, -1].argmax())
                yield token
                unread, count = np.array([token]), count - 1

    return generate


def greedy_alone(model, empty=EMPTY):
    """A loop over ONNX Runtime itself, which reads the prompt whole."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]

    def generate(prompt, count):
        cache, ids, seen, tokens = empty, np.array([prompt]), 0, []
        for _ in range(count):
            positions = np.arange(seen, seen := seen + ids.size)[None]
            args = [ids, np.ones((1, seen), np.int64), *[positions] * ("position_ids" in names)]
            logits, *cache = session.run(None, dict(zip(names, [*args, *cache], strict=True)))
            tokens.append(int(logits[0, -1].argmax()))
            ids = np.array([tokens[-1:]])
        return tokens

    return generate


def recurrent(words=WORDS, width=WIDTH):
    """A language model of two LSTM layers, whose state has its rows second, as PyTorch's has."""
    state = f"float[2, batch, {width}]"
    graph = f"""g (int64[batch] ids, {state} h, {state} c)
        => (float[batch, {words}] logits, {state} next_h, {state} next_c) {{
        embedded = Gather(embedding, ids)
        x = Unsqueeze(embedded, axis0)
        h0, h1 = Split <num_outputs = 2> (h)
        c0, c1 = Split <num_outputs = 2> (c)
        y0, next_h0, next_c0 = LSTM <hidden_size = {width}> (x, w0, r0, , , h0, c0)
        y1, next_h1, next_c1 = LSTM <hidden_size = {width}> (next_h0, w1, r1, , , h1, c1)
        next_h = Concat <axis = 0> (next_h0, next_h1)
        next_c = Concat <axis = 0> (next_c0, next_c1)
        top = Squeeze(next_h1, axis0)
        logits = MatMul(top, head)
    }}"""
    gates = dict.fromkeys(["w0", "r0", "w1", "r1"], (1, 4 * width, width))
    weights = weights_of(embedding=(words, width), head=(width, words))
    random = np.random.default_rng(1)
    for name, shape in gates.items():
        weights[name] = random.standard_normal(shape, np.float32) / np.float32(width**0.5)
    return parse(graph, axis0=np.array([0]), **weights)
