"""The executable that session tests call."""

from pathlib import Path

import farcall

WORKBENCH = farcall.load(Path(__file__).with_suffix(".fasm"))


def holding(weights):
    """An executable that adds `weights` to its argument."""
    builder = farcall.Builder()
    f = builder.function("main", ["x"])
    f.ret(f.call("add", [f.params[0], f.constant(weights)]))
    return builder.build()
