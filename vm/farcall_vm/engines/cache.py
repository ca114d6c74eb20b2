"""Prepared kernels on disk: one folder each, whole or absent, checked at every use."""

import hashlib
import json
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
from farcall_vm.errors import Error
from farcall_vm.target.detect import this_cpu

T = TypeVar("T")

FORMAT_VERSION = 1
# A smaller graph is prepared about as fast as it is read back.
MIN_GRAPH_BYTES = 256 * 1024

_CHECKSUM = "checksum"


def cached(
    graph: CheckedGraph,
    options: EngineOptions,
    engine: Sequence[object],
    build: Callable[[Path | None], T],
    restore: Callable[[Path], T],
) -> T:
    """Restore a prepared kernel from its folder, or else build it and keep what `build` writes.

    `engine` is the engine's name and version, and any setting that changes what it writes.
    """
    if options.cache_dir is None or graph.size < MIN_GRAPH_BYTES:
        return build(None)
    key = json.dumps([FORMAT_VERSION, engine, options.precision, this_cpu(), graph.digests])
    entry = options.cache_dir / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError, Error):
        if (entry / _CHECKSUM).read_bytes() == _checksum(entry):
            os.utime(entry)  # The store evicts the entries least recently used.
            return restore(entry)
    shutil.rmtree(entry, ignore_errors=True)
    try:
        return _build_entry(entry, build)
    except (OSError, Error):
        # A full disk must not fail the load, and a fault of the model's own shows again here.
        return build(None)


def _build_entry(entry: Path, build: Callable[[Path], T]) -> T:
    entry.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=entry.parent))
    try:
        prepared = build(draft)
        with suppress(OSError):  # Another worker may have finished the same entry first.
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
