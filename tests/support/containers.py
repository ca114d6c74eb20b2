"""What the tests of containers share."""

import numpy as np

from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import dense_layer, random_floats

WEIGHT = random_floats(256, 256)
MODEL = import_model(dense_layer(WEIGHT))


def check_model(function):
    x = random_floats(3, 256, seed=1)
    np.testing.assert_allclose(function(x), np.maximum(x @ WEIGHT, 0), atol=1e-3)


def container_at(engine, address):
    """The running container that publishes the address."""
    for container in engine.containers.list(ignore_removed=True):
        bindings = container.ports.get("9090/tcp") or ()
        if address in [f"{binding['HostIp']}:{binding['HostPort']}" for binding in bindings]:
            return container
    return None


def output_of(container, *command):
    status, output = container.exec_run(list(command))
    assert status == 0, output
    return output.decode().strip()
