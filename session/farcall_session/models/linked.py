"""A model that a published script links: which of its calls run as one, and what if that fails."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from farcall_session.models.batcher import CannotBatch
from farcall_session.models.joining import Part
from farcall_session.models.linked_batcher import LinkedBatcher
from farcall_session.models.linked_joining import LinkedJoiner, Share
from farcall_session.models.lockstep import Lockstep, forms_of
from farcall_session.models.spot_check import spot_check
from farcall_vm.context import CallContext
from farcall_vm.errors import Error, InvalidArgument
from farcall_vm.machine import VirtualMachine
from farcall_vm.machine.frames import ModelCall

# Bytes of padding that any batch may have. So it may as many as its calls, or half of the weights.
_FREE_PADDING = 16 << 20
# Calls of a size that failed only when joined run alone: this many at first, and then ever more.
_FIRST_REST, _LONGEST_REST = 64, 4096
_REMEMBERED_RESTS = 1024
# A model that has not been joined after so many failures, or chances, says why.
_FAILURES, _CHANCES = 4, 256


@dataclass(slots=True, eq=False)
class Step:
    """A model call that is to be joined."""

    call: ModelCall
    part: Part
    shares: dict[str, Share]  # its caller's, of each model's last batch
    may_stall: bool = False  # whether its stream may then wait for its reader, for any time


class LinkedModel:
    """One linked model that can be joined, until `refusal` says why it is not."""

    def __init__(
        self, machine: VirtualMachine, name: str, *, low_precision: bool, independent: bool
    ) -> None:
        """Raises `InvalidArgument` for one that cannot."""
        self.name = name
        self.refusal = ""
        self.advice = ""  # why its calls are not meeting, although they could
        kernel = machine.executable.kernels[name]
        try:
            if kernel.format != "onnx":
                raise InvalidArgument("only ONNX graphs are joined")
            self.joiner = LinkedJoiner(machine, name)
        except InvalidArgument as error:
            raise CannotBatch(name, str(error)) from None
        self._batcher = LinkedBatcher(
            machine, self.joiner, low_precision=low_precision, independent=independent
        )
        self._free_padding = max(_FREE_PADDING, sum(blob.size for blob in kernel.weights) // 2)
        self._stays_joined = True
        self._rests: dict[Hashable, list[int]] = {}  # by key: the calls left, and the last count
        self._failures = self._chances = 0  # since it was last joined
        self._last: tuple[int, Hashable] = 0, None  # the last caller's id, and its key

    def try_out(self, context: CallContext) -> None:
        spot_check(self._batcher, context)

    def prepare(self, caller: int, call: ModelCall) -> Part | None:
        """None for a call that has to run alone."""
        try:
            part = self.joiner.prepare(call.args, {})
        except (Error, ValueError):  # It fails again in its own frame.
            return None
        key = part and part.key
        if caller != self._last[0] and (key is None or key != self._last[1]):
            self._chances += 1
            if self._chances == _CHANCES and not self.joiner.pads:
                self._advise(
                    "its calls differ in their sizes, or in inputs without rows; "
                    "farcall.padded declares how lengths are made equal"
                )
        self._last = caller, key
        if self._rests and (rest := self._rests.get(key)) and rest[0]:
            rest[0] -= 1
            return None
        return part

    def run(self, steps: Sequence[Step], context: CallContext) -> Iterator[int]:
        """Give the calls their results, and yield the rows of each run.

        One that is left without a result runs alone in its own frame, where it gets its own error.
        """
        for group in self._by_length(steps):
            if len(group) == 1 or self.refusal:
                continue
            try:
                if self._run_joined(group, context):
                    yield sum(step.part.rows for step in group)
            except CannotBatch as refusal:
                self.refusal = str(refusal)
            except Exception as error:
                context.check()
                yield from self._run_apart(group, error, context)

    def lockstep_of(self, steps: Sequence[Step]) -> Lockstep | None:
        """For calls that have just run, if that was as one batch which the next can repeat."""
        part = steps[0].part
        if self.refusal or self.joiner.pads or len(part.stacked) < len(part.args):
            return None
        shares = [share for step in steps if (share := step.shares.get(self.name))]
        # The form of a tensor of strings does not say whether it holds text or bytes.
        if len(shares) < len(steps) or any(arg.dtype.hasobject for arg in part.args):
            return None
        if not self._batcher.has_checked_all(part, len(shares[0].pieces)):
            return None
        forms, rows = forms_of([step.call for step in steps]), [step.part.rows for step in steps]
        return None if forms is None else Lockstep(self._batcher, forms, rows, shares)

    def in_order(self, step: Step) -> tuple[tuple[int, ...], int]:
        """A key for sorting by length, which otherwise keeps the order of the last run."""
        share = step.shares.get(self.name)
        return step.part.lengths, share.place if share else 0

    def _by_length(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        """Batches in which padding costs less than joining saves."""
        group: list[Step] = []
        rows = size = widest = 0
        for step in sorted(steps, key=self.in_order):
            rows, size = rows + step.part.rows, size + step.part.size
            widest = max(widest, step.part.size // step.part.rows)
            if group and rows * widest - size > max(size, self._free_padding):
                yield group
                group, rows, size = [], step.part.rows, step.part.size
            group.append(step)
        yield group

    def _run_joined(self, steps: list[Step], context: CallContext) -> bool:
        parts, joiner = [step.part for step in steps], self.joiner
        last = [share for step in steps if (share := step.shares.pop(self.name, None))]
        is_same = self._stays_joined and len(last) == len(steps)
        kept = joiner.still_joined([step.call.args for step in steps], last) if is_same else {}
        del last
        try:
            shares = self._batcher.run(parts, context, kept)
        except CannotBatch:
            if not (kept and joiner.pads):
                raise
            # It may need padding as declared, and not as it wrote it itself.
            self._stays_joined = False
            shares = self._batcher.run(parts, context)
        if shares is None:
            return False
        self._failures = self._chances = 0
        for step, share in zip(steps, shares, strict=True):
            pieces = share.pieces
            if step.may_stall:  # Views would keep everybody's rows in memory meanwhile.
                pieces = [piece.copy() for piece in pieces]
            else:
                step.shares[self.name] = share
            step.call.result = tuple(pieces) if len(pieces) > 1 else pieces[0]
        return True

    def _run_apart(
        self, steps: list[Step], failure: Exception, context: CallContext
    ) -> Iterator[int]:
        """Shows whether a call was at fault, or the model takes no batch of such calls."""
        for step in steps:
            try:
                step.call.result = self._batcher.invoke(step.part.args, context)[0]
                yield step.part.rows
            except Error:
                context.check()
        if all(step.call.result is not None for step in steps):
            if len(self._rests) >= _REMEMBERED_RESTS:
                self._rests.clear()
            _, count = self._rests.get(key := steps[0].part.key, (0, _FIRST_REST // 2))
            self._rests[key] = [min(2 * count, _LONGEST_REST)] * 2
            self._failures += 1
            if self._failures == _FAILURES:
                self._advise(f"calls that work alone fail when joined: {failure}")

    def _advise(self, reason: str) -> None:
        self.advice = f"{self.name} is not being batched: {reason}"
