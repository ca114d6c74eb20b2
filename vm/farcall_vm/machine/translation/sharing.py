"""Wrapping a tensor for an engine costs several kernel calls, so a straight run does it once."""

from collections import defaultdict
from collections.abc import Iterable


class SharedTensors:
    """The variables that hold operands in an engine's form, and tuples of those."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}  # by the expression that made each
        self._made_from: defaultdict[str, list[str]] = defaultdict(list)  # expressions, by operand
        self._count = 0

    def variable(self, making: str, operands: Iterable[str], lines: list[str]) -> str:
        """The variable with the value of `making`. If it is new, `lines` gets its assignment."""
        if making not in self._variables:
            self._variables[making] = f"w{self._count}"
            self._count += 1
            lines.append(f"{self._variables[making]} = {making}")
            for operand in operands:
                self._made_from[operand].append(making)
        return self._variables[making]

    def forget(self, operand: str) -> list[str]:
        """Statements that let go of the operand's memory, for when its register changes."""
        names = [self._variables.pop(making, None) for making in self._made_from.pop(operand, [])]
        return [f"{name} = None" for name in names if name]

    def forget_all(self) -> list[str]:
        self._count = 0
        return [line for operand in list(self._made_from) for line in self.forget(operand)]
