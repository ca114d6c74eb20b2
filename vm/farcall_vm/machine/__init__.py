"""The virtual machine: verified bytecode, translated once and run on devices."""

from farcall_vm.machine.virtual_machine import VirtualMachine

__all__ = ["VirtualMachine"]
