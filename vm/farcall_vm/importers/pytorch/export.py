"""Exporting a module, under the names and in the order of its `forward`."""

import inspect
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.utils import _pytree as pytree

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.signature import Signature
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.importers.onnx_model import import_model
from farcall_vm.importers.pytorch.checking import check_export, keeps_state, refuse_written_state
from farcall_vm.importers.pytorch.forward import FlatForward, Output, copied
from farcall_vm.importers.pytorch.state import Snapshot, in_eval_mode


def export(module: Any, example: Any, dynamic_shapes: Any, check: bool) -> Executable:
    forward = _flat_forward(module, example, dynamic_shapes)
    with _quietly(), in_eval_mode(forward.module), torch.random.fork_rng(devices=()):
        before = Snapshot(forward.module)
        try:
            outputs = _run_example(forward)
            program = _trace_either_way(forward, before)
            refuse_written_state(forward, program.exported_program)
            executable = _import(program, forward, outputs)
            before.restore()  # Tracing leaves its own stand-ins in what the module assigns.
            if check:
                check_export(forward, program.exported_program, executable)
        finally:
            before.restore()
    return _renamed(executable, forward, outputs)


def _flat_forward(module: Any, example: Any, dynamic_shapes: Any) -> FlatForward:
    if isinstance(module, torch.export.ExportedProgram):
        return _of_program(module, example)
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgument(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise InvalidArgument("PyTorch cannot export TorchScript; pass the module it was made from")
    if any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        raise InvalidArgument(f"{type(module).__name__} has no weights yet; call it once first")
    # These wrappers hide the names.
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    args, kwargs = _arguments(module, example)
    return FlatForward(module, args, kwargs, dynamic_shapes)


def _arguments(module: Any, example: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A last mapping is keywords, as for `torch.onnx.export`, unless it fits only as itself."""
    args = example if isinstance(example, tuple | list) else (example,)
    if args and isinstance(args[-1], Mapping):
        fits = inspect.signature(module.forward).bind
        for form in (args[:-1], args[-1]), (args, {}):
            try:
                fits(*form[0], **form[1])
            except TypeError:
                continue
            return form
    return args, {}


def _of_program(program: Any, example: Any) -> FlatForward:
    """It has its own example and dynamic axes."""
    module = program.module()
    args, kwargs = program.example_inputs or _arguments(module, example)
    forward = FlatForward(module, args, kwargs, None)
    names = program.graph_signature.user_inputs
    traced = [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in names]
    tensors = [value for value in traced if isinstance(value, torch.Tensor)]
    for at, tensor in enumerate(tensors):
        free = {axis: str(n) for axis, n in enumerate(tensor.shape) if not str(n).isdecimal()}
        forward.inputs[at] = forward.inputs[at]._replace(axes=free)
    return forward


class _Traced(torch.nn.Module):  # type: ignore[misc]
    """What the exporter sees: flat tensors in and out, in an order that it cannot change."""

    def __init__(self, forward: FlatForward) -> None:
        super().__init__()
        self.module, self._flat = forward.module, forward
        self.training = False

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        return [output.tensor for output in self._flat(inputs) if output.tensor is not None]


def _run_example(forward: FlatForward) -> list[Output]:
    try:
        with torch.no_grad():
            return forward(copied(item.example for item in forward.inputs))
    except InvalidArgument:
        raise
    except Exception as error:
        raise InvalidExecutable(f"{forward.name} fails on its example: {error!s:.1000}") from error


def _trace_either_way(forward: FlatForward, before: Snapshot) -> Any:
    """PyTorch picks kernels by whether gradients are on, and can export only some of them."""
    before.restore()
    with suppress(InvalidExecutable), torch.enable_grad():
        return _trace(forward)
    before.restore()
    with torch.no_grad():
        return _trace(forward)


def _trace(forward: FlatForward) -> Any:
    axes: list[Any] = [
        item.axes if item.axes or type(item.example) is int else {} for item in forward.inputs
    ]
    try:
        return torch.onnx.export(
            _Traced(forward),
            (copied(item.example for item in forward.inputs),),
            dynamic_shapes=(axes,) if any(pytree.tree_leaves(axes)) else None,
            dynamo=True,
            verbose=False,
        )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n\n")[0]
        if written := re.match(r"Constant module\.(\S+) is mutated", cause):
            raise keeps_state(forward, [written[1]]) from error
        for at, item in enumerate(forward.inputs):
            cause = cause.replace(f"L['inputs'][{at}]", item.name)
            cause = cause.replace(f"inputs['inputs'][{at}]", item.name)
        raise InvalidExecutable(f"PyTorch cannot export {forward.name}: {cause:.1000}") from error


def _import(program: Any, forward: FlatForward, outputs: Sequence[Output]) -> Executable:
    # Stack traces would put this machine's paths in the executable, and so in its digest.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    # A file lets the weights pass 2 GiB. They stay mapped after it is removed.
    with tempfile.TemporaryDirectory(prefix="farcall-", ignore_cleanup_errors=True) as folder:
        program.save(Path(folder) / "model.onnx", external_data=True)
        model = onnx.load(Path(folder) / "model.onnx", load_external_data=False)
        for at, output in enumerate(outputs):
            if output.tensor is None:
                _insert_none(model.graph, at)
        _require_scalars(model.graph, [item.name for item in forward.inputs])
        return import_model(model, Path(folder))


def _require_scalars(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """An engine lets any shape into a scalar input, but the trace holds for one number only."""
    for value, name in zip(graph.input, names, strict=False):
        if not value.type.tensor_type.shape.dim:
            inner, value.name = value.name, f"scalar {name}"
            shape = onnx.helper.make_tensor(f"shape of {name}", onnx.TensorProto.INT64, [0], [])
            reshape = onnx.helper.make_node(
                "Reshape", [value.name, shape.name], [inner], value.name
            )
            graph.initializer.append(shape)
            graph.node.insert(0, reshape)


def _insert_none(graph: onnx.GraphProto, position: int) -> None:
    name, held = f"none.{position}", onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    graph.node.append(onnx.helper.make_node("Optional", [], [name], type=held))
    optional = onnx.helper.make_optional_type_proto(held)
    graph.output.insert(position, onnx.helper.make_value_info(name, optional))


def _renamed(executable: Executable, forward: FlatForward, outputs: list[Output]) -> Executable:
    """Engines go by position, so these names may be ones that the graph uses for other values."""
    exported = executable.signatures["main"]
    if (len(exported.inputs), len(exported.outputs)) != (len(forward.inputs), len(outputs)):
        raise InvalidExecutable(f"PyTorch's export of {forward.name} lost an input or an output")
    names = [item.name for item in forward.inputs]
    inputs = [replace(spec, name=name) for spec, name in zip(exported.inputs, names, strict=True)]
    taken, results = {output.name for output in outputs}, []
    for at, (spec, output) in enumerate(zip(exported.outputs, outputs, strict=True)):
        unnamed = f"output{at}" if spec.name in taken else spec.name
        results.append(replace(spec, name=output.name or unnamed))
    builder = Builder()
    signature = Signature(tuple(inputs), tuple(results))
    builder.add_kernel("main", executable.kernels["main"], names, signature)
    return builder.build()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of optional packages that are absent."""
    loggers = map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))
    levels = {logger: logger.level for logger in loggers}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            # Its advice on state is for programs that keep it, and the check has the last word.
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            # Inputs that share an axis name it alike, as they should.
            warnings.filterwarnings("ignore", r"# The axis name: (\S+) will not .* axis: \1\.")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
