"""Takes a region's steps in Python, from where native code left until the translation can go on."""

from collections.abc import Mapping
from typing import Any

from farcall_vm.context import CallContext
from farcall_vm.devices.access import frozen
from farcall_vm.kernels.library.exceptions import caught
from farcall_vm.machine import operations
from farcall_vm.machine.frames import Entry
from farcall_vm.native.flat import Flat, Step
from farcall_vm.objects import ADT
from farcall_vm.objects.nested import rebuild


class Stepper:
    __slots__ = ("_calls", "_context", "_flat", "position", "registers", "taken")

    def __init__(
        self,
        flat: Flat,
        registers: dict[int, Any],
        calls: Mapping[int, Entry],
        context: CallContext,
    ) -> None:
        self.registers = registers
        self.position = self.taken = 0
        self._flat = flat
        self._calls = calls
        self._context = context

    def advance(self, last: int | None) -> int | None:
        """Gives the instruction for the translation to go on at, or None once `last` is taken."""
        flat, registers = self._flat, self.registers
        while (step := flat.steps[position := self.position]).kind != "leave":
            try:
                self._context.check()
                self.position = self._take(step, [registers[r] for r in step.args])
            except (Exception, SystemExit) as error:
                operations.blame(error, step.origin)
                if not self._catch(error):
                    raise
            self.taken += 1
            for register in registers.keys() - flat.live[self.position]:
                del registers[register]
            if self.position in flat.resumes:
                return flat.resumes[self.position]
            if position == last and flat.steps[self.position].kind != "leave":
                return None
        pc: int = step.detail
        return pc

    def _catch(self, error: BaseException) -> bool:
        """Go on after the nearest `vm.catch`, if that is among the region's steps."""
        flat, position = self._flat, self._flat.catch_of(self.position)
        if position is None or (record := caught(error)) is None:
            return False
        self.position, dst = position + 1, flat.steps[position].dst
        assert dst is not None
        self.registers[dst] = record
        for register in flat.live[self.position]:  # Only damaged bytecode reads what was skipped.
            self.registers.setdefault(register, None)
        return True

    def _take(self, step: Step, args: list[Any]) -> int:
        match step.kind:
            case "call":
                value = self._calls[step.detail].run(self._context, *args)
            case "constant":
                value, needs_copy = self._flat.host.constants[step.detail]
                value = rebuild(value, frozen) if needs_copy else value
            case "move":
                value = args[0]
            case "adt":
                value = ADT(step.detail, args) if step.detail else tuple(args)
            case "field":
                value = operations.field(args[0], step.detail)
            case "if":
                return step.targets[
                    0 if operations.scalar(args[0]) == operations.scalar(args[1]) else 1
                ]
            case "jump":
                return step.targets[0]
            case _:
                operations.fatal()
        assert step.dst is not None
        self.registers[step.dst] = value
        return self.position + 1
