"""The caller's side of records: describing its classes, and making their instances again.

Only a class that this process has itself described is ever instantiated. No name that arrives is
imported or looked up.
"""

import abc
import builtins
import collections
import collections.abc
import contextlib
import dataclasses
import functools
import hashlib
import linecache
import numbers
import sys
import types
import typing
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.objects.records import RecordType, items_of, new_type

_NEUTRAL_BASES = (object, tuple, abc.ABC, typing.Generic, types.SimpleNamespace)
_HOOKS = "getattr getattribute setattr delattr new del get set array array_ufunc array_function"
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
STANDARD_ERRORS: frozenset[type] = frozenset(
    kind
    for kind in [*vars(builtins).values(), *vars(np.exceptions).values(), np.linalg.LinAlgError]
    if isinstance(kind, type) and issubclass(kind, BaseException)
)
STANDARD_ABCS: list[type] = [
    *(numbers.Number, numbers.Complex, numbers.Real, numbers.Rational, numbers.Integral),
    *(vars(collections.abc)[name] for name in ("Sequence", "Mapping", "Set", "MutableMapping")),
]

_described: weakref.WeakKeyDictionary[type, RecordType] = weakref.WeakKeyDictionary()
_keys: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_by_text: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def is_user_class(value: object) -> bool:
    """Whether it is a class whose instances could be records. `describe` says if they can."""
    if not isinstance(value, type):
        return False
    if value is types.SimpleNamespace or issubclass(value, BaseException):
        return True
    package = value.__module__.partition(".")[0]
    is_ours = package in ("numpy", "ml_dtypes", "farcall") or package.startswith("farcall_")
    # A class that is made by a call, or in a namespace with no name, may claim such a module.
    is_standard = package in sys.stdlib_module_names and (
        hasattr(sys.modules.get(value.__module__), value.__name__)
        or value.__flags__ & _IMMUTABLE_TYPE
    )
    return bool(value.__flags__ & _HEAP_TYPE) and not (
        is_ours or is_standard or hasattr(value, "__dlpack__")
    )


def has_virtual_subclasses(cls: type) -> bool:
    """Whether `isinstance` may say yes for an object whose class does not derive from it."""
    if not isinstance(cls, abc.ABCMeta):
        return False
    registered = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    has_hook = any("__subclasshook__" in vars(base) for base in cls.__mro__[:-1])
    return has_hook or bool(registered) or any(map(has_virtual_subclasses, cls.__subclasses__()))


def error_members(cls: type) -> set[str]:
    """What Python gives an exception beside `args`, such as `errno`. A record has none of it."""
    bases = STANDARD_ERRORS.intersection(cls.__mro__)
    return {name for base in bases for name in vars(base) if name[0] != "_"} - {"args"}


def key_of(cls: type) -> str:
    """A class's name, and for a user's a digest of its code, which a notebook may change."""
    name = f"{cls.__module__}.{cls.__qualname__}"
    if cls in STANDARD_ERRORS or name.startswith("numpy.") or not cls.__flags__ & _HEAP_TYPE:
        return name
    if cls not in _keys:
        texts = [repr(_field_names(cls)), *map(_constant_text, own_members(cls).values())]
        for member in (member for base in cls.__mro__ for member in vars(base).values()):
            texts += _source_lines(member)
        _keys[cls] = f"{name}#{hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]}"
    return _keys[cls]


def _constant_text(value: object) -> str:
    """Empty for what may change, or print its address."""
    if type(value) is tuple:
        return repr([*map(_constant_text, value)])
    if isinstance(value := getattr(value, "__func__", value), types.FunctionType | np.ufunc):
        return value.__name__
    return repr(value) if isinstance(value, int | float | complex | str | np.generic | None) else ""


def _source_lines(member: object) -> Iterator[str]:
    """With the constants that it closes over, which tell apart the classes of one factory."""
    if isinstance(member, property | functools.cached_property):
        for part in ("fget", "fset", "func"):
            yield from _source_lines(getattr(member, part, None))
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType) and is_written(function):
        code = function.__code__
        last = max((line or 0 for _, line, _, _ in code.co_positions()), default=0)
        yield from linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                yield _constant_text(cell.cell_contents)


def is_written(member: object) -> bool:
    """Whether a class's attribute is its author's, and not made by namedtuple or dataclass."""
    function = getattr(member, "__func__", member)
    if not isinstance(function, types.FunctionType):
        return not isinstance(member, types.MemberDescriptorType | _FIELD_GETTER)
    function = getattr(function, "__wrapped__", function)
    code = getattr(function, "__code__", None)
    made_by = getattr(function, "__globals__", {}).get("__name__", "")
    return not (
        made_by in ("collections", "dataclasses", "typing")
        or made_by.startswith("namedtuple_")
        or (code and code.co_filename == "<string>" and "__create_fn__" in code.co_qualname)
    )


_namedtuple: Any = collections.namedtuple
_FIELD_GETTER = type(vars(_namedtuple("_", "a"))["a"])


def own_members(cls: type) -> dict[str, Any]:
    """What its author gave the class and its bases, apart from the fields."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base not in _NEUTRAL_BASES and base not in STANDARD_ERRORS:
            members |= vars(base)
    fields = _field_names(cls)
    return {
        name: member
        for name, member in members.items()
        if name not in (*fields, "_abc_impl", "_fields", "_field_defaults", "_is_protocol")
        and is_written(member)
        and (not name.startswith("__") or hasattr(member, "__get__"))
        and name not in ("__dict__", "__weakref__")
    }


def _field_names(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ()


def describe(cls: type) -> RecordType:
    """Raises InvalidArgument for a class whose instances are more than their fields."""
    if cls not in _described:
        _described[cls] = _describe(cls)
    _by_text[_described[cls].text] = cls
    return _described[cls]


def is_plain(cls: type) -> bool:
    try:
        return is_user_class(cls) and bool(describe(cls))
    except InvalidArgument:
        return False


def _describe(cls: type) -> RecordType:
    members, fields = own_members(cls), _field_names(cls)
    if problem := _problem(cls, members):
        raise InvalidArgument(f"the class {cls.__name__} {problem}, so it is not plain data")
    written = [base for base in cls.__mro__ if base not in _NEUTRAL_BASES]
    flags = {
        "tuple": issubclass(cls, tuple),
        "error": issubclass(cls, BaseException),
        "slots": not cls.__dictoffset__,
        "unhashable": cls.__hash__ is None,
    }
    parts: dict[str, Any] = {"fields": fields or _slots(cls)}
    if dataclasses.is_dataclass(cls):
        options, all_fields = cls.__dataclass_params__, dataclasses.fields(cls)  # type: ignore[attr-defined]
        flags |= {"dataclass": True, "frozen": options.frozen}
        flags["open"] = options.frozen and "__dataclass_params__" not in vars(cls)
        flags["eq"] = cls.__eq__ is not object.__eq__
        flags["hash"] = cls.__hash__ not in (None, object.__hash__)
        has_code = not {"__init__", "__post_init__"}.isdisjoint(members)
        flags["constructed"] = has_code or not all(field.init for field in all_fields)
        compared, ordered = (_fields_for(cls, name, "compare") for name in ("__eq__", "__lt__"))
        parts["compared"] = compared if flags["eq"] else ordered
        if any("__lt__" in vars(base) for base in written):
            flags["order"] = ordered == parts["compared"] and "__lt__" not in members
            if not (
                flags["order"] or "__lt__" in members
            ):  # A record compares one list of fields, so it will refuse.
                members |= dict.fromkeys(["__lt__", "__le__", "__gt__", "__ge__"])
        parts["scopes"] = cls.__qualname__.split(".")[:-1]
        parts["shown"] = _fields_for(cls, "__repr__", "repr")
    properties = [f"{name}=" for name, member in members.items() if isinstance(member, property)]
    inherited = ["__eq__", "__repr__"] * issubclass(cls, types.SimpleNamespace)
    registered = [each for each in STANDARD_ABCS if issubclass(cls, each) and not flags["tuple"]]
    return new_type(
        cls.__name__,
        lineage=[
            *map(key_of, written or [cls]),
            *(f"{each.__module__}.{each.__name__}" for each in registered),
        ],
        traits=[trait for trait, holds in flags.items() if holds],
        defines=sorted({*members, *properties, *inherited, *error_members(cls)}),
        **parts,
    )


def _fields_for(cls: type, method: str, option: str) -> list[str]:
    """An inherited method knows only the fields of the dataclass that it was made for."""
    owner = next(base for base in cls.__mro__ if method in vars(base))
    fields = dataclasses.fields(owner if dataclasses.is_dataclass(owner) else cls)
    return [field.name for field in fields if getattr(field, option)]


def _problem(cls: type, members: Mapping[str, Any]) -> str | None:
    if type(cls) not in (type, abc.ABCMeta):
        return f"has the metaclass {type(cls).__name__}"
    for base in cls.__mro__:
        if not (base in _NEUTRAL_BASES or is_user_class(base)):
            return f"derives from {base.__name__}"
    if issubclass(cls, tuple) and not hasattr(cls, "_fields"):
        return "derives from tuple, and is no namedtuple"
    for name in ("__iter__", "__reversed__", "__contains__", "__bool__", "__len__", "__eq__"):
        if getattr(cls, name, ...) is None:
            return f"sets {name} to None"
    hooks = (f"__{hook}__" for hook in _HOOKS.split())
    allowed = "__new__" if issubclass(cls, tuple) else ""  # It can be passed, though not made.
    return next((f"defines {hook}" for hook in hooks if hook in members and hook != allowed), None)


def _slots(cls: type) -> list[str]:
    written = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = (item for base in written for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def fields_of(instance: Any) -> dict[str, Any]:
    """For an instance that is no tuple."""
    declared = describe(type(instance)).fields
    fields = {name: getattr(instance, name) for name in declared if hasattr(instance, name)}
    if isinstance(instance, BaseException):
        fields["args"] = instance.args
    fields |= getattr(instance, "__dict__", {})
    fields.pop("__orig_class__", None)
    return fields


def _class_for(kind: RecordType) -> type:
    return _by_text.get(kind.text) or _stand_in(kind)


@functools.lru_cache(maxsize=512)
def _stand_in(kind: RecordType) -> type:
    """A class with only the fields, for one that this process has not met."""
    known = {key_of(each): each for each in STANDARD_ERRORS}
    if kind.lineage[0] in known:
        return known[kind.lineage[0]]
    base: Any = next((known[key] for key in kind.lineage if key in known), types.SimpleNamespace)
    if "tuple" in kind.traits:
        name = kind.name if kind.name.isidentifier() else "Row"
        base = _namedtuple(name, kind.fields, rename=True)
    made = type(kind.name, (base,), {"__module__": "__main__"})
    _described[made] = kind
    return made


def new_tuple(kind: RecordType, items: tuple[Any, ...]) -> tuple[Any, ...]:
    try:
        return tuple.__new__(_class_for(kind), items_of(items))
    except (TypeError, ValueError):
        raise InvalidArgument(f"{kind.text!r:.80} does not describe a namedtuple") from None


def blank_instance(kind: RecordType) -> Any:
    cls: Any = _class_for(kind)
    return cls.__new__(cls)


def fill_instance(instance: Any, fields: Mapping[str, Any]) -> Any:
    """None of the class's own code runs."""
    slots = {*_slots(type(instance))}
    slots |= error_members(type(instance)) - {"add_note", "with_traceback"}
    for name, value in fields.items():
        if name.startswith("__") and name.endswith("__"):
            raise InvalidArgument(f"a field cannot be named {name!r:.80}")
        if name in slots or (name == "args" and isinstance(instance, BaseException)):
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
    return instance
