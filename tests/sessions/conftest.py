import pytest

from tests.support.workbench import WORKBENCH


@pytest.fixture
def vm(session):
    return session.load(WORKBENCH)
