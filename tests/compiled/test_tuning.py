"""The MetaSchedule runner."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import farcall
from tests.support.servers import Server, wait_until
from tests.support.tvm_libraries import ADD_ONE, import_tvm, runner_input

HEAD = ADD_ONE.partition("    for i")[0]
CRASH = HEAD + '    T.call_extern("int32", "raise", 11)'
SLEEP = HEAD + '    T.call_extern("int32", "usleep", {})'


def measure(runner, *sources):
    return [future.result() for future in runner.run([runner_input(each) for each in sources])]


@pytest.mark.slow
def test_a_crash_and_a_hang_fail_alone(native_server):
    runner = farcall.meta_schedule_runner(
        native_server.address, timeout=2, number=1, repeat=2, min_repeat_ms=0
    )
    crashed, hung, slept = measure(runner, CRASH, SLEEP.format(10**9), SLEEP.format(20_000))
    assert "SIGSEGV" in crashed.error_msg
    assert hung.error_msg.startswith("Timeout")
    assert slept.error_msg is None
    assert [float(seconds) >= 0.02 for seconds in slept.run_secs] == [True, True]


@pytest.mark.slow
def test_the_target_may_be_tvms_own(native_server):
    target = import_tvm().target.Target({"kind": "llvm", "num-cores": 1})
    runner = farcall.meta_schedule_runner(native_server.address, target=target, min_repeat_ms=0)
    assert measure(runner, ADD_ONE)[0].error_msg is None


@pytest.mark.slow
def test_a_missing_flag_ends_the_search(server):
    import_tvm()
    with pytest.raises(Exception, match="--allow-native"):
        measure(farcall.meta_schedule_runner(server.address), ADD_ONE)


@pytest.mark.parametrize(
    "options",
    [{"servers": []}, {"servers": 9090}, {"timeout": -1}, {"number": 0}, {"target": "lvm"}],
)
def test_bad_options_are_refused_at_once(options):
    import_tvm()
    with pytest.raises(farcall.InvalidArgument, match=f"(?i){next(iter(options))}"):
        farcall.meta_schedule_runner(**{"servers": "localhost:9090", **options})


@pytest.mark.slow
def test_a_lost_servers_candidate_goes_to_another(native_server):
    with Server(allow_native=True) as doomed:
        addresses = [doomed.address, native_server.address]
        runner = farcall.meta_schedule_runner(addresses, timeout=60, number=1, min_repeat_ms=0)
        futures = runner.run([runner_input(SLEEP.format(500_000)) for _ in range(3)])
        wait_until(lambda: doomed.status().sessions)
        doomed.process.kill()
        assert [future.result().error_msg for future in futures] == [None] * 3
        with pytest.raises(Exception, match="no server can measure"):
            measure(farcall.meta_schedule_runner(doomed.address), ADD_ONE, ADD_ONE)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_example_finishes_its_search():
    import_tvm()
    example = Path(__file__).parents[2] / "examples" / "tune_matmul.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    outcomes = re.findall(r"^candidate: (.*)", output, re.MULTILINE)
    assert "SIGSEGV" in outcomes.pop(1)
    assert outcomes.pop(1).startswith("Timeout")
    assert len(outcomes) == 6
    assert all(re.fullmatch(r"\d+ us", outcome) for outcome in outcomes)
    assert "both agree with numpy" in output
