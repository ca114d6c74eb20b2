"""Turns IR into machine code for this processor. llvmlite is imported only then."""

import functools
import importlib.util
import itertools
import weakref
from typing import Any

_libraries = itertools.count()


@functools.cache
def is_available() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


@functools.cache
def _tools() -> tuple[Any, Any, Any]:
    """llvmlite, a code generator and a linker. llvmlite lets one thread at a time use them."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    return llvm, target, llvm.create_lljit_compiler(target)


def _object_file(text: str) -> bytes:
    llvm, target, _ = _tools()
    # A context keeps every constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        with llvm.create_pipeline_tuning_options(speed_level=2) as options:
            options.loop_vectorization = options.slp_vectorization = True
            with llvm.create_pass_builder(target, options) as builder:
                passes = builder.getModulePassManager()
                passes.run(module, builder)
                # llvmlite's own `close` finds an empty method first, and leaks some 100 kB.
                llvm.newpassmanagers.NewPassManager._dispose(passes)
                passes.detach()
        return bytes(target.emit_object(module))


class MachineCode:
    """A compiled module, with the `addresses` of its `exports`. It is freed with this object."""

    def __init__(self, text: str, *exports: str) -> None:
        llvm, _, linker = _tools()
        builder = llvm.JITLibraryBuilder().add_object_img(_object_file(text)).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        library = builder.link(linker, f"library{next(_libraries)}")
        self.addresses: dict[str, int] = {name: library[name] for name in exports}
        # At exit, a thread may still be running the code.
        weakref.finalize(self, library.close).atexit = False
