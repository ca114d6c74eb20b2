"""The .fasm text form of executables. docs/executables.md gives its grammar."""

from farcall_vm.formats.fasm.parser import assemble
from farcall_vm.formats.fasm.printer import render

__all__ = ["assemble", "render"]
