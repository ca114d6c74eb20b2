"""Run, time and serve tensor programs on another machine, as if the call were local.

The names listed here, and those in `farcall.aio`, are the public interface.
"""

from farcall import aio
from farcall.balancing import Replicas, replicas
from farcall.functions import Function, Machine, Model
from farcall.launcher import launch
from farcall.measurements import Profile, Timings
from farcall.models import ModelInfo
from farcall.pool.pool import Pool
from farcall.remote_values import RemoteClosure, RemoteTensor, RemoteTuple, RemoteValue
from farcall.session import Session, connect, local
from farcall.transport.channels import TLS
from farcall.tuning import meta_schedule_runner
from farcall.waiters import Future, Stream
from farcall_vm import __version__
from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import Executable, VirtualDevice
from farcall_vm.bytecode.instructions import Instruction
from farcall_vm.errors import (
    Cancelled,
    Error,
    ExecutionError,
    InvalidArgument,
    InvalidExecutable,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Timeout,
    Unavailable,
)
from farcall_vm.formats.fasm import assemble
from farcall_vm.importers.padded import padded
from farcall_vm.importers.pytorch import from_torch
from farcall_vm.kernels.registry import packed, register_func
from farcall_vm.loading import load
from farcall_vm.objects.values import ADT, ShapeTuple
from farcall_vm.script.decorator import script
from farcall_vm.target.target import Target

__all__ = [
    "ADT",
    "TLS",
    "Builder",
    "Cancelled",
    "Error",
    "Executable",
    "ExecutionError",
    "Function",
    "Future",
    "Instruction",
    "InvalidArgument",
    "InvalidExecutable",
    "Machine",
    "Model",
    "ModelInfo",
    "NotFound",
    "PermissionDenied",
    "Pool",
    "Profile",
    "RemoteClosure",
    "RemoteTensor",
    "RemoteTuple",
    "RemoteValue",
    "Replicas",
    "ResourceExhausted",
    "Session",
    "ShapeTuple",
    "Stream",
    "Target",
    "Timeout",
    "Timings",
    "Unavailable",
    "VirtualDevice",
    "__version__",
    "aio",
    "assemble",
    "connect",
    "from_torch",
    "launch",
    "load",
    "local",
    "meta_schedule_runner",
    "packed",
    "padded",
    "register_func",
    "replicas",
    "script",
]
