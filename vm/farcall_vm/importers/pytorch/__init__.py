"""PyTorch modules as executables, through PyTorch's own ONNX exporter."""

from typing import Any

from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import NotFound


def from_torch(
    module: Any, example_args: Any, dynamic_shapes: Any = None, *, check: bool = True
) -> Executable:
    """An executable whose function `main` computes what the module does in eval mode.

    `example_args` is a tuple of the module's arguments, one tensor, or a mapping of keyword
    arguments, such as a tokenizer's result. Their shapes are fixed, except where `dynamic_shapes`
    says otherwise, as `torch.onnx.export` takes it: for instance `{"x": {0: "batch"}}`.

    With `check`, the executable and the module are run on fresh inputs, and must agree.
    """
    try:
        import onnxscript  # noqa: F401
        import torch  # noqa: F401
    except ImportError as error:
        raise NotFound(f"from_torch needs {error.name}: pip install 'farcall[torch]'") from None
    from farcall_vm.importers.pytorch.export import export

    return export(module, example_args, dynamic_shapes, check)
