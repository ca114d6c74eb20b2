"""Decoders' steps are joined across streams, as `farcall.padded` declares."""

import numpy as np
import onnx
import pytest

import farcall
from farcall_vm.engines.graphs.padding import METADATA_KEY
from tests.support.decoders import (
    CUT,
    PAD,
    SIDES,
    WIDTH,
    WORDS,
    declared,
    decoder,
    greedy,
    greedy_alone,
)
from tests.support.onnx_models import parse

plugin = farcall.register_func("test.nothing", lambda: None, override=True)
kinds = pytest.mark.parametrize("kind", SIDES)


def users(lengths, counts, seed=0):
    random = np.random.default_rng(seed)
    return [(random.integers(0, WORDS, n), count) for n, count in zip(lengths, counts, strict=True)]


def alone(kind, calls):
    generate = greedy_alone(decoder(kind).SerializeToString())
    return [generate(*call) for call in calls]


def chat(kind, model=None, **options):
    return greedy(model or declared(kind), kind, **options)


@kinds
@pytest.mark.parametrize("seed", range(3))
def test_users_who_join_and_leave_at_any_step_get_their_own_tokens(crowd, kind, seed):
    # A prompt is read four tokens a turn, so a longer one joins later.
    random = np.random.default_rng(seed)
    calls = users([1, *random.integers(2, 40, 10)], random.integers(1, 40, 11), seed)
    crowd.publish(chat(kind))
    assert crowd.values(calls) == alone(kind, calls)
    assert max(crowd.rows) in range(5, 9) and len(set(crowd.rows)) > 4
    assert crowd.error is None


@kinds
def test_a_cache_stays_joined_while_the_batch_is_the_same(crowd, kind):
    calls = users([1, 2, 3, 4], [40] * 4)
    crowd.publish(chat(kind, first=plugin))  # beside which a machine copies what it returns
    assert crowd.values(calls) == alone(kind, calls)
    full = [run for run in crowd.runs if run.rows == 4]
    uncopied = [
        all(np.shares_memory(last.outputs[at], run.inputs[at]) for at in (-1, -2))
        for last, run in zip(full, full[1:], strict=False)  # noqa: RUF007
    ]
    assert len(full) >= 30 and all(uncopied)
    assert crowd.rows.count(1) < 30  # The checks are rare.


@kinds
def test_padding_on_the_wrong_side_changes_no_token(crowd, kind):
    wrong = {"left": "right", "right": "left"}[SIDES[kind]]
    calls = users([1, 2, 3, 4], [20] * 4)
    crowd.publish(chat(kind, declared(kind, wrong)))
    assert crowd.values(calls) == alone(kind, calls)
    assert "padding or other rows change the values" in crowd.error


@kinds
def test_a_cache_that_is_not_cut_back_is_found_out(crowd, kind):
    calls = users([1, 2, 3], [10] * 3)
    crowd.publish(chat(kind, farcall.padded(farcall.load(decoder(kind)), PAD, side=SIDES[kind])))
    assert crowd.values(calls) == alone(kind, calls)
    assert "alone, but" in crowd.error


@kinds
def test_without_a_declaration_the_error_names_it(crowd, kind):
    calls = users([1, 30, 60, 90, 120, 150], [60] * 6)
    crowd.publish(chat(kind, farcall.load(decoder(kind))))
    assert crowd.values(calls) == alone(kind, calls)
    assert "farcall.padded" in crowd.error


@pytest.mark.parametrize("max_batch", [None, 8])
def test_a_prompt_read_in_pieces_leaves_the_others_their_turns(crowd, max_batch, monkeypatch):
    monkeypatch.setattr("farcall_session.models.side_by_side._SLICE", 0)  # as with a real model
    calls = users([400, 1], [1, 60])
    crowd.publish(chat("genai"), max_batch)
    assert crowd.values(calls) == alone("genai", calls)
    order = "".join("p" if run.inputs[0].shape[1] == 4 else "t" for run in crowd.runs)
    assert order.count("p") == 100 and "ppp" not in order.strip("p") and order.index("t") < 4


def test_a_call_that_must_not_run_twice_keeps_its_turn_between_values(crowd, monkeypatch):
    monkeypatch.setattr("farcall_session.models.side_by_side._SLICE", 0)
    crowd.publish(chat("genai", first=plugin), max_batch=None)
    crowd.values(users([40, 1], [1, 3]))
    assert [run.inputs[0].shape[1] for run in crowd.runs] == [4] * 10 + [1] * 3


def summing(body, **weights):
    """A script over a padded model of `x`, whose true `total` does not depend on padding."""
    graph = f"""g (float[N, n] x) => (float[N, 1] y) {{
        total = ReduceSum(x, axis) size = Shape <start = 1> (x) width = Cast <to = 1> (size)
        {body} }}"""
    model = farcall.load(parse(graph, axis=np.array([1]), **weights))
    model = farcall.padded(model, {"x": (1, 0)})

    @farcall.script
    def sums(value, lengths):
        for length in lengths:
            yield float(model(np.full((1, length), value, np.float32))[0, 0])

    return sums


@pytest.mark.parametrize(
    ("short", "long"),
    [([40, 40], [50, 65]), ([20, 100, 20], [30, 110, 100]), ([100, 60], [128, 70])],
    ids=["as it grows", "between two checks", "below a check"],
)
def test_a_model_that_changes_past_a_power_of_two_is_found_out_at_once(crowd, short, long):
    body = "past = Greater(width, context) other = Neg(total) y = Where(past, other, total)"
    crowd.publish(summing(body, context=np.float32(64)))
    found = crowd.values([(1, short), (2, long)])
    assert found[0] == [n if n <= 64 else -n for n in short]
    assert "padding or other rows change the values" in crowd.error


def test_a_little_padding_vouches_for_no_great_deal_of_it(crowd):
    body = "most = Max(width, least) y = Div(total, most)"  # a mean, for all but the shortest
    crowd.publish(summing(body, least=np.float32(100)))
    found = crowd.values([(1, [5000, 5000]), (1.01, [5001, 8000])])
    assert np.allclose(found[0], 1, atol=1e-3)
    assert "padding or other rows change the values" in crowd.error


def test_lengths_that_do_not_fit_each_other_fail_in_a_batch_too(crowd):
    graph = """g (float[N, n] x, int64[N, n] mask) => (float[N, 1] y) {
        weights = Cast <to = 1> (mask) seen = Mul(x, weights) y = ReduceSum(seen, axis) }"""
    model = farcall.padded(farcall.load(parse(graph, axis=np.array([1]))), {"*": (1, 0)})

    @farcall.script
    def sums(sizes):
        for n, m in sizes:
            yield float(model(np.ones((1, n), np.float32), np.ones((1, m), np.int64))[0, 0])

    crowd.publish(sums)
    misfit, other = crowd.start([([(3, 3), (3, 4)],), ([(6, 6), (6, 6)],)])
    assert next(misfit) == 3 and list(other) == [6, 6]
    with pytest.raises(farcall.Error, match="broadcast"):
        next(misfit)
    assert 2 in crowd.rows and crowd.error is None


def test_inputs_that_are_declared_alike_may_still_differ_in_length(crowd):
    graph = """g (float[N, n] a, float[N, n] b, float[N, n] c) => (float[N, 1] y) {
        all = Concat <axis = 1> (a, b, b, c, c, c) y = ReduceSum(all, axis) }"""
    model = farcall.padded(farcall.load(parse(graph, axis=np.array([1]))), {"*": (1, 0)})

    @farcall.script
    def sums(sizes):
        for each in sizes:
            yield float(model(*[np.ones((1, n), np.float32) for n in each])[0, 0])

    crowd.publish(sums)
    calls = [[(2, 2, 2), (2, 5, 2), (3, 3, 1)], [(4, 4, 4), (4, 1, 4), (1, 1, 1)]]
    assert crowd.values([(call,) for call in calls]) == [[12, 18, 12], [24, 18, 6]]
    assert 2 in crowd.rows and crowd.error is None


@kinds
@pytest.mark.parametrize("change", ["write", "window", "swap", "go back"])
def test_a_script_may_do_as_it_likes_with_a_joined_cache(crowd, kind, change):
    model, has_positions = declared(kind), kind == "position_ids"

    def generate(token, first, count):
        cache = older = [np.full((1, 1, first, WIDTH), token / WORDS, np.float32)] * 2
        for step in range(count):
            seen = cache[0].shape[2]
            args = [np.array([[token]]), np.ones((1, seen + 1), np.int64)]
            logits, *cache = model(*args, *[np.array([[seen]])] * has_positions, *cache)
            if (step + first) % 5 == 0:
                if change == "write":
                    cache[1][:, :, 0] *= -2
                elif change == "window":
                    cache = [each[:, :, -3:] for each in cache]
                elif change == "swap":
                    cache = cache[::-1]
                else:
                    cache, older = older, cache
            token = int(logits[0, -1].argmax())
            yield logits[0, -1]

    calls = [(3, 1, 20), (5, 6, 20), (7, 11, 20), (9, 2, 10)]
    expected = [list(generate(*call)) for call in calls]
    crowd.publish(farcall.script(generate))
    for found, own in zip(crowd.values(calls), expected, strict=True):
        np.testing.assert_allclose(found, own, atol=1e-3)
    assert crowd.rows.count(3) > 5 and crowd.error is None


def test_a_declaration_is_saved_with_its_script(crowd, tmp_path):
    chat("position_ids").save(tmp_path / "chat.fcx")
    crowd.publish(tmp_path / "chat.fcx")
    calls = users([1, 2, 3], [10] * 3)
    assert crowd.values(calls) == alone("position_ids", calls) and 3 in crowd.rows


FIRST_FORMAT = """{"format": 1,
    "pad": [{"input": 1, "axis": 1, "value": 0, "side": "right"},
            {"input": 2, "axis": 2, "value": 0, "side": "right"},
            {"input": 3, "axis": 2, "value": 0, "side": "right"}],
    "cut": [{"output": 1, "axis": 2, "input": 1}, {"output": 2, "axis": 2, "input": 1}]}"""


@pytest.mark.parametrize(
    ("stored", "error"),
    [
        (FIRST_FORMAT, None),
        (FIRST_FORMAT.replace('"format": 1', '"format": 2'), "format version 2"),
        (FIRST_FORMAT.replace('"input": 3', '"input": 9'), "no input or output 9"),
        (FIRST_FORMAT[:-9], "malformed"),
    ],
    ids=["first", "newer", "misfit", "cut short"],
)
def test_a_stored_declaration_is_read_or_the_model_runs_alone(crowd, stored, error):
    onnx.helper.set_model_props(model := decoder("genai"), {METADATA_KEY: stored})
    crowd.publish(chat("genai", farcall.load(model)))
    calls = users([1, 2, 3], [10] * 3)
    assert crowd.values(calls) == alone("genai", calls)
    assert (error in crowd.error and 3 not in crowd.rows) if error else 3 in crowd.rows


@pytest.mark.parametrize(
    ("pad", "cut", "message"),
    [
        ({"mask": (1, 0)}, {}, "'mask' names none of ids, attention_mask"),
        ({"past.*": (2, 0), "*.key": (2, 0)}, {}, "both 'past.*' and '\\*.key'"),
        ({"past.*": (0, 0)}, {}, "that has its rows"),
        ({"past.*": (3, 0)}, {}, "its size must be free"),
        ({"past.*": (4, 0)}, {}, "no such axis"),
        ({"past.*": ("2", 0)}, {}, "an axis is a whole number"),
        ({"past.*": (2, 0, "top")}, {}, "'left' or 'right'"),
        ({"ids": (1, 0.5)}, {}, "with 0.5"),
        ({"ids": 1}, {}, "pad is {input"),
        (["ids"], {}, "pad is {input"),
        ({"past.*": (2, 0)}, CUT, "'attention_mask', which is not padded"),
        (PAD, {"present.*": 2}, "cut is {output"),
    ],
)
def test_a_bad_declaration_is_refused(pad, cut, message):
    with pytest.raises(farcall.InvalidArgument, match=message):
        farcall.padded(farcall.load(decoder("genai")), pad, cut)


@pytest.mark.parametrize("model", ["model.onnx", farcall.script(lambda x: x)])
def test_only_a_graph_is_padded(model):
    with pytest.raises(farcall.InvalidArgument, match="takes an ONNX model"):
        farcall.padded(model, PAD)
