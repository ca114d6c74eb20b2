"""A stream's values that are like earlier ones, and so go in a layout."""

import numpy as np
import pytest

import farcall
from farcall.transport.pending import Repeated
from farcall_session.layouts import Layout
from tests.support.same_value import assert_same

RUN = 6  # A layout is made at the second value, and each reader's from one that it has written.


@farcall.script
def each_of(values):
    for value in values:  # noqa: UP028
        yield value
    return values[0]


@farcall.script
def counting(start, count):
    x = np.zeros(2, np.int64)
    for number in range(start, start + count):
        x[:] = number
        yield number, x
        if number % 10 == 0:
            print(number)


@pytest.fixture(params=["loaded", "published"])
def serve(request, session):
    def publish(script):
        session.publish("repeated-values", script)
        return session.model("repeated-values")

    yield session.load if request.param == "loaded" else publish
    if request.param == "published":
        session.remove_model("repeated-values")


def test_values_of_any_kind_come_as_they_were_yielded(serve):
    kinds = [
        lambda n: n - 3,
        lambda n: 2**55 - 3 + n,
        lambda n: n / 2,
        lambda n: n % 2 == 0,
        lambda n: None,
        np.float16,
        lambda n: np.full((2, 3), n, np.uint8),
        lambda n: np.full(n, 0.5),
        lambda n: np.full(10_000, n),
        lambda n: (n,),
        lambda n: (),
        lambda n: (n, None, np.full(2, n)),
        lambda n: [n],
        str,
    ]
    values = [kind(n) for kind in kinds for n in range(RUN)]
    values += [kind(1) for kind in kinds]
    function = serve(each_of)
    for _ in range(2):
        stream = function.stream(values)
        assert_same(list(stream), values)
        assert stream.result() == -3


def test_streams_that_share_a_layout_keep_their_values_and_prints_apart(serve, capsys):
    function = serve(counting)
    streams = [function.stream(start, 150) for start in (0, 1000)]
    for step, found in enumerate(zip(*streams, strict=True)):
        for start, (number, x) in zip((0, 1000), found, strict=True):
            assert [number, *x] == [start + step] * 3 and x.flags.writeable
    printed = sorted(map(int, capsys.readouterr().out.split()))
    assert step == 149 and printed == [*range(0, 150, 10), *range(1000, 1150, 10)]


# Over gRPC, values that come together are one message.
@pytest.mark.parametrize("session", ["local", "unix"], indirect=True)
def test_the_reader_parses_only_the_first_few(serve, monkeypatch):
    read, value = [], Repeated.value
    monkeypatch.setattr(Repeated, "value", lambda *args: read.append(value(*args)) or read[-1])
    stream = serve(each_of).stream([np.float32(n) for n in range(100)])
    assert list(stream) == [*range(100)] and 99 in read


def test_values_that_grow_make_no_layouts(monkeypatch):
    made, make = [], Layout.of
    monkeypatch.setattr(Layout, "of", lambda *args: made.append(args) or make(*args))
    with farcall.local() as session:
        for _ in range(3):
            found = session.load(each_of).stream([np.zeros(n) for n in range(20)])
            assert list(map(len, found)) == [*range(20)]
    assert not made
