import secrets

import pytest

import farcall
from tests.support.crowds import Crowd
from tests.support.http_client import Http
from tests.support.served import remove_models


@pytest.fixture(scope="session")
def http(server):
    return Http(server)


@pytest.fixture
def name():
    """One that no other test has published on the shared server."""
    return f"model-{secrets.token_hex(4)}"


@pytest.fixture
def session(session):
    """With no models before or after the test."""
    remove_models(session)
    yield session
    remove_models(session)


@pytest.fixture
def crowd(monkeypatch):
    with farcall.local() as session:
        yield Crowd(session, monkeypatch)


@pytest.fixture
def owner(server):
    """The same, on the shared server alone."""
    with server.connect() as session:
        remove_models(session)
        yield session
        remove_models(session)
