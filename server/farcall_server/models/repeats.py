"""A model's call in a known layout, which the front neither parses nor encodes."""

import asyncio
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from farcall_protos.v1.session_pb2 import Reply
from farcall_protos.v1.values_pb2 import Values
from farcall_server.models.calls import GAVE_UP, ModelCall
from farcall_server.models.catalog import Catalog
from farcall_server.monitoring.journal import Recorder
from farcall_server.workers.backlog import RepeatedJob
from farcall_server.workers.calls import Pieces
from farcall_session.failures import refusal
from farcall_session.holes import padded, unpadded
from farcall_session.layouts import Layout
from farcall_vm.errors import Cancelled, Error

# A result's frame, under the worker's id, with its layout and its holes.
Result: TypeAlias = tuple[bytes, Layout, tuple[Any, ...]]

_DOUBLE, _INTEGER = struct.Struct("<d").pack, struct.Struct("<q").pack
_NOTHING_ACKNOWLEDGED = padded(0)
_QUICK_NS = 500_000


class RepeatedCall(ModelCall):
    """A call whose request is a layout's, and so is left as it is.

    It is begun, once. A reply in a known layout ends it. After any other it must be run.
    """

    # Both until the first reply.
    _job: RepeatedJob | None = None
    _then: Callable[[Result | None], None] | None = None

    def __init__(
        self,
        models: Catalog,
        layout: Layout,
        recorder: Recorder | None,
        client: Hashable,
        callers_id: int,
        timeout: float | None,
    ) -> None:
        self._enter(models, layout.model, layout.request, recorder, client, callers_id, timeout)

    def begin(
        self, layout: Layout, values: Sequence[bytes], then: Callable[[Result | None], None]
    ) -> None:
        """`values` fill their holes. `then` is given the result, or None if it is to be run."""
        supervisor, timeout, self._then = self._supervisor, self._timeout, then
        self._id = request_id = next(supervisor.ids)
        frame = layout.placed.template % (
            padded(request_id),
            _DOUBLE(math.inf if timeout is None else timeout),
            *values,
            _INTEGER(self._client),
            _INTEGER(self._arrived_ns),
            _NOTHING_ACKNOWLEDGED,
        )
        try:
            self.version.check_room(self._client, len(frame))
            if self._stopped is not None:
                raise self._stopped
            supervisor.admit_job(job := RepeatedJob(request_id, frame, self._receive), timeout)
        except Error as error:
            return self._receive(refusal(request_id, error), b"")
        self._job, self._in_worker = job, True
        supervisor.forward(frame, request_id)

    async def result(self, layout: Layout, values: Sequence[bytes]) -> Result | None:
        """Like `begin`, for a coroutine. Cancelling it ends the call."""
        outcome: asyncio.Future[Result | None] = asyncio.get_running_loop().create_future()

        def settle(result: Result | None) -> None:
            if not outcome.done():
                outcome.set_result(result)

        self.begin(layout, values, settle)
        try:
            return await outcome
        except asyncio.CancelledError:
            if self._in_worker or self._replies:
                self._abandon()
                self._end(refusal(self.callers_id, Cancelled(GAVE_UP)))
            raise

    @property
    def was_quick(self) -> bool:
        """Whether it ran only briefly, and has left its model with no other call."""
        return self._busy_ns < _QUICK_NS and not self._supervisor.backlog.jobs

    async def _start(self, payload: Pieces) -> None:
        """It has begun already."""

    def _receive(self, reply: Reply, frame: bytes) -> None:
        job, then, self._job, self._then = self._job, self._then, None, None
        if job is None or (layout := job.reply_layout) is None:
            super()._receive(reply, frame)
            if then is not None:
                then(None)
            return
        self._in_worker = False
        if then is not None and not self._abandoned:
            holes, version = job.reply_holes, self.version
            self._busy_ns = busy_ns = unpadded(holes[1])
            rows = layout.rows_in(frame)
            if rows or version.failure or (self._recorder is not None and self._recorder.wants_all):
                reply = Reply(id=self.callers_id, busy_ns=busy_ns, values=Values(), batch_rows=rows)
                version.note(reply)
                self._end(reply)
            else:  # It only has to be counted.
                version.leave(self._client)
                version.statistics.note(False, 0, self._arrived_ns, busy_ns)
            then((frame, layout, holes))
