"""The sessions of one server."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from farcall_protos.v1.session_pb2 import Open
from farcall_server.models.catalog import Catalog
from farcall_server.sessions.session import Session
from farcall_server.state import ServerState
from farcall_session.frames import PROTOCOL_VERSION
from farcall_vm.errors import InvalidArgument, NotFound, ResourceExhausted, Unavailable

log = logging.getLogger(__name__)


class SessionTable:
    """The open sessions by id, within the limit on their number."""

    def __init__(self, state: ServerState, models: Catalog) -> None:
        self._state = state
        self._models = models
        self._sessions: dict[str, Session] = {}
        self.numbers = itertools.count(1)
        self._borrowed_slots = 0
        # Asks a borrower that can do without its slot to give it back.
        self.reclaim_slot: Callable[[], object] = lambda: None

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._sessions.values()))

    def find(self, session_id: str) -> Session:
        if session_id not in self._sessions:
            raise NotFound("the session has ended")
        return self._sessions[session_id]

    def open(self, request: Open, peer: str) -> Session:
        if request.protocol_version != PROTOCOL_VERSION:
            raise InvalidArgument(
                f"the client speaks protocol version {request.protocol_version}, "
                f"and this server version {PROTOCOL_VERSION}"
            )
        if request.session_id:
            return self.find(request.session_id)
        self._check_room()
        number = next(self.numbers)
        session = Session(self._state, self._models, number, peer, request.restore, self._forget)
        self._sessions[session.id] = session
        log.info("session opened", extra={"session": session.number, "peer": peer})
        return session

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Count a worker that belongs to no session against the same limit."""
        self._check_room()
        self._borrowed_slots += 1
        try:
            yield
        finally:
            self._borrowed_slots -= 1

    def _check_room(self) -> None:
        if self._state.draining:
            raise Unavailable("the server is shutting down")
        limit = self._state.settings.max_sessions
        if len(self._sessions) + self._borrowed_slots >= limit:
            self.reclaim_slot()
        if len(self._sessions) + self._borrowed_slots >= limit:
            raise ResourceExhausted(
                f"the server has its limit of {limit} sessions (--max-sessions)"
            )

    def _forget(self, session: Session) -> None:
        del self._sessions[session.id]
