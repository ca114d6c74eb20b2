import threading

import numpy as np
import pytest

from farcall_vm.context import CallContext
from farcall_vm.engines.ort import non_spinning
from tests.support.onnx_models import dense_layer, parse, prepare, random_floats


def context(contended):
    made = CallContext()
    made.contended = contended
    return made


def contend(kernel, *args):
    """The results of enough contended runs for the twin to open, and of some after that."""
    results = []
    for _ in range(2 * non_spinning.RUNS_BEFORE_OPENING):
        results.append(kernel.call(args, context(True)))
        for thread in threading.enumerate():
            if thread.name == "open-non-spinning":
                thread.join()
    return results


def spins(kernel, contended):
    options = kernel.session_for(context(contended)).get_session_options()
    return options.get_session_config_entry("session.intra_op.allow_spinning") == "1"


@pytest.mark.parametrize("rows", [8, 2048], ids=["small", "cached"])
def test_threads_spin_only_while_no_other_worker_is_busy(tmp_path, rows):
    kernel = prepare(dense_layer(random_floats(rows, 64)), cache_dir=tmp_path)
    x = random_floats(3, rows, seed=1)
    alone = kernel.call([x], context(False))
    for result in contend(kernel, x):
        np.testing.assert_array_equal(result, alone)
    assert (spins(kernel, contended=True), spins(kernel, contended=False)) == (False, True)


def test_the_twin_goes_when_the_cores_are_no_longer_shared(monkeypatch):
    monkeypatch.setattr(non_spinning, "KEPT_SECONDS", -1)
    kernel, x = prepare(dense_layer(random_floats(8, 8))), random_floats(1, 8)
    for _ in range(2):
        contend(kernel, x)
        assert not spins(kernel, contended=True)
        kernel.call([x], context(False))
        assert spins(kernel, contended=True)


def test_large_weights_are_never_held_twice():
    kernel = prepare(dense_layer(random_floats(2048, 64)), cache_dir=None)
    contend(kernel, random_floats(1, 2048))
    assert spins(kernel, contended=True)


def test_seeded_draws_do_not_depend_on_other_workers():
    graph = "g () => (float[2] y) { y = RandomNormal <shape = [2], seed = 1.0> () }"
    shared, alone = contend(prepare(parse(graph))), prepare(parse(graph))
    np.testing.assert_array_equal(shared, [alone.call([], CallContext()) for _ in shared])
