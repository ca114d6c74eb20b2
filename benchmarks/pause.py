"""A plugin that stands for an accelerator: it takes time, but none of the host's cores."""

import time

import farcall

farcall.register_func("benchmarks.pause", time.sleep, override=True)
