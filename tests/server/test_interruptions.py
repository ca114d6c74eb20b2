"""Ctrl-C, signal handlers and callbacks, at the moments that suit a session least."""

import signal
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

import farcall
from farcall.transport.channels import method_of
from tests.support.ctrl_c import ended_by_ctrl_c
from tests.support.servers import own_lane, wait_until


def test_closing_from_a_callback_ends_the_session_on_the_server(server, remote, vm):
    number = server.status_of(vm).number
    vm["test.sleep"].submit(0.1).add_done_callback(lambda _: remote.close())
    wait_until(lambda: number not in [session.number for session in server.status().sessions])


def test_a_signal_handler_may_close_in_the_middle_of_a_send(remote, vm, monkeypatch):
    monkeypatch.setattr("farcall.transport.connection._LOCK_WAIT", 0.05)
    monkeypatch.setattr(own_lane(remote).link, "write_request", lambda *_: remote.close())
    with pytest.raises(farcall.Unavailable, match="closed"):
        vm(1)


def test_ctrl_c_while_closing_still_fails_what_is_running(server, remote, vm):
    running = vm["test.sleep"].submit(30)
    server.process.send_signal(signal.SIGSTOP)
    try:
        with ended_by_ctrl_c(after=0.2):
            remote.close()
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert isinstance(running.exception(10), farcall.Unavailable)


@pytest.mark.parametrize("was_sent", [False, True])
def test_ctrl_c_inside_submit_leaves_nothing_behind(remote, vm, monkeypatch, was_sent):
    connection, handle = remote._client.connection, remote.put(7)
    link = own_lane(remote).link
    write_request = link.write_request

    def interrupted(*request):
        monkeypatch.undo()
        if was_sent:
            write_request(*request)
        raise KeyboardInterrupt

    monkeypatch.setattr(link, "write_request", interrupted)
    with pytest.raises(KeyboardInterrupt):
        vm["spin"].submit() if was_sent else vm.submit(np.zeros(100_000))
    assert vm.options(timeout=20)(handle) == 8
    wait_until(lambda: not connection._pending and not connection._queued_bytes)


@pytest.mark.skipif(
    sys.version_info[:2] == (3, 14), reason="there, a signal can part any `with` from its lock"
)
def test_ctrl_c_anywhere_in_a_look_at_a_future_leaves_it_unlocked(vm):
    def interrupt(frame, event, _):
        if event == "c_return":
            raise KeyboardInterrupt

    future = vm["test.sleep"].submit(0.2)
    with suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        future.done()
        sys.setprofile(None)
    assert vm.options(timeout=20)(1) == 2


@pytest.mark.parametrize("remote", ["grpc", "tcp"], indirect=True)
def test_a_cancel_keeps_its_caller_out_of_grpcio(vm, monkeypatch):
    threads = []

    def watched(*args):
        threads.append(threading.current_thread())
        return method_of(*args)

    monkeypatch.setattr("farcall.transport.grpc_link.method_of", watched)
    assert vm["spin"].submit().cancel()
    assert threading.current_thread() not in wait_until(lambda: threads)
    assert vm(1) == 2


def test_a_call_fails_for_its_own_reason_if_the_servers_answer_overtakes_it(remote, vm):
    """A transfer that is given up at a timeout is answered as cancelled."""
    connection, future = remote._client.connection, vm["count_to"].submit(np.array(10**12))
    with connection.lock:
        future._pending.stopped = farcall.Cancelled("as the server hears it")
        connection._transmit_cancel(future._pending)
        future._pending.stopped = farcall.Timeout("the caller's own")
    assert isinstance(future.exception(30), farcall.Timeout)
