"""Native code for regions of verified bytecode, through LLVM.

`flat` lays a region out as steps. `specialiser` follows them for the dtypes and shapes at hand,
with the `rules` for each kernel, and leaves elementwise results lazy until `fusion` needs them in
memory. `versions` compiles that, and `crossing` and `running` take values in and out.
"""

from farcall_vm.native import llvm


def preload() -> None:
    """Load LLVM, starting no thread, so that forked workers share it."""
    if llvm.is_available():
        from farcall_vm.native.runtime import routine_address

        routine_address("serve")
