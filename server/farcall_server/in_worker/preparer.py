"""A preparer process: makes one entry for the cache of prepared kernels, and ends."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from farcall_server.in_worker.front import Front
from farcall_vm import engines
from farcall_vm.engines.recipes import Recipe
from farcall_vm.errors import Error


def prepare_entry(descriptor: int, scratch: Path) -> NoReturn:
    front = Front(descriptor)
    recipe = Recipe.decode(next(front.answers))
    with suppress(Error, MemoryError):  # The worker meets the same fault, and reports it.
        engines.follow(recipe, front.map_blobs(recipe.digests), scratch)
    os._exit(0)
