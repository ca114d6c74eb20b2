"""A region's native code for arguments of one description."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

from farcall_vm.context import CallContext
from farcall_vm.devices.base import Device
from farcall_vm.native.crossing import Arguments, Results
from farcall_vm.native.flat import Flat
from farcall_vm.native.llvm import MachineCode
from farcall_vm.native.running import Run
from farcall_vm.native.runtime import Field
from farcall_vm.native.specialiser import ENTRY, Ending, Specialiser

# It releases Python's lock itself, so that an exception from one of its services is raised.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
# Nanoseconds that entering and leaving take: once, for each value, and for each buffer.
_CROSSING, _FOR_A_VALUE, _FOR_A_BUFFER = 3000, 500, 3000


class Version:
    """The words that are `steady` may be built in. Where code would not pay, there is none."""

    def __init__(
        self,
        flat: Flat,
        position: int,
        arguments: Arguments,
        steady: Mapping[int, Any],
        always: bool = False,
    ) -> None:
        made = Specialiser(flat, position, arguments, steady)
        self.fixed = made.fixed
        self._places, self._expected = list(made.fixed), list(made.fixed.values())
        self._endings, self._constants = made.endings, made.constants
        self._cost = _CROSSING + _FOR_A_VALUE * len(arguments.key)
        # What keeps it from having code, if anything does.
        self.obstacle = made.obstacle()
        if not flat.loops:
            last = next(e for e in made.endings if e.blamed is not None or not e.reason)
            cost = self._cost + _FOR_A_BUFFER * min(len(made.unit.new_owners), 3)
            if last.position == position or (made.unit.gain < 2 * cost and not always):
                self.obstacle = last
        if self.obstacle is None:
            longest = max((len(ending.word_format) for ending in made.endings), default=0)
            spare = 8 * max(longest - len(made.word_format), 0)
            self._pack = struct.Struct(f"{made.word_format}{spare}x").pack
            self._code = MachineCode(made.text())
            self._function = _SIGNATURE(self._code.address(ENTRY))

    def suits(self, words: list[Any]) -> bool:
        return [words[place] for place in self._places] == self._expected

    def start(self, arguments: Arguments, device: Device) -> Run:
        return Run(self._pack(*arguments.words), device)

    def finish(
        self, run: Run, arguments: Arguments, context: CallContext
    ) -> tuple[Ending, dict[int, Any], int]:
        """How it ended, the registers there, and about how many nanoseconds it saved."""
        ending = self._endings[run.call(self._function, context)]
        words = struct.unpack_from(ending.word_format, run.frame, 8 * Field.EXCHANGE)
        results = Results(iter(words), arguments.objects + self._constants, run.buffers)
        registers = {register: results.make(form) for register, form in ending.forms.items()}
        cost = self._cost + _FOR_A_BUFFER * len(run.buffers)
        return ending, registers, run.frame[Field.SAVED] - cost
