"""PyTorch modules as executables, through PyTorch's own ONNX exporter."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import InvalidArgument, InvalidExecutable, NotFound


def from_torch(module: Any, example_args: Any, dynamic_shapes: Any = None) -> Executable:
    """An executable whose function `main` computes what the module does in eval mode.

    `example_args` is a tuple of the module's arguments, one tensor, or a dict of keyword arguments.
    Their shapes are fixed, except where `dynamic_shapes` says otherwise, as `torch.onnx.export`
    takes it: for instance `{"x": {0: "batch"}}`.
    """
    try:
        import onnxscript  # noqa: F401
        import torch
    except ImportError as error:
        raise NotFound(f"from_torch needs {error.name}: pip install 'farcall[torch]'") from None
    from farcall_vm.importers.onnx_model import import_onnx

    if not isinstance(module, torch.nn.Module | torch.export.ExportedProgram):
        raise InvalidArgument(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    args, kwargs = ((), example_args) if isinstance(example_args, dict) else (example_args, {})
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    with _quietly(), _in_eval_mode(module):
        try:
            program = torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                verbose=False,
            )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n\n")[0]
            raise InvalidExecutable(
                f"PyTorch cannot export {type(module).__name__}: {cause:.1000}"
            ) from error
    _drop_debug_notes(program.model)
    _name_outputs(program)
    # A file lets the weights pass 2 GiB. They stay mapped after it is removed.
    with tempfile.TemporaryDirectory(prefix="farcall-", ignore_cleanup_errors=True) as folder:
        program.save(Path(folder) / "model.onnx", external_data=True)
        return import_onnx(Path(folder) / "model.onnx")


def _drop_debug_notes(model: Any) -> None:
    """Stack traces would put this machine's paths in the executable, and so in its digest."""
    for node in model.graph.all_nodes():
        node.metadata_props.clear()


def _name_outputs(program: Any) -> None:
    """Where the module returns a dict of tensors, its keys replace the exporter's own names."""
    graph, layout = program.model.graph, program.exported_program.call_spec.out_spec
    keys = layout.context
    if not (issubclass(layout.type or object, Mapping) and isinstance(keys, list)):
        return
    taken = {
        value.name for node in graph.all_nodes() for value in (*node.inputs, *node.outputs) if value
    }
    taken |= {value.name for value in graph.inputs}
    if len(keys) == layout.num_leaves == len(graph.outputs):
        for key, output in zip(keys, graph.outputs, strict=True):
            if isinstance(key, str) and key and key not in taken and output.producer():
                output.name = key


@contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    training = [part for part in getattr(module, "modules", tuple)() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of optional packages that are absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
