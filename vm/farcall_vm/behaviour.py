"""Gives `Executable`, which is only data, the methods that need the formats and the machine."""

from farcall_vm.bytecode.executable import Behaviour
from farcall_vm.formats.fasm.printer import render
from farcall_vm.formats.fcx import read_fcx, write_fcx
from farcall_vm.formats.messages import restore_executable, store_executable
from farcall_vm.loading import save
from farcall_vm.local import run_locally

Behaviour(
    run=run_locally,
    store=store_executable,
    restore=restore_executable,
    to_bytes=write_fcx,
    from_bytes=read_fcx,
    save=save,
    render=render,
).install()
