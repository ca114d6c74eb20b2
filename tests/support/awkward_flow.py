"""Valid programs of about `size` instructions whose control flow is hard on a dataflow analysis."""

import random

from farcall_vm.building.builder import Builder


def _main():
    builder = Builder()
    return builder, builder.function("main", ["x"])


def backward_chain(size):
    """Each block jumps to the one before it, and reads what the last one wrote."""
    builder, f = _main()
    labels = [f.label() for _ in range(size // 2)]
    registers = [f.register() for _ in labels] + [0]
    f.goto(labels[-1])
    for index, label in enumerate(labels):
        f.place(label)
        f.move(registers[index + 1], dst=registers[index])
        if index:
            f.goto(labels[index - 1])
        else:
            f.ret(registers[0])
    return builder.build()


def wide_and_long(size):
    """Every register stays live across every branch, and is killed at the end."""
    builder, f = _main()
    registers = []
    for _ in range(size // 4):
        registers.append(f.move(0))
        f.branch(0, 0, None, None)
    for register in registers:
        f.move(register, dst=0)
        f.kill(register)
    f.ret(0)
    return builder.build()


def nested_loops(size):
    """Each loop's head writes a register that its foot reads."""
    builder, f = _main()
    heads = []
    for _ in range(size // 3):
        f.place(label := f.label())
        heads.append((label, f.move(0)))
        f.branch(0, 0, None, None)
    for label, register in reversed(heads):
        f.branch(register, 0, None, label)
    f.ret(0)
    return builder.build()


def ladder(size):
    """Each rung leads up and down, and reads a register of its own."""
    builder, f = _main()
    registers = [f.move(0) for _ in range(size // 2)]
    below = None
    for register in registers:
        f.place(label := f.label())
        f.branch(register, 0, None, below)
        below = label
    f.ret(0)
    return builder.build()


def tangle(size):
    """Jumps at random, so that loops have many ways in."""
    builder, f = _main()
    registers = [f.move(0) for _ in range(size // 2)]
    labels = [f.label() for _ in registers]
    choose = random.Random(0).choice
    for register, label in zip(registers, labels, strict=True):
        f.place(label)
        other = choose(labels)
        f.branch(register, 0, None, None if other is label else other)
    f.ret(0)
    return builder.build()


def diamonds_in_a_loop(size):
    """Both arms of each branch write a register, which is read and killed after they join."""
    builder, f = _main()
    f.place(top := f.label())
    for _ in range(size // 6):
        other, join, register = f.label(), f.label(), f.register()
        f.branch(0, 0, None, other)
        f.move(0, dst=register)
        f.goto(join)
        f.place(other)
        f.move(0, dst=register)
        f.place(join)
        f.move(register, dst=0)
        f.kill(register)
    f.branch(0, 0, None, top)
    f.ret(0)
    return builder.build()


def ladder_in_a_loop(size):
    """A ladder whose registers are all killed before a loop writes them again."""
    builder, f = _main()
    f.place(top := f.label())
    registers = [f.move(0) for _ in range(size // 3)]
    below = None
    for register in registers:
        f.place(label := f.label())
        f.branch(register, 0, None, below)
        below = label
    f.kill(*registers)
    f.branch(0, 0, None, top)
    f.ret(0)
    return builder.build()


SHAPES = [
    backward_chain,
    wide_and_long,
    nested_loops,
    ladder,
    tangle,
    diamonds_in_a_loop,
    ladder_in_a_loop,
]
