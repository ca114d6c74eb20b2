"""The engine against the plain interpreter, on random programs with arbitrary jumps."""

import random

import numpy as np
import pytest

from farcall_vm import engines
from farcall_vm.building.builder import Builder
from farcall_vm.bytecode import instructions as op
from farcall_vm.context import CallContext
from farcall_vm.errors import ExecutionError
from farcall_vm.machine.translation import control, dataflow
from tests.support.machines import INT64, DirectAdd, declare_direct_add, emit, load, storage, tensor
from tests.support.reference_vm import Interpreter, Trap

FUNCTIONS = ["main", "second", "third", "leaf"]


class RandomFunction:
    """Takes (fuel, tensor) and gives a tensor. Calls and backward jumps burn fuel."""

    def __init__(self, builder, name, rng):
        self.rng, self.is_leaf = rng, name == "leaf"
        self.f = f = builder.function(name, ["fuel", "x"])
        self.fuel = 0
        self.direct_add = builder.resolve("test.direct_add")
        self.tensors = [1, f.constant(np.arange(4) * 7), tensor(f), tensor(f)]
        self.writable = self.tensors[2:]
        self.spare = [f.register() for _ in range(3)]
        labels = [f.label() for _ in range(rng.randint(1, 9))]
        self.exit = f.label()
        for position, label in enumerate(labels):
            f.place(label)
            for _ in range(rng.randint(0, 4)):
                rng.choice([self.chain, self.chain, self.pack, self.reshape, self.call])()
            self.jump(labels[: position + 1], [*labels[position + 1 :], self.exit])
        f.place(self.exit)
        f.ret(self.mix(self.tensors))

    def pick(self):
        return self.rng.choice(self.tensors)

    def dst(self):
        return self.rng.choice([None, self.rng.choice(self.spare)])

    def mix(self, registers):
        total = registers[0]
        for register in registers[1:]:
            total = self.f.call("test.add", [self.f.call("test.add", [total, total]), register])
        return total

    def keep(self, register):
        if self.rng.random() < 0.5:
            self.f.move(register, dst=self.rng.choice(self.tensors[:2]))
        else:
            kernel = self.rng.choice(["test.ufunc_xor", self.direct_add])
            self.f.fill(kernel, [register, self.pick()], [self.rng.choice(self.writable)])

    def chain(self):
        """Temporaries that may overlap, be read unwritten, outlive a call or not fit."""
        f, rng = self.f, self.rng
        memory, live = storage(f, 64), [self.pick()]
        for _ in range(rng.randint(1, 5)):
            if rng.random() < 0.3:
                offset = rng.choices([0, 8, 32, 40], [50, 50, 50, 1])[0]
                out = tensor(f, within=memory, offset=offset, dst=self.dst())
            else:
                out = tensor(f, dst=self.dst())
            live.append(out)
            if rng.random() < 0.15:
                self.call()
            kernels = ["test.ufunc_add", "test.ufunc_xor", self.direct_add, "test.plugin_add"]
            f.fill(rng.choices(kernels, [3, 3, 5, 1])[0], [rng.choice(live), self.pick()], [out])
        self.keep(live[-1])
        f.kill(*(register for register in [memory, *live[1:]] if rng.random() < 0.5))

    def pack(self):
        f, rng = self.f, self.rng
        adt = f.adt([self.pick(), self.pick()], tag=rng.choice([0, 1, -5]), dst=self.dst())
        f.fill("test.plugin_add", [adt], [rng.choice(self.writable)])
        skip = f.label()
        f.branch(emit(f, op.GetTag, adt), f.integer(rng.choice([0, 1])), skip, None)
        self.keep(f.field(adt, rng.choices([0, 1, 2], [80, 80, 1])[0]))
        f.place(skip)

    def reshape(self):
        f, source = self.f, self.pick()
        shape = emit(f, op.ShapeOf, source)
        memory = emit(f, op.AllocStorage, None, 0, INT64, 0, (2, 2))
        out = emit(f, op.AllocTensorReg, memory, f.constant(np.array(0)), shape, INT64)
        count = f.integer(3, dst=self.dst())
        f.fill("test.ufunc_add", [count, count], [count])
        f.fill("test.ufunc_add", [emit(f, op.DeviceCopy, source, 0, 0), count], [out])
        square = emit(f, op.ReshapeTensor, out, f.constant(np.array([2, 2])))
        self.keep(emit(f, op.ReshapeTensor, square, shape))

    def burn(self, when_empty):
        f = self.f
        f.call("test.sub", [self.fuel, f.constant(1)], dst=self.fuel)
        empty = f.call("test.lt", [self.fuel, f.constant(0)])
        f.branch(empty, f.constant(True), when_empty, None)

    def call(self):
        f, rng = self.f, self.rng
        if self.is_leaf:
            return
        if rng.random() < 0.2:
            f.call("vm.yield", [self.pick()])
            return
        callee, fuel = "leaf", self.fuel
        if rng.random() < 0.5:
            self.burn(self.exit)
            callee, fuel = rng.choice(FUNCTIONS), f.call("test.sub", [fuel, f.constant(2)])
        if rng.random() < 0.3:
            self.keep(f.invoke_closure(f.closure(callee, [fuel]), [self.pick()]))
        else:
            self.keep(f.invoke(callee, [fuel, self.pick()]))

    def jump(self, behind, ahead):
        f, rng = self.f, self.rng
        parity = f.call("test.mod", [self.pick(), f.constant(2)])
        choice = rng.random()
        if choice < 0.4:
            self.burn(rng.choice(ahead))
            f.branch(parity, f.integer(1, dst=self.dst()), rng.choice(behind), rng.choice(ahead))
        elif choice < 0.8:
            f.branch(f.constant(0), parity, rng.choice(ahead), None)
        elif choice < 0.9:
            f.goto(rng.choice(ahead))
        elif choice < 0.91:
            f.emit(op.Fatal())


def outcome(stream):
    yielded = []
    try:
        while True:
            yielded.append(next(stream))
    except StopIteration as finished:
        return yielded, finished.value
    except ExecutionError as error:
        return yielded, error


@pytest.mark.parametrize("style", ["whole", "in pieces", "flat", "profiled"])
def test_the_engine_agrees_with_the_interpreter(style, monkeypatch):
    monkeypatch.setattr(engines, "prepare", DirectAdd)
    if style == "in pieces":
        monkeypatch.setattr(dataflow, "PIECE_SIZE", 37)
    if style == "flat":
        monkeypatch.setattr(control, "_MAX_NESTING", 1)
    opcodes, traps = set(), []
    for seed in range(25):
        rng, builder = random.Random(f"{style} {seed}"), Builder()
        declare_direct_add(builder)
        for name in FUNCTIONS:
            RandomFunction(builder, name, rng)
        machine = load(builder)
        for start in range(3):
            args = [6, np.arange(4) * 3 + start]
            context = CallContext([].append if style == "profiled" else None)
            yielded, result = outcome(machine.start("main", args, {}, context))
            interpreter = Interpreter(machine.executable)
            try:
                expected = interpreter.call(machine.executable.function_indexes["main"], args)
            except Trap as trap:
                traps.append(trap)
                assert str(result).startswith(str(trap)), seed
            else:
                np.testing.assert_array_equal(result, expected, str(seed), strict=True)
            np.testing.assert_array_equal(yielded, interpreter.yielded, str(seed))
            opcodes |= interpreter.opcodes_run
    assert opcodes | {op.Fatal.op} == set(op.OPCODES)
    assert 0 < len(traps) < 40
