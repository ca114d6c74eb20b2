"""Programs for the pool's tests."""

from pathlib import Path

import farcall

PLUGIN = str(Path(__file__).parents[1] / "pool" / "probe_plugin.py")
ONE_CORE = "llvm -num-cores=1"

# `nap` gives its value, a number that tells servers apart, and when it began and ended.
PROBES = farcall.assemble("""
packed probe.nap
packed probe.crash_on
packed probe.stamp
packed add
function main(x, y)
    Invoke add, [r0, r1] -> r2
    Ret r2
function nap(value, seconds)
    Invoke probe.nap, [r0, r1] -> r2
    Ret r2
function stamp(size)
    Invoke probe.stamp, [r0] -> r1
    Ret r1
function crash_on(value, fatal)
    Invoke probe.crash_on, [r0, r1] -> r2
    Ret r2
""")


def server_of(session):
    return session.load(PROBES)["nap"](0, 0)[1]
