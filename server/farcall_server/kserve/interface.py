"""A model's inputs and outputs by name."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from farcall_protos.v1 import executable_pb2
from farcall_protos.v1.session_pb2 import Loaded
from farcall_vm.bytecode.signature import NO_DEFAULT, ValueSpec
from farcall_vm.dtypes import dtype_name
from farcall_vm.errors import ExecutionError, NotFound
from farcall_vm.formats.messages import signature_from_proto
from farcall_vm.objects.values import ShapeTuple


@dataclass(frozen=True, eq=False)
class Interface:
    """What a model's default entry takes and gives, with a name for each."""

    entry: str
    inputs: dict[str, ValueSpec]
    optional: frozenset[str]  # the inputs that may be left out
    outputs: dict[str, ValueSpec]
    is_declared: bool  # Otherwise the outputs are only what its code shows.
    yields: bool

    @classmethod
    def of(cls, loaded: Loaded) -> Self:
        entry = next((each for each in loaded.functions if each.info.name == loaded.entry), None)
        if entry is None:
            raise NotFound(f"the model lacks its default entry, {loaded.entry!r}")
        found = signature_from_proto(
            executable_pb2.Signature(inputs=entry.signature.inputs, outputs=loaded.entry_outputs)
        )
        inputs = found.inputs or tuple(map(ValueSpec, entry.info.param_names))
        return cls(
            loaded.entry,
            # A default may be large, and only the worker needs it.
            {
                spec.name: replace(
                    spec,
                    optional=spec.optional or spec.default is None,
                    default=NO_DEFAULT,
                    any_rank=spec.shape == (),  # The worker knows whether a scalar is meant.
                )
                for spec in inputs
            },
            frozenset(spec.name for spec in inputs if spec.has_default),
            {spec.name or f"output{at}": spec for at, spec in enumerate(found.outputs)},
            bool(entry.signature.outputs),
            loaded.entry_yields,
        )

    def name_outputs(self, result: Any) -> dict[str, Any]:
        """The outputs in a returned or yielded value."""
        specs = self.outputs
        is_tuple = isinstance(result, tuple) and not isinstance(result, ShapeTuple)
        has_keys = isinstance(result, dict) and all(isinstance(key, str) for key in result)
        if not self.is_declared:
            if has_keys:
                return dict(result)
            return {f"output{at}": v for at, v in enumerate(result if is_tuple else (result,))}
        if is_tuple and len(result) == len(specs):
            outputs = dict(zip(specs, result, strict=True))
        elif has_keys and result.keys() == specs.keys() and not self._gives_a_map():
            outputs = {name: result[name] for name in specs}
        elif len(specs) == 1:
            outputs = dict.fromkeys(specs, result)
        else:
            count = len(result) if is_tuple else 1
            came = f"the keys {', '.join(result):.500}" if has_keys else count
            raise ExecutionError(
                f"{self.entry} declares the outputs {', '.join(specs):.500}, but gave {came}"
            )
        for name, value in outputs.items():
            dtype = specs[name].dtype
            if (
                dtype is not None
                and isinstance(value, np.ndarray | np.generic)
                and value.dtype != dtype
            ):
                raise ExecutionError(
                    f"{self.entry} declares output {name!r} as {specs[name].type_text}, "
                    f"but gave {dtype_name(value.dtype)}"
                )
        return outputs

    def _gives_a_map(self) -> bool:
        return [spec.kind for spec in self.outputs.values()] == ["map"]
