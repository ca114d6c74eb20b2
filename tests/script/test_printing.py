"""What a script prints reaches its caller, in order, and nobody else."""

import sys
import threading

import numpy as np
import pytest

import farcall
from farcall import script
from farcall_vm.context import MAX_PRINTED


@script
def chatty(x, count=2):
    for i in range(count):
        print("step", i, x, sep="|", end=";\n")
    print(*x, {"a": None})
    return x


SAID = "step|0|[1. 1.];\nstep|1|[1. 1.];\n1.0 1.0 {'a': None}\n"


@script
def says(text, times=1):
    for _ in range(times):
        print(text)
    return times


def test_printing_in_this_process_and_in_a_session(session, capsys):
    remote = session.load(chatty)
    for call in (chatty.__wrapped__, chatty, *[remote] * 5, lambda x: remote.submit(x).result()):
        assert call(np.ones(2)).sum() == 2
        assert capsys.readouterr().out == SAID


def test_it_appears_while_the_call_runs_which_can_still_time_out(session, monkeypatch):
    @script
    def endless():
        print("started")
        while True:
            try:
                pass
            except BaseException:
                continue

    seen = threading.Event()
    monkeypatch.setattr(sys.stdout, "write", lambda text: text == "started\n" and seen.set())
    future = session.load(endless).submit()
    assert seen.wait(60)
    assert future.cancel()


def test_it_cannot_steer_a_terminal(session, capsys):
    session.load(says)("a\x1b[2J\r\x9b\u202e\té")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\\x9b\\u202e\té\n"


def test_nor_can_an_error():
    def fails():
        raise ValueError(chr(27) + "[2J")

    with pytest.raises(farcall.ExecutionError, match=r"ValueError: \\x1b\[2J"):
        script(fails)()


@pytest.mark.parametrize(("text", "times"), [("x" * 1000, 5000), ("\x1b" * 300_000, 1)], ids=[0, 1])
def test_it_is_bounded(text, times, capsys):
    assert says(text, times) == times
    out = capsys.readouterr().out
    assert MAX_PRINTED / 2 < len(out) < MAX_PRINTED + 100
    assert out.endswith("is left out]\n")


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["unix", "tcp", "grpc"])
def test_on_every_link_for_streams_and_for_models(server, transport, capfd):
    @script
    def counts(n):
        for i in range(n):
            print(i)
            yield i

    with farcall.connect(server.address, transport=transport) as session:
        assert list(session.load(counts).stream(100)) == list(range(100))
        assert capfd.readouterr().out.split() == list(map(str, range(100)))
        assert session.load(says)("", 100_000) == 100_000
        assert capfd.readouterr().out.endswith("is left out]\n")
        session.publish("chatty", chatty)
        for call in [session.load(chatty), session.model("chatty")] * 5:
            call(np.ones(2))
            assert capfd.readouterr() == (SAID, "")
        session.remove_model("chatty")


@pytest.mark.slow
def test_through_replicas(server, capfd):
    with farcall.replicas(server.address) as replicas:
        call = replicas.load(chatty)
        for _ in range(5):
            call(np.ones(2))
            assert capfd.readouterr() == (SAID, "")


@pytest.mark.slow
def test_a_published_model_through_replicas(server, capfd):
    with farcall.connect(server.address) as session, farcall.replicas(server.address) as replicas:
        session.publish("chatty", chatty)
        assert replicas.model("chatty")(np.ones(2)).sum() == 2
        assert capfd.readouterr() == (SAID, "")
        session.remove_model("chatty")
