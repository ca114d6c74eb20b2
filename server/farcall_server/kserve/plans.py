"""Small requests that differ from an earlier one only in their ids and their tensors' bytes.

Their codec runs once. After that, bytes are moved between its messages and the worker's layouts.
"""

import copy
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from farcall_protos.v1.session_pb2 import ClientFrame
from farcall_server.kserve.interface import Interface
from farcall_server.kserve.questions import Form, Question
from farcall_server.workers.effort import ON_THE_LOOP, Effort, TooMuch
from farcall_session.layouts import Layout
from farcall_vm.errors import Error

_MOST_PLANS = 256
_MOST_ANSWERS = 8


class AnswerLayout(NamedTuple):
    """A message without an id: its head, and the rest with holes for some of a reply's."""

    head: bytes
    rest: bytes | None
    holes: list[int]


class Plan:
    """How to call a model for the requests of one kind, and to answer them."""

    def __init__(self, question: Question, layout: Layout) -> None:
        self.form = question.form
        self.timeout = question.timeout
        self.layout = layout
        self.was_quick = False  # Its last call was alone, and hardly needed the cores.
        sizes = [len(entry.tensor.data) for entry in layout.request.call.arguments.table]
        self.tensors = struct.Struct("".join(f"{size}s" for size in sizes))
        # By the layout of the reply, for as long as its supervisor knows that.
        self.answers: WeakKeyDictionary[Layout, AnswerLayout | None] = WeakKeyDictionary()

    def form_for(self, request_id: str) -> Form:
        form = copy.copy(self.form)
        form.id = request_id  # type: ignore[attr-defined]
        return form

    def learn(self, reply: Layout, frame: bytes, interface: Interface, version: int) -> None:
        """Call this once the frame has been answered in the ordinary way."""
        if reply in self.answers:
            return
        if len(self.answers) >= _MOST_ANSWERS:
            self.answers.clear()
        self.answers[reply] = None
        if len(reply.arrays) < len(reply.writers):
            return
        arrays = reply.values(reply.holes.unpack(frame), lambda handle: handle)

        def write(fills: Sequence[int]) -> list[bytes]:
            values = tuple(
                np.ndarray(array.shape, array.dtype, bytes([fill]) * array.nbytes)
                for array, fill in zip(arrays, fills, strict=True)
            )
            outputs = interface.name_outputs(values if reply.is_tuple else values[0])
            pieces = self.form.write(outputs, interface, version, Effort(ON_THE_LOOP))
            return list(map(bytes, pieces))

        # A piece that differs between the two is a raw tensor, whose bytes are its hole's number.
        try:
            head, *blank = write([0] * len(arrays))
            other_head, *marked = write(range(2, 2 + len(arrays)))
        except TooMuch:
            return
        if head == other_head:
            pairs = list(zip(blank, marked, strict=True))
            rest = b"".join(a.replace(b"%", b"%%") if a == b else b"%b" for a, b in pairs)
            holes = [b[0] for a, b in pairs if a != b]
            self.answers[reply] = AnswerLayout(head, rest if pairs else None, holes)


class RequestLayout(NamedTuple):
    """A plan's messages without an id, whose `rest` is `fixed` and whose `holes` are tensors."""

    plan: Plan
    rest: struct.Struct
    fixed: tuple[bytes, ...]
    holes: struct.Struct


class Plans:
    """Plans by a key of their codec's. One is made when its key comes a second time."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Plan | None] = {}
        self._seen: set[int] = set()
        self.by_length: dict[int, RequestLayout] = {}  # of gRPC's messages

    def find(self, key: Hashable, size: int, read: Callable[[], Question]) -> Plan | None:
        """The key is all of a request but its id and its raw tensors, which have `size` bytes.

        `read` decodes the request without its id.
        """
        if (plan := self._by_key.get(key)) is not None or key in self._by_key:
            return plan
        if hash(key) not in self._seen:
            if len(self._seen) >= _MOST_PLANS:
                self._seen.clear()
            self._seen.add(hash(key))
            return None
        if len(self._by_key) >= _MOST_PLANS:
            self._by_key.clear()
            self.by_length.clear()
        self._by_key[key] = plan = _make_plan(size, read)
        return plan


def _make_plan(size: int, read: Callable[[], Question]) -> Plan | None:
    try:
        question = read()
    except Error:
        return None
    if question.problem is not None or question.id:
        return None
    if (layout := Layout.of(ClientFrame(requests=[question.request]))) is None:
        return None
    # The sizes differ where a tensor's elements are written out, and so are part of the key.
    return plan if (plan := Plan(question, layout)).tensors.size == size else None
