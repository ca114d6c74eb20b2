"""A region's native code for arguments of one description."""

import ctypes
import struct
import threading
from collections.abc import Mapping
from operator import itemgetter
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
        self.finished, self.is_ready = threading.Event(), False
        self.failure: Exception | None = None
        made = Specialiser(flat, position, arguments, steady)
        self._pick = itemgetter(*made.fixed or [slice(0)])
        self._expected = self._pick(arguments.words)
        self._endings, self._constants = made.endings, made.constants
        self._fields = made.unit.fields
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
            # LLVM cannot be interrupted, so it gets a thread for which nobody has to wait.
            name, text = "farcall-compiler", made.text()
            threading.Thread(target=self._compile, args=[text], name=name, daemon=False).start()
        else:
            self.is_ready = True
            self.finished.set()

    def _compile(self, text: str) -> None:
        try:
            self._code = MachineCode(text, ENTRY)
            self._function = _SIGNATURE(self._code.addresses[ENTRY])
            self.is_ready = True
        except Exception as error:
            self.failure = error
        finally:
            self.finished.set()

    def suits(self, words: list[Any]) -> bool:
        return bool(self._pick(words) == self._expected)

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
        for (place, name), register in self._fields.items():
            holder = arguments.objects[place or 0]
            getattr(holder, "fields", holder)[name] = registers.pop(register)
        cost = self._cost + _FOR_A_BUFFER * len(run.buffers)
        return ending, registers, run.frame[Field.SAVED] - cost
