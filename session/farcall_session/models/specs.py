"""The rules for a model's name and options, the same on a server and in a local session."""

import re
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import TypeVar

from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_protos.v1.session_pb2 import ModelName
from farcall_session.layouts import Named
from farcall_vm.errors import InvalidArgument, NotFound

MAX_DELAY = 60.0
PAD_INSIDE = "a linked model's padding is declared with farcall.padded"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_PAD_KINDS = ("boolean", "integer", "real", "text", "binary")


T = TypeVar("T")


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def check_name(name: str) -> str:
    if not is_name(name):
        raise InvalidArgument(
            "a model's name is up to 128 ASCII letters, digits, '_', '-' and '.', "
            f"beginning with a letter or a digit, not {name!r:.200}"
        )
    return name


def check_spec(spec: ModelSpec) -> None:
    check_name(spec.name)
    if not spec.HasField("batching"):
        return
    batching = spec.batching
    if not batching.max_batch:
        raise InvalidArgument("max_delay, pad, independent and batch_inside need max_batch")
    if not 0 <= batching.max_delay <= MAX_DELAY:
        raise InvalidArgument(f"max_delay is 0 to {MAX_DELAY:g} seconds, not {batching.max_delay}")
    if batching.inside and batching.pad:
        raise InvalidArgument(f"batch_inside takes no pad: {PAD_INSIDE}")
    if len({padding.input for padding in batching.pad}) < len(batching.pad):
        raise InvalidArgument("an input can be padded along only one axis")
    for padding in batching.pad:
        if padding.axis == 0:
            raise InvalidArgument(f"{padding.input!r:.200} cannot be padded along its rows, axis 0")
        if padding.value.WhichOneof("kind") not in _PAD_KINDS:
            raise InvalidArgument(
                f"{padding.input!r:.200} must be padded with a number or a string"
            )


def find_version(
    served: Mapping[str, T],
    wanted: ModelName | Named,
    number_of: Callable[[T], int] = attrgetter("number"),
) -> T:
    version = served.get(wanted.name)
    if version is None:
        names = ", ".join(sorted(served)) or "none"
        raise NotFound(f"there is no model {check_name(wanted.name)!r}; published: {names:.1000}")
    if wanted.version and wanted.version != (number := number_of(version)):
        raise NotFound(f"the model {wanted.name!r} is at version {number}, not {wanted.version}")
    return version
