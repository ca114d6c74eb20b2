"""Where a command takes a FILE, it also takes the name of a published model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import farcall
from farcall.models import model_name
from farcall_protos.v1.models_pb2 import ModelStatus
from farcall_session.models.specs import is_name


def names_a_model(word: str, server: str | None) -> bool:
    """A file comes first. With no server named, what has a suffix is taken for a missing file."""
    if not is_name(word) or (os.path.exists(word) and not os.path.isdir(word)):
        return False
    return server is not None or not Path(word).suffix[1:2].isalpha()


@contextmanager
def needing_a_server(name: str) -> Iterator[None]:
    """Around connecting, whose failure would puzzle someone who has mistyped a file's name."""
    try:
        yield
    except farcall.Unavailable as error:
        raise farcall.Unavailable(f"there is no file {name}, and for a model: {error}") from None


def look_up(session: farcall.Session, name: str) -> ModelStatus:
    """Raises unless the model has loaded."""
    try:
        status = session._client.model_status(model_name(name, None))
    except farcall.NotFound as error:
        raise farcall.NotFound(
            f"there is no file {name}, and on {session.address} {error}"
        ) from None
    if status.HasField("failure") or not status.HasField("loaded"):
        raise farcall.Unavailable(f"{name} has not loaded: {status.failure.message or 'try again'}")
    return status
