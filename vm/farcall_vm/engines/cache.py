"""Prepared kernels on disk: one folder each, whole or absent, checked at every use."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import xxhash

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.engines.base import EngineOptions
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.recipes import MAX_GROWTH, MAX_SIZE, Recipe
from farcall_vm.errors import Error, ResourceExhausted
from farcall_vm.target.detect import this_cpu

T = TypeVar("T")

# A smaller graph is prepared about as fast as it is read back.
MIN_GRAPH_BYTES = 256 * 1024

_CHECKSUM = "checksum"


class CacheEntry:
    """The place of one graph, as one engine prepares it on this processor.

    `engine` is the engine's name and version, and any setting that changes what it writes.
    """

    def __init__(self, graph: CheckedGraph, options: EngineOptions, engine: Sequence[object]):
        self._folder = None
        self._max_size = MAX_GROWTH * graph.size
        self._borrow = options.borrow
        if options.cache_dir is not None and graph.size >= MIN_GRAPH_BYTES:
            inputs = len(graph.signature.inputs)
            recipe = Recipe(list(engine), options.precision, this_cpu(), inputs, graph.digests)
            self._recipe = recipe.encode()
            if len(self._recipe) <= MAX_SIZE:
                self._folder = options.cache_dir / recipe.key

    def read(self, restore: Callable[[Path], T], *, anew: bool = False) -> T | None:
        if folder := self._folder:
            try:
                if self._borrow is not None:
                    self._borrow(self._recipe, anew)
                if (folder / _CHECKSUM).read_bytes() == _checksum(folder):
                    if self._borrow is None:
                        os.utime(folder)  # The store evicts the entries least recently used.
                    return restore(folder)
            except (OSError, Error) as error:
                # Want of memory is no sign of damage, and other workers may be using the entry.
                if isinstance(error, ResourceExhausted):
                    raise
                if getattr(error, "errno", None) == errno.ENOMEM:
                    raise ResourceExhausted(f"cannot map a prepared kernel: {error}") from None
        return None

    def read_or_build(self, restore: Callable[[Path], T], build: Callable[[Path | None], T]) -> T:
        """Restore the prepared kernel, or else build it and keep what `build` writes."""
        if (restored := self.read(restore)) is not None:
            return restored
        if self._borrow is not None:
            if (restored := self.read(restore, anew=True)) is not None:
                return restored
        elif folder := self._folder:
            shutil.rmtree(folder, ignore_errors=True)
            # A full disk must not fail the load, and a fault of the model's own shows again below.
            with suppress(OSError, Error):
                return _build_entry(folder, build, self._max_size)
        return build(None)


def _build_entry(entry: Path, build: Callable[[Path], T], max_size: int) -> T:
    entry.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=entry.parent))
    try:
        prepared = build(draft)
        with suppress(OSError):  # Another worker may have finished the same entry first.
            if sum(path.stat().st_size for path in draft.iterdir()) <= max_size:
                (draft / _CHECKSUM).write_bytes(_checksum(draft))
                draft.rename(entry)
        return prepared
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _checksum(folder: Path) -> bytes:
    """Guards against damage, not forgery. SHA-256 would cost as much as preparing again."""
    files = (path for path in sorted(folder.iterdir()) if path.name != _CHECKSUM)
    lines = (f"{xxhash.xxh3_128_hexdigest(Blob.map_file(p).data)} {p.name}\n" for p in files)
    return "".join(lines).encode()
