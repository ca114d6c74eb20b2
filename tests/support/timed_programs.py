"""Programs that sleep, so that the least time they can take is known."""

import farcall

SLEEPER = farcall.assemble("""
packed test.sleep
packed test.count
packed test.hoard
packed vm.yield
packed op.sub
const one = 1
const zero = 0

function main(seconds)
    Invoke test.sleep, [r0] -> r1
    Ret r1

function twice(seconds)
    Invoke main, [r0] -> r1
    Invoke main, [r0] -> r1
    Ret r1

function recurse(depth, seconds)
    LoadConst zero, d0 -> r2
    If r0, r2, bottom, deeper
bottom:
    Invoke test.sleep, [r1] -> r2
    Ret r2
deeper:
    LoadConst one, d0 -> r2
    Invoke op.sub, [r0, r2] -> r2
    Invoke recurse, [r2, r1] -> r2
    Ret r2

function yielding(seconds)
    Invoke vm.yield, [r0] -> r1
    Invoke test.sleep, [r0] -> r1
    Ret r1
""")
