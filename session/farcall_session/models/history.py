"""Which versions of a model are kept, the same on a server and in a local session.

A history lists them in the order in which they were last served, so it ends with the served one.
"""

import time
from collections.abc import Sequence
from typing import TypeAlias

from farcall_protos.v1.models_pb2 import KeptVersion, ModelSpec
from farcall_protos.v1.values_pb2 import Values
from farcall_vm.errors import NotFound
from farcall_vm.target.messages import target_from_proto
from farcall_vm.wire.values import decode_values

History: TypeAlias = Sequence[KeptVersion]

KEEP_VERSIONS = 3


def after_publishing(history: History, spec: ModelSpec, most: int) -> list[KeptVersion]:
    """The highest number is dropped only for a higher one, so no number is used twice."""
    new = KeptVersion(version=1, spec=spec, published=time.time())
    if history:
        new.version, new.replaced = max(v.version for v in history) + 1, history[-1].version
    return [*history, new][-most:]


def after_rolling_back(history: History, wanted: KeptVersion) -> list[KeptVersion]:
    if wanted not in history:
        raise NotFound(f"version {wanted.version} was dropped while it loaded")
    return [*(kept for kept in history if kept != wanted), wanted]


def find_kept(history: History, number: int) -> KeptVersion:
    """With 0, the version that the served one replaced, or else the next lower that is kept."""
    served, by_number = history[-1], {kept.version: kept for kept in history}
    if not number:
        lower = max((each for each in by_number if each < served.version), default=0)
        number = served.replaced if served.replaced in by_number else lower
    if number not in by_number:
        wanted = f"version {number}" if number else f"version before {served.version}"
        kept = ", ".join(map(str, sorted(by_number)))
        raise NotFound(f"the model {served.spec.name!r} has no {wanted}; it keeps {kept}")
    return by_number[number]


def digests_of(spec: ModelSpec) -> set[str]:
    return {spec.executable.digest, *spec.executable.blobs}


def needed_by(history: History) -> set[str]:
    return {digest for kept in history for digest in digests_of(kept.spec)}


def in_order(history: History) -> list[KeptVersion]:
    return sorted(history, key=lambda kept: kept.version)


def changed_options(old: ModelSpec, new: ModelSpec) -> list[str]:
    before, after = options_of(old), options_of(new)
    return [f"{key}: {before[key]} -> {after[key]}" for key in after if before[key] != after[key]]


def options_of(spec: ModelSpec) -> dict[str, object]:
    """As they would be passed to `publish`."""
    batching = spec.batching
    targets = [
        str(target_from_proto(each.target)) if each.HasField("target") else each.text or None
        for each in spec.executable.targets
    ]
    pad = {p.input: (p.axis, *decode_values(Values(table=[p.value]))) for p in batching.pad}
    return {
        "target": targets if len(targets) > 1 else next(iter(targets), None),
        "precision": spec.executable.precision or "float32",
        "max_batch": batching.max_batch or None,
        "max_delay": batching.max_delay or 0,
        "pad": pad or None,
        "independent": batching.independent,
        "batch_inside": batching.inside,
    }
