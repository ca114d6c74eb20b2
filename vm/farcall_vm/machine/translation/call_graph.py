"""Finds the functions that can run on Python's own stack, and those that may recurse."""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass

from farcall_vm.bytecode.instructions import AllocClosure, Invoke, InvokeClosure
from farcall_vm.bytecode.verifier import VerifiedExecutable
from farcall_vm.context import checkpoint

MAX_PLAIN_DEPTH = 16


@dataclass(frozen=True)
class CallGraph:
    suspending: Set[int]  # functions whose frames live on the heap
    reentrant: Set[int]  # functions that may have many frames at once
    yield_index: int | None


def analyse_calls(
    verified: VerifiedExecutable, yield_index: int | None, models: Set[int], depth: int
) -> CallGraph:
    """`models` are the compiled kernels at which frames pause."""
    code = verified.executable.instructions
    callees: dict[int, set[int]] = {index: set() for index in verified.flows}
    callers: dict[int, set[int]] = {index: set() for index in verified.flows}
    for index, flow in verified.flows.items():
        for block in flow.blocks:
            for instruction in code[block.start : block.end]:
                checkpoint()
                # An edge from a function to itself stands for a call whose end we cannot see.
                match instruction:
                    case Invoke(func_index=callee) if callee in callees:
                        callees[index].add(callee)
                        callers[callee].add(index)
                    case Invoke(func_index=callee) if callee == yield_index or callee in models:
                        callees[index].add(index)
                    case InvokeClosure():
                        callees[index].add(index)
                    case AllocClosure(clo_index=callee) if callee in callers:
                        callers[callee].add(callee)

    heights = _longest_paths(callees)
    plain = {index for index, height in heights.items() if height <= min(depth, MAX_PLAIN_DEPTH)}
    suspending = callees.keys() - plain
    reentrant = suspending - _longest_paths(callers).keys()
    return CallGraph(suspending | models, reentrant, yield_index)


def _longest_paths(edges: Mapping[int, Set[int]]) -> dict[int, int]:
    """The nodes on the longest path from each node, for the nodes that reach no cycle."""
    sources = defaultdict(list)
    for node, targets in edges.items():
        for target in targets:
            sources[target].append(node)
    waiting = {node: len(targets) for node, targets in edges.items()}
    ready = [node for node, count in waiting.items() if count == 0]
    lengths: dict[int, int] = {}
    for node in ready:  # grows as it is read
        lengths[node] = 1 + max((lengths[target] for target in edges[node]), default=0)
        for source in sources[node]:
            waiting[source] -= 1
            if waiting[source] == 0:
                ready.append(source)
    return lengths
