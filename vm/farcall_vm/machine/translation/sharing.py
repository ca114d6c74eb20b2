"""Wrapping a tensor for an engine costs several kernel calls, so a straight run does it once."""

from collections import defaultdict


class SharedTensors:
    """The variables that hold operands in an engine's form, by the operand's own expression."""

    def __init__(self) -> None:
        self._variables: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._count = 0

    def variable(self, operand: str, making: str, lines: list[str]) -> str:
        """The variable with the value of `making`. If it is new, `lines` gets its assignment."""
        forms = self._variables[operand]
        if making not in forms:
            forms[making] = f"w{self._count}"
            self._count += 1
            lines.append(f"{forms[making]} = {making}")
        return forms[making]

    def forget(self, operand: str) -> list[str]:
        """Statements that let go of the operand's memory, for when its register changes."""
        return [f"{name} = None" for name in self._variables.pop(operand, {}).values()]

    def forget_all(self) -> list[str]:
        self._count = 0
        return [line for operand in list(self._variables) for line in self.forget(operand)]
