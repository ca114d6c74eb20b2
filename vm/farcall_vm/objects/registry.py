"""The base of runtime values, and the table that numbers their types as TVM does."""

import hashlib
import threading
from dataclasses import dataclass
from typing import Any, ClassVar

from farcall_vm.errors import InvalidArgument, NotFound

ROOT_KEY = "runtime.Object"
DYNAMIC = 12  # asks for any free index, and is also the first such index


@dataclass
class TypeInfo:
    """A type owns the indices from `index` to `index + child_slots`, both included."""

    key: str
    index: int
    parent: "TypeInfo | None"
    child_slots: int = 0
    can_overflow: bool = True
    final: bool = False
    slots_taken: int = 0

    @property
    def key_hash(self) -> int:
        """A 64-bit hash of the key, the same in every process."""
        return int.from_bytes(hashlib.sha256(self.key.encode()).digest()[:8], "little")

    def includes(self, other: "TypeInfo") -> bool:
        """Whether `other` is this type or a descendant."""
        if self.index <= other.index <= self.index + self.child_slots:
            return True
        ancestor = other.parent
        while ancestor is not None and ancestor.index > self.index:
            ancestor = ancestor.parent
        return ancestor is self


class TypeRegistry:
    """Dynamic indices follow the order of registration, so only keys may leave the process."""

    def __init__(self) -> None:
        self.root = TypeInfo(ROOT_KEY, 0, None)
        self._by_key = {ROOT_KEY: self.root}
        self._by_index = {0: self.root}
        self._end = DYNAMIC
        self._lock = threading.Lock()

    def register(
        self,
        key: str,
        parent: str = ROOT_KEY,
        *,
        index: int = DYNAMIC,
        child_slots: int = 0,
        can_overflow: bool = True,
        final: bool = False,
    ) -> TypeInfo:
        """Add a type. A key that is already there keeps its entry."""
        with self._lock:
            if key in self._by_key:
                return self._by_key[key]
            base = self.by_key(parent)
            if base.final:
                raise InvalidArgument(f"{key} cannot derive from {parent}, which is final")
            if child_slots < 0:
                raise InvalidArgument(f"{key} asks for {child_slots} child slots")
            if index == DYNAMIC:
                index = self._reserve(key, base, child_slots + 1)
            else:
                self._check_static(key, base, index)
                child_slots = 0  # the indices after a static one belong to other types
            info = TypeInfo(
                key, index, base, child_slots, can_overflow and base.can_overflow, final
            )
            self._by_key[key] = self._by_index[index] = info
            return info

    def by_key(self, key: str) -> TypeInfo:
        if key not in self._by_key:
            raise NotFound(f"no type has the key {key!r}")
        return self._by_key[key]

    def by_index(self, index: int) -> TypeInfo:
        if index not in self._by_index:
            raise NotFound(f"no type has the index {index}")
        return self._by_index[index]

    def _check_static(self, key: str, base: TypeInfo, index: int) -> None:
        if index in self._by_index:
            raise InvalidArgument(
                f"{key} wants index {index}, which {self._by_index[index].key} has"
            )
        if not base.index < index < DYNAMIC:
            raise InvalidArgument(
                f"{key} wants index {index}, but a static index lies above its parent's "
                f"({base.index}) and below {DYNAMIC}"
            )

    def _reserve(self, key: str, base: TypeInfo, count: int) -> int:
        if base.slots_taken + count <= base.child_slots:
            base.slots_taken += count
            return base.index + base.slots_taken - count + 1
        if not base.can_overflow:
            raise InvalidArgument(
                f"{key} does not fit in the {base.child_slots} child slots of {base.key}, "
                "which forbids overflow"
            )
        self._end += count
        return self._end - count


TYPES = TypeRegistry()
_NATIVE: dict[type, TypeInfo] = {}


class Object:
    """The base of runtime values: `class Target(Object, type_key="Target", final=True)`.

    Other keywords are those of `TypeRegistry.register`, and `natives`: the Python classes whose
    instances have this type without a wrapper. A subclass with no key has its parent's type.
    """

    __slots__ = ()
    type_info: ClassVar[TypeInfo] = TYPES.root

    def __init_subclass__(
        cls, type_key: str | None = None, natives: tuple[type, ...] = (), **options: Any
    ) -> None:
        super().__init_subclass__()
        if type_key is not None:
            cls.type_info = TYPES.register(type_key, cls.type_info.key, **options)
        for native in natives:
            cls.adopt(native)

    @classmethod
    def adopt(cls, native: type) -> None:
        """Give this type to every instance of a class that cannot derive from Object."""
        _NATIVE[native] = cls.type_info

    @property
    def type_key(self) -> str:
        return self.type_info.key

    @property
    def type_index(self) -> int:
        return self.type_info.index

    def is_instance(self, wanted: "type[Object]") -> bool:
        return wanted.type_info.includes(self.type_info)

    @staticmethod
    def type_key_to_index(key: str) -> int:
        return TYPES.by_key(key).index

    @staticmethod
    def type_index_to_key(index: int) -> str:
        return TYPES.by_index(index).key


def type_of(value: object) -> TypeInfo:
    """The type of any register value. Opaque values, such as a kernel's state, have the root's."""
    if isinstance(value, Object):
        return value.type_info
    for native in type(value).__mro__:
        if native in _NATIVE:
            return _NATIVE[native]
    return TYPES.root


def type_key(value: object) -> str:
    return type_of(value).key


def is_instance(value: object, wanted: type[Object]) -> bool:
    return wanted.type_info.includes(type_of(value))
