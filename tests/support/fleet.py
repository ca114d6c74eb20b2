"""A program for replicas, and ways to see which of them ran it."""

import farcall

PROGRAM = farcall.assemble("""
packed add
packed test.pid
packed test.sleep
packed test.signal
const one = float32[] (1)

function main(x)
    signature (x: float32[n])
    LoadConst one, d0 -> r1
    Invoke add, [r0, r1] -> r2
    Ret r2

function closure(x)
    AllocClosure main, [r0] -> r1
    Ret r1
""")


def warm_workers(server):
    return [entry for entry in server.status().sessions if entry.transport == "stateless"]


def workers_reached(vm, calls=12):
    return {vm["test.pid"]() for _ in range(calls)}
