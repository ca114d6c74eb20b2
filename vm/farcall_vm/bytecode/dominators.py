"""Which blocks lie on every path to which others, by Lengauer and Tarjan's method."""

from collections.abc import Sequence

from farcall_vm.bytecode.control_flow import ControlFlow
from farcall_vm.context import checkpoint


class Dominators:
    def __init__(self, flow: ControlFlow, predecessors: Sequence[Sequence[int]]) -> None:
        numbers, parents = _search(flow)
        sources = [[numbers[source] for source in predecessors[block]] for block in numbers]
        above = _immediate_dominators(parents, sources)

        # Each subtree of the dominator tree gets a range, so that a question is one comparison.
        sizes = [1] * len(above)
        for node in range(len(above) - 1, 0, -1):
            sizes[above[node]] += sizes[node]
        starts, free = [0] * len(above), [1] * len(above)
        for node in range(1, len(above)):
            starts[node] = free[above[node]]
            free[above[node]] += sizes[node]
            free[node] = starts[node] + 1
        self._numbers, self._starts, self._sizes = numbers, starts, sizes

    def precedes(self, first: int, second: int) -> bool:
        """Whether every path from the entry passes block `first` before it reaches `second`."""
        upper, lower = self._numbers[first], self._numbers[second]
        return 0 < self._starts[lower] - self._starts[upper] < self._sizes[upper]


def _search(flow: ControlFlow) -> tuple[dict[int, int], list[int]]:
    """Each block's number in a depth-first search, and by that number, its parent's."""
    numbers: dict[int, int] = {}
    parents: list[int] = []
    pending = [(0, 0)]
    while pending:
        block, parent = pending.pop()
        if block not in numbers:
            number = numbers[block] = len(parents)
            parents.append(parent)
            pending += ((successor, number) for successor in flow.blocks[block].successors)
    return numbers, parents


def _immediate_dominators(parents: list[int], sources: list[list[int]]) -> list[int]:
    count = len(parents)
    semi, best, links = list(range(count)), list(range(count)), [-1] * count
    above = [0] * count
    waiting: list[list[int]] = [[] for _ in parents]

    def lowest(node: int) -> int:
        """The node with the least semidominator on the linked path up from `node`."""
        path, top = [], node
        while links[top] >= 0 and links[links[top]] >= 0:
            path.append(top)
            top = links[top]
        for step in reversed(path):
            if semi[best[links[step]]] < semi[best[step]]:
                best[step] = best[links[step]]
            links[step] = links[links[step]]
        return best[node]

    for node in range(count - 1, 0, -1):
        checkpoint()
        semi[node] = min(semi[lowest(source)] for source in sources[node])
        waiting[semi[node]].append(node)
        parent = links[node] = parents[node]
        while waiting[parent]:
            found = lowest(other := waiting[parent].pop())
            above[other] = found if semi[found] < semi[other] else parent
    for node in range(1, count):
        if above[node] != semi[node]:
            above[node] = above[above[node]]
    return above
