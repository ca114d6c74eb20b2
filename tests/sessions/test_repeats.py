"""Calls that repeat an earlier one's dtypes and shapes, and so reuse its encoding and its plan."""

import gc
import signal
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import farcall
from farcall_protos.v1.session_pb2 import ClientFrame
from farcall_protos.v1.values_pb2 import Handle
from farcall_session.frames import MOST_RELEASED, split_released, with_released
from farcall_session.holes import kinds_of, padded, unpadded
from farcall_session.layouts import Layout, ReadLayouts
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.ctrl_c import ended_by_ctrl_c
from tests.support.onnx_models import counting_loop, parse
from tests.support.servers import wait_until
from tests.support.workbench import WORKBENCH, holding

# A layout is made at the second call, and the server's at the third and fourth.
TIMES = 7
DTYPES = st.sampled_from(["bool", "uint8", "int64", "float16", "float32", "complex128"])
TENSORS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=3))
NUMBERS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**55), 2**55 - 1),
    st.floats(),
    DTYPES.flatmap(lambda name: arrays.from_dtype(np.dtype(name)).map(np.dtype(name).type)),
)
IDS = st.integers(1, 2**56 - 1)


@farcall.script
def subtract(a, b):
    return a - b


@farcall.script
def by_content(x):
    if x[0] == 0:
        return x[x > 1]
    if x[0] == 1:
        return (x,)
    if x[0] == 2:
        return x, x.astype(np.float32)
    if x[0] == 3:
        return [x]
    if x[0] == 4:
        return x.sum()
    return x[x[0]]


def same(value):
    return value


def frame_of(request_id, acknowledged, tensors, function="main"):
    frame = ClientFrame(acknowledged=acknowledged)
    call = frame.requests.add(id=request_id, call={"machine": 1, "function": function}).call
    encode_values(tensors, call.arguments, convert=same)
    return frame


def blank(value):
    if isinstance(value, Handle):
        return Handle(id=1, generation=value.generation)
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    return value if value is None or type(value) is bool else type(value)(0)


HANDLES = st.builds(Handle, id=IDS, generation=st.integers(0, 2**64 - 1))


@given(st.lists(TENSORS | NUMBERS | HANDLES, max_size=5), IDS, IDS, st.text(max_size=4))
def test_protobuf_reads_what_a_layout_writes(values, request_id, acknowledged, function):
    layout = Layout.of(frame_of(1, 0, list(map(blank, values)), function))
    assert layout.kinds == kinds_of(values)
    filling = [write(value) for write, value in zip(layout.writers, values, strict=True)]
    data = layout.template % (padded(request_id), *filling, padded(acknowledged))
    frame, holes = ClientFrame.FromString(data), layout.holes.unpack(data)
    (request,) = frame.requests
    assert (request.id, frame.acknowledged) == (request_id, acknowledged)
    assert (unpadded(holes[0]), unpadded(holes[-1])) == (request_id, acknowledged)
    assert request.call.function == function
    for read in decode_values(request.call.arguments, None, same), layout.values(holes, same):
        for found, sent in zip(read, values, strict=True):
            assert (type(found), repr(found)) == (type(sent), repr(sent))
            if isinstance(sent, np.ndarray):
                assert found.tobytes() == sent.tobytes()


def test_a_frame_that_differs_outside_the_holes_is_not_taken_for_the_layout():
    x, known = np.arange(4, dtype=np.int32), ReadLayouts()
    data = Layout.of(frame_of(1, 0, [x])).template % (padded(5), x.tobytes(), padded(4))
    known.learn(ClientFrame.FromString(data), data)
    changed = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]
    matches = [each for each in changed if known.find(each)]
    assert len(matches) == 8 + x.nbytes + 8
    for each in matches:
        request, layout = ClientFrame.FromString(each).requests[0], known.find(each)
        holes = layout.holes.unpack(each)
        assert unpadded(holes[0]) == request.id
        assert np.array_equal(layout.values(holes, same), decode_values(request.call.arguments))


def test_each_repeat_gets_its_own_answer_to_keep(session, vm):
    inputs = np.random.default_rng(0).random((TIMES, 2, 3))
    results = [vm(x) for x in inputs] + [f.result() for f in [vm.submit(x) for x in inputs]]
    assert any(session._client.layouts.by_key.values())
    for result in results:
        result -= 1
    assert np.array_equal(results, [*(inputs + 1 - 1)] * 2)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.arange(6, dtype="<i4").reshape(3, 2).T,
        np.arange(12, dtype="<i4").reshape(2, 6)[::-1, ::2],
        np.arange(6, dtype=np.float32).reshape(2, 3),
        np.arange(6, dtype="<i4").reshape(3, 2),
        np.zeros((2, 0), "<i4"),
        np.array(5, "<i4"),
        np.array([["a", "bc"]]),
    ],
    ids=range(8),
)
def test_a_lookalike_keeps_its_values(x):
    with farcall.local() as session:
        echo, usual = session.load(WORKBENCH)["echo"], np.ones((2, 3), "<i4")
        for argument in [usual] * TIMES + [x] * TIMES + [usual]:
            result = echo(argument)
            assert result.shape == argument.shape
            assert result.tolist() == argument.tolist()


def test_numbers_keep_their_types_and_values(vm):
    lookalikes = [1, True, 1.0, np.float64(1), np.float32(1), np.array(1.0), None, False, -0.0]
    lookalikes += [-(2**55), -(2**55) - 1, 2**55 - 1, 2**55, 2**70, np.str_("a"), (), (1, 1.0)]
    for value in lookalikes:
        sent = repr(value.item() if isinstance(value, str) else value)
        assert {repr(vm["echo"](value)) for _ in range(TIMES)} == {sent}


@farcall.script
def step(state, rate, times):
    return state + rate * times, float(state[0])


def test_a_loop_on_handles_reuses_its_plan(session):
    advance, state = session.load(step).options(keep=(True, False)), session.put(np.zeros(2))
    for n in range(3 * TIMES):
        state, before = advance(state, 0.5, times=n)
        assert (state.shape, state.dtype, before) == ((2,), np.float64, n * (n - 1) / 4)
    assert any(session._client.layouts.by_key.values())
    # The layout is the same, and what the handle stands for is not.
    other, _ = advance(session.put(np.ones(3, np.float32)), 0.5, times=2)
    assert repr(other.numpy()) == repr(np.full(3, 2, np.float32)) and other.shape == (3,)
    with pytest.raises(farcall.ExecutionError, match="TypeError"):
        advance(session.put([1.0]), 0.5, times=2)
    state.free()
    with pytest.raises(farcall.NotFound, match="freed"):
        advance(state, 0.5, times=2)


def test_repeated_results_are_released_once_each(remote, server):
    vm = remote.load(WORKBENCH)
    echo, kept = vm["echo"].options(keep=True), remote.put(np.ones(2))
    twins = [echo(kept) for _ in range(TIMES)] + [echo(n / 2) for n in range(TIMES)]
    del twins[1:], kept
    assert twins[0].numpy().tolist() == [1, 1]
    assert server.status_of(vm).handles == 1
    del twins
    assert server.status_of(vm).handles == 0


@pytest.mark.parametrize("count", [1, MOST_RELEASED, MOST_RELEASED + 1])
def test_a_repeat_releases_what_was_dropped_before_it_and_no_more(remote, server, count):
    vm, connection = remote.load(WORKBENCH), remote._client.connection
    echo, kept = vm["echo"].options(keep=True), remote.put(np.ones(2))
    requests = []
    for _ in range(3 * TIMES):
        twins = [echo(kept) for _ in range(count)]
        before = connection._last_id
        del twins
        assert vm["echo"](1) == 1
        requests.append(connection._last_id - before)
    assert min(requests) == (1 if remote.transport != "grpc" and count <= MOST_RELEASED else 2)
    assert (kept.numpy().tolist(), server.status_of(vm).handles) == ([1, 1], 1)
    pid = vm["test.pid"]()
    del kept  # No call follows, so it goes by itself.
    wait_until(lambda: [s.handles for s in server.status().sessions if s.worker_pid == pid] == [0])


@given(st.lists(st.integers(0, 2**64 - 1), max_size=2 * MOST_RELEASED), st.integers(0, 9))
def test_a_frame_with_its_releases_in_front_is_an_ordinary_one(released, acknowledged):
    rest = ClientFrame(acknowledged=acknowledged).SerializeToString()
    frame = with_released(released, rest)
    assert ClientFrame.FromString(frame) == ClientFrame(
        released=released, acknowledged=acknowledged
    )
    if len(released) % 2 == 0:
        assert split_released(frame) == (tuple(released), rest)
    assert split_released(frame[: len(frame) - len(rest) - 1])[0] == ()


def test_keywords_and_one_array_twice(session):
    vm, a, b = session.load(subtract), np.array([5.0]), np.array([3.0])
    for _ in range(TIMES):
        assert [vm(a, a), vm(a, b), vm(b=a, a=b), vm(a=a, b=b), vm(b, b=a)] == [0, 2, -2, 2, -2]
        with pytest.raises(farcall.InvalidArgument):
            vm(a, a=b)


@farcall.script
def pair(x, is_one):
    y = x + 1
    return y, (y if is_one else x + 1)


def test_an_array_returned_twice_stays_one(session):
    vm = session.load(pair)
    for is_one in [1] * TIMES + [0] * TIMES + [1, 0]:
        first, second = vm(np.zeros(2), is_one)
        first += 1
        assert second.tolist() == [1 + is_one] * 2


def test_a_result_may_change_its_form(session):
    vm = session.load(by_content)
    for first, last in [(f, n) for f in (0, 1, 2, 3, 4, 1) for n in (1, 2) for _ in range(TIMES)]:
        x = np.array([first, 2, last])
        assert repr(vm(x)) == repr(by_content.__wrapped__(x))
    with pytest.raises(farcall.ExecutionError, match="IndexError"):
        vm(np.array([9, 9, 9]))


def test_a_plan_goes_with_its_machine(session):
    x = np.zeros(2)
    for weight in (1.0, 2.0):
        with session.load(holding(np.full(2, weight))) as vm:
            assert [vm(x)[0] for _ in range(TIMES)] == [weight] * TIMES
        with pytest.raises(farcall.NotFound, match="unloaded"):
            vm(x)


def test_a_repeat_is_checked_and_timed_like_the_first(vm):
    for _ in range(TIMES):
        assert vm["typed"](np.ones((1, 2), np.float32)).tolist() == [[2, 2]]
        with pytest.raises(farcall.InvalidArgument):
            vm["typed"](np.ones((1, 2), np.int32))
    count_to = vm["count_to"].options(timeout=0.5)
    assert [count_to(np.array(n)) for n in range(TIMES)] == list(range(TIMES))
    with pytest.raises(farcall.Timeout):
        count_to(np.array(-1))


def test_a_brief_graph_answers_and_fails_like_any_other(session):
    pick = session.load(parse("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"))
    x = np.float32([5, 6, 7])
    for _ in range(2):
        assert [pick(x, np.array([n % 3]))[0] for n in range(12)] == [5, 6, 7] * 4
        with pytest.raises(farcall.ExecutionError, match="out of data bounds"):
            pick(x, np.array([3]))


def test_a_loop_that_has_been_brief_can_still_be_stopped(session):
    loop, x = session.load(counting_loop()), np.zeros(1, np.float32)
    assert [loop(np.array(n), x)[0] for n in range(2 * TIMES)] == list(range(2 * TIMES))
    with ended_by_ctrl_c():
        loop(np.array(2**60), x)
    assert loop(np.array(1), x) == 1


@pytest.mark.skipif(
    sys.version_info[:2] == (3, 14), reason="there, a signal can part any `with` from its lock"
)
@pytest.mark.parametrize("raised", [KeyboardInterrupt, TimeoutError, SystemExit])
def test_a_signal_handlers_error_is_not_lost_among_brief_calls(session, raised):
    def interrupt(*_):
        raise raised

    negate, x = (
        session.load(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")),
        np.ones(1, "f"),
    )
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    gc.disable()  # Python drops what is raised inside a finaliser.
    try:
        for _ in range(20):
            with pytest.raises(raised):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                for _ in range(100_000):
                    assert negate(x) == -1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        gc.enable()
