"""With this folder on PYTHONPATH, CuPy is imported over an emulated CUDA, in any process."""

import importlib.machinery
import os
import sys

# Its kernels are compiled by g++, which a confined worker cannot run.
os.environ.setdefault("FARCALL_SANDBOX", "off")


class _BeforeCupy:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "cupy" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                from emulated_cuda import libraries, runtime

                runtime.install()
                execute(module)
                libraries.install()

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _BeforeCupy)
