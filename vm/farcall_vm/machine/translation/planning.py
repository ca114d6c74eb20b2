"""What can be settled about a function before it runs: constant operands, and static storage."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.executable import Executable
from farcall_vm.context import checkpoint
from farcall_vm.devices.base import ALIGNMENT, byte_size
from farcall_vm.errors import Error
from farcall_vm.machine import operations
from farcall_vm.machine.callees import Callee
from farcall_vm.machine.translation.dataflow import Block, Dataflow
from farcall_vm.machine.translation.scratch import Layout, Slot, View

_BYTE = np.dtype(np.uint8)
_BRIEF_ELEMENTS = 256


class Plan:
    """Whatever is not planned is left to the checks at run time, errors included."""

    def __init__(
        self,
        executable: Executable,
        kernels: Mapping[int, Callee],
        layout: Layout,
        blocks: list[Block],
        num_args: int,
    ) -> None:
        self._code = code = executable.instructions
        self._constants = executable.constants
        self._kernels = kernels
        self._layout = layout
        self.flow = flow = Dataflow(code, blocks, num_args)
        # LoadConsti and GetTag whose known readers want only the number, not a tensor.
        self.numbers = {
            pc
            for pc in flow.writes
            if isinstance(code[pc], op.LoadConsti | op.GetTag)
            and all(_reads_as_number(code[use], flow.writes[pc]) for use in flow.uses[pc])
        }
        self.sizes: dict[int, int] = {}  # of each AllocStorage with a static size
        self.offsets: dict[int, int] = {}  # of each AllocTensor known to fit its storage
        self.overwritten: set[int] = set()  # storage that a kernel fills before anything reads it
        self.scratch: dict[int, int] = {}  # the scratch view of an AllocStorage or AllocTensor
        for block in blocks:
            self._plan_block(block)

    def source(self, pc: int, register: int) -> op.Instruction | None:
        source = self.flow.sources.get((pc, register))
        return None if source is None else self._code[source]

    def number(self, pc: int, register: int) -> Any:
        """What a scalar read of the register gives, or None if that is not known yet."""
        match self.source(pc, register):
            case op.LoadConsti(val=value) if self.flow.sources[pc, register] in self.numbers:
                return value
            case op.LoadConst(const_index=index):
                with suppress(Error):
                    return operations.scalar(self._constants[index].value)
        return None

    def is_array(self, pc: int, register: int) -> bool:
        source = self.source(pc, register)
        if isinstance(source, op.LoadConst):
            return isinstance(self._constants[source.const_index].value, np.ndarray)
        return isinstance(source, op.AllocTensor | op.AllocTensorReg)

    def is_new_tensor(self, pc: int, register: int) -> bool:
        """Whether the register holds a tensor that is not empty, in this call's own storage."""
        source = self.source(pc, register)
        if not (isinstance(source, op.AllocTensor) and all(source.shape)):
            return False
        storage = self.source(self.flow.sources[pc, register], source.storage)
        return isinstance(storage, op.AllocStorage)

    def direct_fill(self, instruction: op.Instruction) -> Any:
        """The bare function that an InvokePacked may call when its operands are plain tensors."""
        if isinstance(instruction, op.InvokePacked):
            kernel, outputs = self._kernels[instruction.packed_index], instruction.output_size
            if kernel.fills_directly(instruction.arity - outputs, outputs):
                return kernel.bare_fill
        return None

    def is_brief(self, pc: int, call: op.InvokePacked) -> bool:
        """Whether the kernel takes microseconds, so that a whole piece of such is over in time."""
        fill = self.direct_fill(call)
        return (
            isinstance(fill, np.ufunc)
            and fill.signature is None
            and isinstance(out := self.source(pc, call.packed_args[-1]), op.AllocTensor)
            and math.prod(out.shape) <= _BRIEF_ELEMENTS
        )

    def runs_other_code(self, instruction: op.Instruction) -> bool:
        """Whether bytecode may run during the instruction, and so use the scratch memory."""
        match instruction:
            case op.Invoke(func_index=index) | op.InvokePacked(packed_index=index):
                kernel = self._kernels.get(index)
                return kernel is None or kernel.is_plugin or kernel.pauses
        return isinstance(instruction, op.InvokeClosure)

    def _plan_block(self, block: Block) -> None:
        checkpoint()
        code = self._code
        storages = [
            (pc, instruction)
            for pc, instruction in enumerate(code[block.start : block.end], block.start)
            if isinstance(instruction, op.AllocStorage)
        ]
        if not storages:
            return
        calls = list(accumulate(map(self.runs_other_code, code[block.start : block.end])))
        slots = _SlotAllocator(self._layout)
        for pc, storage in storages:
            size = self._static_size(pc, storage)
            if size is None:
                continue
            self.sizes[pc] = size
            tensors = self._static_tensors(pc, size)
            if tensors is None or not all(pc < tensor < block.end for tensor in tensors):
                continue
            filler = self._first_filler(tensors, size, block)
            if filler and isinstance(filler.bare_fill, np.ufunc):
                self.overwritten.add(pc)
            last = self._last_private_use(tensors, block)
            if last is None or calls[last - block.start] != calls[pc - block.start]:
                continue
            aligned = storage.shape or ALIGNMENT % max(storage.alignment, 1) == 0
            if aligned and (slot := slots.take(storage.device_index, size, pc, last)):
                # Native code may leave gaps, which show what the slot held before.
                if filler and filler.share and self._layout.private:
                    self.overwritten.add(pc)
                self.scratch[pc] = self._layout.position(View(slot, 0, (size,), _BYTE))
                for at, tensor in tensors.items():
                    view = View(slot, self.offsets[at], tensor.shape, tensor.dtype)
                    self.scratch[at] = self._layout.position(view)

    def _static_size(self, pc: int, storage: op.AllocStorage) -> int | None:
        with suppress(Error):
            if storage.allocation_size is None:
                size: object = byte_size(storage.shape, storage.dtype_hint)
            else:
                size = self.number(pc, storage.allocation_size)
            return int(operations.byte_count(size, "the size"))
        return None

    def _static_tensors(self, pc: int, size: int) -> dict[int, op.AllocTensor] | None:
        """The views of a storage, if it has no other use and they all fit."""
        tensors = {}
        for use in self.flow.uses[pc]:
            tensor = self._code[use]
            if isinstance(tensor, op.AllocTensor):
                with suppress(Error):
                    offset = operations.byte_count(self.number(use, tensor.offset), "the offset")
                    if offset + byte_size(tensor.shape, tensor.dtype) <= size:
                        self.offsets[use], tensors[use] = int(offset), tensor
        complete = len(tensors) == len(self.flow.uses[pc]) and pc not in self.flow.open
        return tensors if complete else None

    def _first_filler(
        self, tensors: dict[int, op.AllocTensor], size: int, block: Block
    ) -> Callee | None:
        """The kernel that gets the whole storage as an output, before anything can read it."""
        if len(tensors) != 1:
            return None
        ((pc, tensor),) = tensors.items()
        first = min((use for use in self.flow.uses[pc] if pc < use < block.end), default=None)
        if first is None or byte_size(tensor.shape, tensor.dtype) != size:
            return None
        call = self._code[first]
        if not isinstance(call, op.InvokePacked) or self.direct_fill(call) is None:
            return None
        is_input = tensor.dst in call.packed_args[: -call.output_size]
        return None if is_input else self._kernels[call.packed_index]

    def _last_private_use(self, tensors: dict[int, op.AllocTensor], block: Block) -> int | None:
        """Where the tensors die, if only trusted kernels in this block ever see them."""
        for pc in tensors:
            if pc in self.flow.open:
                return None
            for use in self.flow.uses[pc]:
                if not pc < use < block.end or self.direct_fill(self._code[use]) is None:
                    return None
        return max((max(self.flow.uses[pc], default=pc) for pc in tensors), default=None)


class _SlotAllocator:
    """Gives one block's storages, in order, the slots that are free for their lifetimes."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._busy: list[tuple[int, Slot]] = []
        self._free: defaultdict[tuple[int, int], list[Slot]] = defaultdict(list)
        self._opened: Counter[tuple[int, int]] = Counter()

    def take(self, device: int, size: int, first: int, last: int) -> Slot | None:
        while self._busy and self._busy[0][0] < first:
            _, slot = heapq.heappop(self._busy)
            self._free[slot.device, slot.capacity].append(slot)
        kind = device, 1 << (max(size, 64) - 1).bit_length()
        if self._free[kind]:
            slot = self._free[kind].pop()
        else:
            slot = Slot(*kind, self._opened[kind])
            if not self._layout.admit(slot):
                return None
            self._opened[kind] += 1
        heapq.heappush(self._busy, (last, slot))
        return slot


def _reads_as_number(instruction: op.Instruction, register: int) -> bool:
    match instruction:
        case op.If() | op.AllocStorage():
            return True
        case op.AllocTensor() | op.AllocTensorReg():
            return instruction.offset == register and instruction.reads().count(register) == 1
    return False
