"""Which calls can share a batch, and their arguments joined into one call's."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from farcall_protos.v1.models_pb2 import Batching
from farcall_protos.v1.values_pb2 import Values
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.signature import ValueSpec, bind, convert_data
from farcall_vm.devices.access import frozen
from farcall_vm.dtypes import STRING, Array, DType
from farcall_vm.engines.graphs.padding import Pad
from farcall_vm.errors import InvalidArgument
from farcall_vm.objects.nested import is_array
from farcall_vm.wire.values import decode_values

_SMALLEST_BUCKET = 16
# Calls are compared by the bytes of the tensors that they share, which must be cheap.
_LARGEST_SHARED = 4096
_SCALARS = (bool, int, float, complex, str, bytes, type(None))


class Part(NamedTuple):
    """One call. Those with equal keys can be joined."""

    args: list[Any]
    key: Hashable
    setting: Hashable  # the key without the sizes of the arguments that have rows
    rows: int
    stacked: tuple[int, ...]  # the positions of the arguments that have rows
    lengths: tuple[int, ...]  # of those among them that are padded
    size: int  # of those with rows, in bytes


def bucket(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, 256 and so on."""
    step = max(_SMALLEST_BUCKET, 1 << max((length - 1).bit_length() - 2, 0))
    return -(-length // step) * step


def may_have_rows(spec: ValueSpec) -> bool:
    if spec.shape is None:
        return spec.kind in ("any", "tensor")
    return spec.kind == "tensor" and bool(spec.shape) and not isinstance(spec.shape[0], int)


class Joiner:
    """The joining of calls into one batch, and the splitting of its result.

    Arguments without rows, such as numbers, are passed once, so the calls must agree on them.
    """

    xp: ModuleType = np  # of the device where the arguments lie

    def __init__(
        self, executable: Executable, function: str, pad: Sequence[Batching.Padding] = ()
    ) -> None:
        if function not in executable.function_indexes:
            raise InvalidArgument("batching is for the default entry, and the executable has none")
        self.info = executable.functions[executable.function_indexes[function]]
        if self.info.num_args < 0:
            raise InvalidArgument(f"{self.info.name} cannot be batched: its inputs are not known")
        self.signature = executable.signatures.get(self.info.name)
        names = self.info.param_names or [""] * self.info.num_args
        self.inputs = self.signature.inputs if self.signature else tuple(map(ValueSpec, names))
        self.pads = dict(map(self._resolve, pad))  # by position
        self._may_have_rows = list(map(may_have_rows, self.inputs))
        self._singles = [range(at, at + 1) for at in range(len(self.inputs))]

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Part | None:
        """None for a call that has to run alone."""
        return self.part_of(bind(self.info, self.signature, args, kwargs))

    def part_of(self, args: list[Any], runs: Iterable[range] | None = None) -> Part | None:
        """Each of the `runs` holds positions of arrays that are alike, and are padded alike."""
        key: list[object] = []
        lengths: list[int] = []
        stacked: list[int] = []
        rows, sizes, size = set(), [], 0
        for run in runs or self._singles:
            value = args[position := run.start]
            if value is self.inputs[position].default:
                key.append(None)
            elif type(value) is not np.ndarray and not is_array(value):
                if isinstance(value, _SCALARS):
                    key.append(repr(value))  # which tells 1 from 1.0, and 0.0 from -0.0
                elif isinstance(value, np.generic):
                    key.append((value.tobytes(), value.dtype))
                else:
                    return None
            elif value.ndim and self._may_have_rows[position]:
                shape = list(value.shape)
                if position in self.pads:
                    axis = self.pads[position].axis
                    if abs(axis) >= value.ndim:
                        return None
                    lengths += [shape[axis]] * len(run)
                    shape[axis] = self._bucket(shape[axis])
                rows.add(shape[0])
                stacked += run
                size += value.nbytes * len(run)
                # A string tensor holds either text or bytes.
                element = type(value.flat[0]) if value.dtype.hasobject and value.size else None
                key.append((position, value.dtype, element, value.ndim))
                sizes += shape[1:]
            elif value.nbytes <= _LARGEST_SHARED and value.dtype != STRING:
                key.append((value.tobytes(), value.dtype, value.shape))
            else:
                return None
        if len(rows) != 1 or 0 in rows:
            return None
        setting = tuple(key)
        return Part(args, (setting, *sizes), setting, rows.pop(), (*stacked,), (*lengths,), size)

    def join(self, parts: Sequence[Part], kept: Mapping[int, Array]) -> list[Any]:
        """Padding goes only as far as the longest of the parts, which the function is to accept.

        `kept` has, by position, the arguments that are joined already.
        """
        args = list(parts[0].args)
        for position in parts[0].stacked:
            if (joined := kept.get(position)) is None:
                arrays, pad = [part.args[position] for part in parts], self.pads.get(position)
                joined = frozen(_pad(self.xp, arrays, pad) if pad else self.xp.concatenate(arrays))
            args[position] = joined
        return args

    def is_all_padding(self, part: Part) -> bool:
        """Whether its padded inputs hold nothing else, so that more of it could not show."""
        return all(
            (part.args[at] == _filler(pad.value, part.args[at].dtype)).all()
            for at, pad in self.pads.items()
            if at in part.stacked
        )

    def _bucket(self, length: int) -> int:
        return bucket(length)

    def _resolve(self, padding: Batching.Padding) -> tuple[int, Pad]:
        names = [spec.name for spec in self.inputs]
        if not padding.input or padding.input not in names:
            raise InvalidArgument(
                f"pad names {padding.input!r:.200}, but {self.info.name} takes ({', '.join(names)})"
            )
        spec, axis = self.inputs[position := names.index(padding.input)], padding.axis
        if not may_have_rows(spec) or (
            spec.shape and (abs(axis) >= len(spec.shape) or isinstance(spec.shape[axis], int))
        ):
            raise InvalidArgument(f"cannot pad {spec} along axis {axis}: its size must be free")
        (value,) = decode_values(Values(table=[padding.value]))
        try:
            convert_data(value, spec.dtype)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"cannot pad {spec} with {value!r:.80}: {error}") from None
        return position, Pad(axis, value)


def _filler(value: Any, dtype: DType) -> Any:
    return _converted(value, dtype, repr(value))


@lru_cache
def _converted(value: Any, dtype: DType, text: str) -> Any:
    """The text tells equal values apart, as 0.0 from -0.0."""
    return convert_data(value, dtype)[()]


def _pad(xp: ModuleType, arrays: list[Array], pad: Pad) -> Array:
    shape, dtype = list(arrays[0].shape), arrays[0].dtype
    axis, value = pad.axis % len(shape), _filler(pad.value, dtype)
    longest = max(array.shape[axis] for array in arrays)
    shape[0], shape[axis] = sum(map(len, arrays)), longest
    joined: Array = xp.empty(shape, dtype)
    start, between = 0, (slice(None),) * (axis - 1)
    for array in arrays:
        rows, edge = slice(start, start + len(array)), array.shape[axis]
        own, rest = slice(edge), slice(edge, None)
        if pad.side == "left":
            own, rest = slice(longest - edge, None), slice(longest - edge)
        joined[rows, *between, own], joined[rows, *between, rest] = array, value
        start = rows.stop
    return joined
