import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farcall
from tests.support.served import adding, model_worker
from tests.support.servers import TRANSPORTS, Server, wait_until


@pytest.mark.slow
def test_timeouts_deaths_and_replacements_mix_up_no_results_and_leak_nothing(tmp_path, capsys):
    def call(seed):
        choose, answered = random.Random(seed).choice, 0
        while time.monotonic() < end:
            # Each session is closed with some of its calls still open.
            with server.connect(transport=TRANSPORTS[seed % 3]) as session:
                calls = []
                for value in range(seed * 100, seed * 100 + 30):
                    x = np.full((choose([1, 2]), choose([3, 3, 5, 20_000, 400_000])), value, "f4")
                    model = session.model("m").options(timeout=choose([0, 0.002, 0.02, 60, 60]))
                    calls.append((x, model.submit(x)))
                for x, future in calls[:25]:
                    if (error := future.exception(30)) is None:
                        assert np.array_equal(future.result(), x + 1)
                        answered += 1
                    else:
                        assert isinstance(error, farcall.Timeout) or "SIGKILL" in str(error)
        return answered

    with Server(store=tmp_path) as server, server.connect() as owner, ThreadPoolExecutor(4) as pool:
        owner.publish("m", adding(1))
        end = time.monotonic() + 5
        answered = pool.map(call, range(4))
        while time.monotonic() < end:
            owner.publish("m", adding(1), max_batch=4, pad={"x": (1, 0)})
            time.sleep(0.1)
            os.kill(model_worker(server), signal.SIGKILL)
            time.sleep(0.1)
        assert all(answered)
        wait_until(lambda: not server.status().models[0].queued_calls)
        assert owner.models()[0].error is None
        owner.remove_model("m")
        wait_until(lambda: not list(tmp_path.glob("models/*.model")))
        wait_until(lambda: len(server.descendants()) == 2)  # the template, and the owner's worker
    assert '"level": "error"' not in capsys.readouterr().err
