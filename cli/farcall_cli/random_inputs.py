"""Inputs made up from a signature, with sizes and values that real models accept."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from farcall_vm.bytecode.signature import Dimension, ValueSpec
from farcall_vm.dtypes import STRING, Array, DType
from farcall_vm.errors import InvalidArgument, ResourceExhausted

# By a word in a dimension's name. With no past, a decoder's other lengths agree with each other.
_USUAL_SIZES = {"past": 0, "channel": 3, "height": 224, "width": 224}
_SUM = re.compile(r"\s*\+\s*")


class InputMaker:
    """`sizes` holds the named dimensions, and `shapes` whole shapes by input name."""

    def __init__(
        self, sizes: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]], seed: int
    ) -> None:
        self._asked = sizes
        self._sizes = dict(sizes)
        self._shapes = shapes
        self._random = np.random.default_rng(seed)

    def learn(self, spec: ValueSpec, shape: Sequence[int]) -> None:
        """Makes later inputs agree with one that has this shape.

        Models use one name, such as "?" or "None", for sizes that differ, and engines allow it.
        """
        for dimension, size in zip(spec.shape or (), shape, strict=False):
            if not isinstance(dimension, str) or dimension == "?":
                continue
            if self._asked.get(dimension, size) != size:
                raise InvalidArgument(
                    f"{dimension} is {self._asked[dimension]}, but {size} in input {spec.name!r}"
                )
            self._sizes.setdefault(dimension, size)

    def make(self, spec: ValueSpec) -> Any:
        shape = self._shapes.get(spec.name)
        if shape is None and spec.shape is not None:
            shape = tuple(map(self._size, spec.shape))
        if shape is None or spec.kind == "map":
            other = "" if spec.kind == "map" else f", or a shape with --shape {spec.name}=2,3"
            raise InvalidArgument(
                f"cannot make up input {spec.name!r}, whose type is {spec.type_text}; "
                f"give it with --input {spec.name}=FILE.npy{other}"
            )
        dtype = np.dtype("float32") if spec.dtype is None else spec.dtype
        try:
            tensor = np.asarray(self._values(spec.name.lower(), dtype, shape), dtype, order="C")
        except (MemoryError, ValueError, OverflowError) as error:
            raise ResourceExhausted(
                f"cannot make input {spec.name!r} of shape {list(shape)}: {error}"
            ) from None
        return [tensor] if spec.kind == "sequence" else tensor

    def _size(self, dimension: Dimension) -> int:
        if not isinstance(dimension, str):
            return 1 if dimension is None else dimension
        if dimension in self._sizes:
            return self._sizes[dimension]
        if len(terms := terms_of(dimension)) > 1:
            return sum(self._size(int(term) if term.isdecimal() else term) for term in terms)
        return next((size for word, size in _USUAL_SIZES.items() if word in dimension.lower()), 1)

    def _values(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        if dtype == STRING:
            return self._random.choice(["far", "call"], shape).astype(STRING)
        whole = dtype.name.startswith(("int", "uint", "bool"))
        if name.startswith("use_cache"):
            return np.zeros(shape, dtype)
        if "mask" in name or (whole and not shape):
            return np.ones(shape, dtype)
        if whole and "position" in name:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if whole:  # Indexes into any table with two rows, such as BERT's token types.
            return self._random.integers(0, 2, shape, np.int8)
        return self._random.random(shape, np.float32)


def terms_of(dimension: str) -> list[str]:
    """Exporters write dimensions such as `past_length + 1`."""
    return _SUM.split(dimension)
