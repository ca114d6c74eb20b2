"""Turns IR into machine code for this processor. llvmlite is imported only then."""

import functools
import importlib.util
import weakref
from typing import Any


@functools.cache
def is_available() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


@functools.cache
def binding() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


class MachineCode:
    """A compiled module. Its memory is freed with this object."""

    def __init__(self, text: str) -> None:
        llvm = binding()
        # A context keeps every constant that it has seen, so each module has its own.
        context = llvm.create_context()
        module = llvm.parse_assembly(text, context)
        module.triple = llvm.get_process_triple()
        target = llvm.Target.from_triple(module.triple).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
        )
        module.data_layout = str(target.target_data)
        module.verify()
        with llvm.create_pipeline_tuning_options(speed_level=2) as options:
            options.loop_vectorization = options.slp_vectorization = True
            builder = llvm.create_pass_builder(target, options)
            with builder, builder.getModulePassManager() as passes:
                passes.run(module, builder)
        self._engine = llvm.create_mcjit_compiler(module, target)
        self._engine.finalize_object()
        # At exit, a thread may still be running the code.
        weakref.finalize(self, _close, self._engine, context).atexit = False

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


def _close(engine: Any, context: Any) -> None:
    engine.close()
    context.close()
