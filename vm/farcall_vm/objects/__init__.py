"""Runtime values and their type registry."""

from farcall_vm.objects.registry import Object, is_instance, type_key
from farcall_vm.objects.values import ADT, Closure, NDArray, ShapeTuple, Storage, String

__all__ = [
    "ADT",
    "Closure",
    "NDArray",
    "Object",
    "ShapeTuple",
    "Storage",
    "String",
    "is_instance",
    "type_key",
]
