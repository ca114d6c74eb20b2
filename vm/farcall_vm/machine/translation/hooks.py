"""The statements by which translated code offers its regions to native code, and times them.

`tN` holds what region N's visit gave: its outcome, or the start of a lap that Python runs. Once
it is None, the region is left alone until its function returns.
"""

from collections.abc import Sequence

from farcall_vm.machine.hot.regions import Region
from farcall_vm.machine.translation.scope import Scope
from farcall_vm.machine.translation.statements import Statements


class Hook:
    def __init__(self, scope: Scope, statements: Statements, region: Region, number: int) -> None:
        self.extent = region.extent
        self.variable = f"t{number:d}"
        self._region = scope.name(region)
        self._statements = statements
        self._timed = scope.timed

    def visit(self) -> str:
        values = self._statements.entering(self.extent.pcs, self.extent.inputs)
        arguments = ", ".join(["x", "entries", *values])
        if self._timed:
            return f"{self.variable} = {self._region}.visit_timed({arguments})"
        visit = f"{self._region}.visit({arguments})"
        t = self.variable
        return f"if {t} is not None: {t} = next({self._region}.gate, True) and {visit}"

    def taking(self) -> str:
        """The one-line `if` that takes the region's outcome."""
        statements, t = self._statements, self.variable
        targets: Sequence[str] = [
            "pc" if self.extent.is_loop else t,
            *(statements.register(r) if r in statements.slots else t for r in self.extent.outputs),
        ]
        onward = "; continue" if self.extent.is_loop else ""
        return f"if {t} and type({t}) is tuple: {', '.join(targets)}, = {t}; {t} = False{onward}"

    def lap(self) -> str:
        method = "lap_timed" if self._timed else "lap"
        return f"if {self.variable}: {self._region}.{method}(x, {self.variable})"
