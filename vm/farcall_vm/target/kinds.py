"""The kinds of Target, with the attributes that each takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from farcall_vm.errors import InvalidArgument

Attribute: TypeAlias = str | int | bool | tuple[str, ...]

# DLPack's device types.
CPU = 1
CUDA = 2


@dataclass(frozen=True)
class Kind:
    name: str
    device_type: int
    device_class: str  # as "module:name", imported when such a device is first opened
    keys: tuple[str, ...]
    own_options: Mapping[str, type]
    defaults: Mapping[str, Attribute] = field(default_factory=dict)

    def option_type(self, name: str) -> type:
        options = {**_COMMON_OPTIONS, **self.own_options}
        if name not in options:
            raise InvalidArgument(
                f"{self.name} Targets have no attribute {name!r}; "
                f"they take {', '.join(sorted(options))}"
            )
        return options[name]


def _typed(option_type: type, names: str) -> dict[str, type]:
    return dict.fromkeys(names.split(), option_type)


_COMMON_OPTIONS = {
    **_typed(str, "tag device model host"),
    **_typed(tuple, "keys libs"),
    **_typed(int, "target_device_type from_device"),
}
_LLVM_OPTIONS = {
    **_typed(str, "mcpu mtriple mfloat-abi mabi jit"),
    **_typed(tuple, "mattr cl-opt"),
    **_typed(int, "num-cores opt-level"),
    **_typed(bool, "fast-math fast-math-nnan fast-math-ninf fast-math-nsz"),
    **_typed(bool, "fast-math-arcp fast-math-contract fast-math-reassoc"),
}
_C_OPTIONS = {
    **_typed(str, "mcpu march"),
    **_typed(int, "workspace-byte-alignment constants-byte-alignment"),
}
_CUDA_OPTIONS = {
    **_typed(str, "mcpu arch"),
    **_typed(int, "max_num_threads thread_warp_size max_threads_per_block"),
    **_typed(int, "max_shared_memory_per_block registers_per_block l2_cache_size_bytes"),
}
_CUDA_DEFAULTS = {"max_num_threads": 1024, "thread_warp_size": 32}

_CPU_DEVICE = "farcall_vm.devices.cpu:CpuDevice"
_CUDA_DEVICE = "farcall_vm.devices.cuda:CudaDevice"

KINDS = {
    "llvm": Kind("llvm", CPU, _CPU_DEVICE, ("cpu",), _LLVM_OPTIONS),
    "c": Kind("c", CPU, _CPU_DEVICE, ("cpu",), _C_OPTIONS),
    "cuda": Kind("cuda", CUDA, _CUDA_DEVICE, ("cuda", "gpu"), _CUDA_OPTIONS, _CUDA_DEFAULTS),
}


def find_kind(name: object) -> Kind:
    if not isinstance(name, str) or name not in KINDS:
        raise InvalidArgument(
            f"{name!r} is not a kind of Target or a known tag; the kinds are {', '.join(KINDS)}"
        )
    return KINDS[name]
