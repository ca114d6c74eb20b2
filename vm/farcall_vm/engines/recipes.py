"""What an entry in the cache of prepared kernels is made from, and so is named by."""

import hashlib
import json
from typing import Any, NamedTuple

FORMAT_VERSION = 2
# Folding constants can blow a small graph up, and it must not fill the disk in that way.
MAX_GROWTH = 16
MAX_SIZE = 1 << 20


class Recipe(NamedTuple):
    """All that decides an entry's content."""

    engine: list[Any]  # its name and version, and any setting that changes what it writes
    precision: str
    cpu: dict[str, Any]
    inputs: int
    digests: list[str]  # of the graph, and then of its weights
    version: int = FORMAT_VERSION

    @property
    def key(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Recipe":
        if len(data) > MAX_SIZE:
            raise ValueError(f"a recipe has at most {MAX_SIZE:,} bytes")
        return cls(*json.loads(data))
