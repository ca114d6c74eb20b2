"""The Target type."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.objects.registry import Object
from farcall_vm.target.kinds import KINDS, Attribute, find_kind
from farcall_vm.target.text import format_attribute, parse_target

MAX_HOSTS = 16

_TYPE_NAMES = {str: "a string", int: "an integer", bool: "a bool", tuple: "a list of strings"}
_ARM_MICROCONTROLLERS = tuple(f"cortex-m{model}" for model in (0, 3, 4, 7, 55, 85))

_SHOWN_FLAGS = 8


class Target(Object, type_key="Target", final=True):
    """A device and how to run on it. Immutable.

    Made from TVM's string form (`"llvm -num-cores=2"`), a tag (`"nvidia/nvidia-a100"`), a dict or
    its JSON text. `host` replaces any host given inside.
    """

    __slots__ = ("_attrs", "_host", "_keys", "_kind", "_tag")

    def __init__(self, target: TargetLike, host: TargetLike | None = None) -> None:
        config = _config_of(target)
        if host is not None:
            config["host"] = host
        _check_host_chain(config)
        if "kind" not in config:
            raise InvalidArgument(f"a Target needs a 'kind': one of {', '.join(KINDS)}")
        kind = find_kind(config.pop("kind"))
        inner_host = config.pop("host", None)
        attrs: dict[str, Any] = dict(kind.defaults)
        for name, value in config.items():
            attrs[name] = _checked(name, value, kind.option_type(name))
        # Only a server knows its devices, and it fills in their attributes unasked.
        attrs.pop("from_device", None)

        self._kind = kind.name
        self._host = None if inner_host is None else Target(inner_host)
        self._tag: str = attrs.pop("tag", "")
        self._keys = _keys(attrs.pop("keys", None), kind.keys, attrs)
        self._attrs: dict[str, Attribute] = dict(sorted(attrs.items()))

    @property
    def kind(self) -> str:
        return self._kind

    @property
    def host(self) -> Target | None:
        return self._host

    @property
    def tag(self) -> str:
        return self._tag

    @property
    def keys(self) -> list[str]:
        return list(self._keys)

    @property
    def attrs(self) -> Mapping[str, Any]:
        return MappingProxyType(
            {name: list(v) if isinstance(v, tuple) else v for name, v in self._attrs.items()}
        )

    @property
    def libs(self) -> frozenset[str]:
        return frozenset(self.get_attr("libs", ()))

    @property
    def device_type(self) -> int:
        """DLPack's number for this kind of device."""
        return int(self.get_attr("target_device_type", KINDS[self._kind].device_type))

    def get_attr(self, name: str, default: Any = None) -> Any:
        return self.attrs.get(name, default)

    def export(self) -> dict[str, Any]:
        """The dict form, from which `Target` rebuilds an equal value."""
        host = {} if self._host is None else {"host": self._host.export()}
        return {"kind": self._kind, "tag": self._tag, "keys": self.keys, **self.attrs, **host}

    def debug_string(self) -> str:
        """Every field, with the host and tag that `str` leaves out."""
        host = self._host and self._host.debug_string()
        return (
            f"Target(kind={self._kind!r}, tag={self._tag!r}, keys={self.keys}, "
            f"attrs={dict(self.attrs)}, host={host})"
        )

    def summary(self) -> str:
        """Like `str`, but a long list of CPU flags is only counted."""
        if len(flags := self.get_attr("mattr", ())) <= _SHOWN_FLAGS:
            return str(self)
        return f"{Target(self.export() | {'mattr': []})} (and {len(flags)} CPU flags)"

    def __str__(self) -> str:
        options = {"keys": self._keys, **self._attrs}
        written = ((name, format_attribute(value)) for name, value in options.items())
        return " ".join([self._kind, *(f"-{name}={value}" for name, value in written if value)])

    def __repr__(self) -> str:
        if any(each and each.summary() != str(each) for each in (self, self._host)):
            return f"<Target {self.summary()}>"
        return f"Target({self.export() if self._host or self._tag else str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __reduce__(self) -> tuple[type[Target], tuple[dict[str, Any]]]:
        return Target, (self.export(),)

    def _fields(self) -> tuple[object, ...]:
        return self._kind, self._host, self._tag, self._keys, tuple(self._attrs.items())


TargetLike: TypeAlias = Target | str | Mapping[str, Any]


def _config_of(target: object) -> dict[str, Any]:
    if isinstance(target, Target):
        return target.export()
    if isinstance(target, str):
        return dict(parse_target(target))
    if isinstance(target, Mapping):
        return dict(target)
    raise InvalidArgument(f"a Target is made from a string or a dict, not {type(target).__name__}")


def _check_host_chain(config: dict[str, Any]) -> None:
    for _ in range(MAX_HOSTS + 1):
        if config.get("host") is None:
            return
        config = _config_of(config["host"])
    raise InvalidArgument(f"a Target's hosts are nested deeper than the limit of {MAX_HOSTS}")


def _checked(name: str, value: Any, option_type: type[Any]) -> Any:
    if isinstance(value, list | tuple) and option_type is tuple:
        return tuple(str(_checked(f"{name} item", item, str)) for item in value)
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is not option_type:
        raise InvalidArgument(
            f"the Target's {name} must be {_TYPE_NAMES[option_type]}, not {type(value).__name__}"
        )
    if option_type is int and not -(2**31) <= value < 2**31:
        raise InvalidArgument(f"the Target's {name} must fit in 32 bits")
    if option_type is str and re.search("[\ud800-\udfff]", value):
        raise InvalidArgument(f"the Target's {name} is not valid Unicode: {value!r}")
    if name == "num-cores" and value < 1:
        raise InvalidArgument(f"the Target's num-cores must be at least 1, not {value}")
    if name == "arch" and not re.fullmatch(r"sm_[0-9]{2,4}[a-z]?", value):
        raise InvalidArgument(f"the Target's arch must look like sm_80, not {value!r}")
    return value


def _keys(
    given: tuple[str, ...] | None, defaults: tuple[str, ...], attrs: Mapping[str, Any]
) -> tuple[str, ...]:
    is_arm = attrs.get("mtriple", "").startswith(("aarch64", "arm"))
    if "cpu" in defaults and (is_arm or attrs.get("mcpu", "").startswith(_ARM_MICROCONTROLLERS)):
        given = (*(given or ()), "arm_cpu", "cpu")
    device = (attrs["device"],) if "device" in attrs else ()
    return tuple(dict.fromkeys(device + defaults if given is None else given + device))
