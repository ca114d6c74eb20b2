"""Tokenizers, against the `tokenizers` library used directly."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import farcall
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.engines.tokenizer import MAX_CHARACTERS
from tests.support.hub import hub_file
from tests.support.servers import Server
from tests.support.tokenizer_files import CORPUS, KINDS, reference, tokenizer_json

AWKWARD = ["", " ", "  the  tea ", "naïve 🧑‍🚀 日本語!", "a\0b\r\n", "<s>the</s>", "\ufffd the"]
TEXTS = st.lists(st.sampled_from([*AWKWARD, *CORPUS[0].split(), " "]), max_size=9).map("".join)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(text, encoding="utf-8", name="tokenizer.json"):
        path = tmp_path_factory.mktemp("tokenizer") / name
        path.write_bytes(text.encode(encoding))
        return farcall.load(path)

    return load


@pytest.fixture(scope="module", params=KINDS)
def both(request, load):
    return load(tokenizer_json(request.param)), reference(request.param)


@pytest.fixture(scope="module")
def tokenizer(load):
    return load(tokenizer_json("byte level"))


def tables(encodings):
    return [[getattr(e, name) for e in encodings] for name in ("ids", "attention_mask", "type_ids")]


def lists(arrays):
    assert {array.dtype for array in arrays} == {np.dtype(np.int64)}
    return [array.tolist() for array in arrays]


def pieces(tokenizer, ids, skip=True):
    state, found = None, []
    for each in [*ids, None]:
        piece, state = tokenizer.decode_step(each, state, skip)
        found.append(piece)
    return found


@settings(max_examples=20)
@given(TEXTS, st.none() | TEXTS, st.booleans(), st.booleans())
def test_encoding_and_decoding(both, text, pair, add, skip):
    ours, theirs = both
    expected = theirs.encode(text, pair, add_special_tokens=add).ids
    ids = ours.encode(text, pair, add_special_tokens=add)
    np.testing.assert_array_equal(ids, np.array(expected, np.int64), strict=True)
    assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(expected, skip)
    assert "".join(pieces(ours, ids, skip)) == theirs.decode(expected, skip)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
    st.none() | st.integers(5, 30),
    st.sampled_from(["left", "right"]),
)
def test_batches_and_pairs_are_cut_and_padded(both, rows, paired, add, max_length, side):
    ours, theirs = both[0], Tokenizer.from_str(both[1].to_str())
    theirs.enable_padding(direction=side, pad_id=3)
    if max_length:
        theirs.enable_truncation(max_length)
    texts, pairs = zip(*rows, strict=True)
    expected = theirs.encode_batch(rows if paired else texts, add_special_tokens=add)
    found = ours.encode_batch(
        texts, pairs if paired else None, add, max_length=max_length, pad_side=side, pad_id=3
    )
    assert lists(found) == tables(expected)
    assert ours.decode_batch(found[0]) == theirs.decode_batch([e.ids for e in expected])


@pytest.mark.parametrize("strategy", ["longest_first", "only_first", "only_second"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_files_own_settings_apply(load, strategy, side):
    theirs = reference("word piece")
    theirs.enable_truncation(16, strategy=strategy, direction=side)
    theirs.enable_padding(direction=side, pad_id=3, pad_type_id=1, length=20)
    ours, rows = load(theirs.to_str()), [("the tea is hot " * 2, "a dog in the café !"), ("a", "")]
    expected = tables(theirs.encode_batch(rows))
    assert lists(ours.encode_batch(*zip(*rows, strict=True), pad_to=20)) == expected
    assert ours.encode_batch(["a", "the tea"])[0].shape == (2, 4)
    assert len(ours.encode("a")) == 3  # It gives no mask, so it never pads.
    assert len(ours.encode(CORPUS[0] * 3, max_length=1000)) > 16
    if strategy != "longest_first":
        with pytest.raises(farcall.InvalidArgument, match=f"{strategy} cannot cut"):
            ours.encode(CORPUS[0] * 3, CORPUS[1] * 3)


@pytest.mark.slow
def test_two_long_texts_are_cut_in_little_memory(load):
    """In a worker that has room for the texts, but not for every pair of their pieces."""
    ours = load(tokenizer_json("word piece"))
    the, tea = ours.token_to_id("the"), ours.token_to_id("tea")
    with Server(max_session_memory="300M") as server, server.connect() as session:
        ids = session.load(ours)("the " * 1000, "tea " * 1000, max_length=7)
    assert ids.tolist() == [1, the, the, 2, tea, tea, 2]


def test_a_users_text_can_be_kept_from_spelling_special_tokens(tokenizer):
    theirs = reference("byte level")
    theirs.encode_special_tokens = True

    def encode(split):
        return tokenizer.encode("a</s>", split_special_tokens=split).tolist()

    expected = {True: theirs.encode("a</s>").ids, False: [theirs.token_to_id("a"), 2]}
    assert 2 not in expected[True]
    with ThreadPoolExecutor(4) as threads:
        choices = [True, False] * 50
        assert list(threads.map(encode, choices)) == [expected[each] for each in choices]


def test_a_stream_gives_the_librarys_pieces(both):
    ours, theirs = both
    ids, stream = theirs.encode(" ".join(AWKWARD[:6] + CORPUS)).ids, DecodeStream(None, True)
    assert pieces(ours, ids) == [stream.step(theirs, each) or "" for each in ids] + [""]


def test_a_stream_may_follow_a_prompt(load):
    ours = load(tokenizer_json("unigram"))
    *prompt, last = ours.encode("the tea the", add_special_tokens=False)
    text, state = ours.decode_step(prompt)
    assert text + ours.decode_step(last, state)[0] == "the tea the"


@settings(max_examples=20)
@given(st.lists(st.integers(0, 300), max_size=80))
def test_any_bytes_stream_as_they_decode(tokenizer, ids):
    assert "".join(pieces(tokenizer, ids)) == reference("byte level").decode(ids)


def test_a_stream_holds_back_little_of_what_spells_nothing(tokenizer):
    stray = tokenizer.encode("🌍")[-1]
    found = pieces(tokenizer, [stray] * 100 + list(tokenizer.encode("\ufffd" * 30 + "🌍")))
    assert "".join(found) == "\ufffd" * 130 + "🌍"
    assert max(map(len, found)) < 40


def test_a_stray_byte_takes_back_no_text(load):
    ours = load(tokenizer_json("byte fallback"))
    ids = [*ours.encode("🌍"), ours.token_to_id("<0xFF>"), ours.token_to_id("▁t")]
    assert "".join(pieces(ours, ids)) == "🌍\ufffd t"


def spelling(tokenizer):
    @farcall.script(outputs=["text"])
    def spell(text):
        state, end = None, tokenizer.token_to_id("</s>")
        for token in tokenizer.encode(text, add_special_tokens=False):
            if token == end:
                break
            piece, state = tokenizer.decode_step(token, state)
            if piece:
                yield piece

    return spell


def test_in_a_session_and_in_a_script(tokenizer, session):
    theirs, machine = reference("byte level"), session.load(tokenizer)
    assert machine(CORPUS[1]).tolist() == theirs.encode(CORPUS[1]).ids
    theirs.enable_padding()
    found = machine["encode_batch"](np.array(CORPUS))
    assert lists(found) == tables(theirs.encode_batch(CORPUS))
    assert machine["decode_batch"](found[0]) == CORPUS
    assert list(session.load(spelling(tokenizer)).stream("🌍界</s>a")) == ["🌍", "界"]


@pytest.mark.parametrize("name", ["spell.fcx", "spell.fasm"])
def test_it_travels_with_a_script_once(tokenizer, tmp_path, name):
    spell = spelling(tokenizer)
    spell.save(tmp_path / name)
    again = farcall.load(tmp_path / name)
    assert list(again("🌍界")) == list(spell.__wrapped__("🌍界")) == ["🌍", "界"]
    assert len({kernel.code.digest for kernel in again.kernels.values()}) == 1


def test_its_functions_are_values_in_a_script(tokenizer):
    @farcall.script
    def lengths(texts, options):
        return [len(ids) for ids in map(tokenizer.encode, texts)], tokenizer(texts[0], **options)

    counts, start = lengths(CORPUS, {"max_length": 2})
    expected = [reference("byte level").encode(text).ids for text in CORPUS]
    assert (counts, start.tolist()) == (list(map(len, expected)), expected[0][:2])
    with pytest.raises(farcall.InvalidExecutable, match="tokenizer has no attribute 'tokenize'"):

        @farcall.script
        def wrong(text):
            return tokenizer.tokenize(text)


def test_a_stored_one_still_opens():
    frozen = farcall.load(Path(__file__).with_name("frozen") / "tokenizer.fasm")
    assert frozen("hello there world").tolist() == [1, 0, 2]
    assert lists(frozen.encode_batch(["world", "hello world"]))[:2] == [
        [[2, 0], [1, 2]],
        [[1, 0], [1, 1]],
    ]
    assert frozen.decode_batch([[1, 2]]) == [frozen.decode([1, 2])] == ["hello world"]
    assert pieces(frozen, [1, frozen.token_to_id("world")]) == ["hello", " world", ""]


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        ("encode", [["a", "b"]], "text must be a string, not .* list; encode_batch takes several"),
        ("encode", ["a\ud800"], "text is not valid text"),
        ("encode", [b"\xff"], "text is not valid text"),
        ("encode", ["a", None, "no"], "add_special_tokens must be True or False"),
        ("encode", ["a", None, True, False, 0], "max_length must be at least 1, not 0"),
        ("encode", ["a", None, True, False, 1.5], "max_length must be an integer"),
        ("encode_batch", ["abc"], "texts must be a list of strings"),
        ("encode_batch", [["a", 1]], r"texts\[1\] must be a string"),
        ("encode_batch", [["a"], ["b", "c"]], "1 texts came, but 2 pairs"),
        ("encode_batch", [["🌍"], None, True, False, None, 2], "pad_to is 2, but a text has 4"),
        ("encode_batch", [["a"], None, True, False, None, None, "top"], "'left' or 'right'"),
        ("decode", [[-100]], "an id must be from 0 to"),
        ("decode", [np.float32([1])], "an id must be an integer"),
        ("decode", [np.ones((1, 2), int)], r"a row of them, not int64\[1, 2\]"),
        ("decode_batch", [[1, 2]], "must be a list of rows"),
        ("decode_step", [1, "abc"], "state must be what the last step gave"),
        ("token_to_id", ["<eos>"], "the vocabulary has no token '<eos>'"),
    ],
)
def test_bad_arguments_are_named(tokenizer, function, args, message):
    with pytest.raises(farcall.InvalidArgument, match=f"{function}: .*{message}"):
        getattr(tokenizer, function)(*args)


def test_sizes_at_the_edges(tokenizer):
    assert [each.shape for each in tokenizer.encode_batch([])] == [(0, 0)] * 3
    assert lists(tokenizer.encode_batch([""], pad_to=1)) == [[[0]]] * 3
    with pytest.raises(farcall.ResourceExhausted, match="4,000,001 characters"):
        tokenizer.encode("a" * (MAX_CHARACTERS + 1))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_how_the_file_was_saved_makes_no_difference(tokenizer, load, encoding):
    text = tokenizer_json("byte level")
    assert load(text.replace("\n", "\r\n"), encoding) == tokenizer
    assert load(json.dumps(json.loads(text)), name="no-suffix") == tokenizer


def changed(**parts):
    return json.dumps(json.loads(tokenizer_json("byte level")) | parts)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tokenizer_json("byte level")[:999], "not valid JSON: .* line"),
        (lambda: "<!DOCTYPE html>", "not valid JSON"),
        (lambda: "[" * 1_000_000, "not valid JSON"),
        (lambda: '{"model_max_length": 512}', "reads only tokenizer.json"),
        (lambda: '{"model": 7, "vocab": 8}', "reads only tokenizer.json"),
        (lambda: changed(decoder={"type": "Unheard"}), "tokenizers .* cannot read it"),
        # The library panics at this one.
        (lambda: changed(normalizer={"type": "Precompiled", "precompiled_charsmap": ""}), "cannot"),
    ],
)
def test_a_bad_file_is_refused(load, make, message):
    with pytest.raises(farcall.InvalidExecutable, match=rf"tokenizer\.json: .*{message}"):
        load(make())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"code": Blob(b"{}")}, "cannot read it"), ({"symbol": "call"}, "no function 'call'")],
)
def test_a_server_checks_what_a_client_did_not(tokenizer, server, change, message):
    kernels = {"encode": replace(tokenizer.kernels["encode"], **change)}
    with server.connect() as session, pytest.raises(farcall.InvalidExecutable, match=message):
        session.load(replace(tokenizer.encode, kernels=kernels))


def test_a_failure_inside_the_library_is_the_calls(load):
    ours = load(json.dumps({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}}))
    with pytest.raises(farcall.ExecutionError, match=r"the tokenizer failed: .*Missing \[UNK\]"):
        ours.encode("b")
    assert ours.encode("a").tolist() == [0]


def test_a_client_needs_no_library(load, server, monkeypatch):
    theirs = reference("unigram")
    theirs.add_tokens(["only here"])
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with server.connect() as session:
        spell = session.load(spelling(load(theirs.to_str())))
        assert "".join(spell.stream("the tea")) == "the tea"


@pytest.mark.slow
def test_a_server_without_the_library_says_so(tokenizer, tmp_path, monkeypatch):
    (tmp_path / "tokenizers.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    with Server() as server, server.connect() as session:
        with pytest.raises(farcall.Unavailable, match="with the extra 'tokenizers'"):
            session.load(spelling(tokenizer))
        with pytest.raises(farcall.Unavailable, match="with the extra 'tokenizers'"):
            session.publish("spell", spelling(tokenizer))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "model", ["Xenova/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"]
)
def test_published_files(model):
    path = hub_file(model, "tokenizer.json")
    ours, theirs = farcall.load(path), Tokenizer.from_file(str(path))
    theirs.enable_padding()
    theirs.enable_truncation(24)
    texts = AWKWARD + CORPUS
    expected = theirs.encode_batch(list(zip(texts, texts[::-1], strict=True)))
    assert lists(ours.encode_batch(texts, texts[::-1], max_length=24)) == tables(expected)
    for each in expected:
        assert "".join(pieces(ours, each.ids)) == theirs.decode(each.ids)
