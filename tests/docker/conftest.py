import os
from contextlib import closing

import pytest


@pytest.fixture(scope="session")
def image():
    if "FARCALL_TEST_IMAGE" not in os.environ:
        pytest.skip("needs a Docker engine and the image, which `make test-docker` builds")
    return os.environ["FARCALL_TEST_IMAGE"]


@pytest.fixture(scope="session")
def engine(image):
    import docker

    with closing(docker.from_env()) as client:
        yield client
