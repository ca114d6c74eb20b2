import secrets

import pytest


@pytest.fixture
def name():
    """One that no other test has published on the shared server."""
    return f"model-{secrets.token_hex(4)}"
