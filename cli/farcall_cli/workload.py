"""What `run`, `bench` and `profile` share: a file, its function and inputs, and where to run it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
import typer

import farcall
from farcall_cli import connecting
from farcall_cli.inputs import Inputs
from farcall_vm.bytecode.executable import FuncKind
from farcall_vm.target.matching import parse_request

File: TypeAlias = Annotated[
    Path, typer.Argument(metavar="FILE", help="An .onnx, .fcx, .fasm, Relay .ro or TVM .so file.")
]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Placement:
    server: Annotated[
        str | None,
        typer.Option(
            envvar="FARCALL_SERVER",
            metavar="HOST:PORT",
            help="Without it, a private server is started.",
        ),
    ] = None
    target: Annotated[
        str | None, typer.Option(help="The device. The default is the server's first.")
    ] = None
    precision: Annotated[str, typer.Option(help="float32, bfloat16 or tf32.")] = "float32"
    shared_memory: Annotated[bool, typer.Option(help="Use it for a server on this host.")] = True
    plugin: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE", help="Packed functions for the private server."),
    ] = None
    allow_native: Annotated[
        bool, typer.Option("--allow-native", help="Let the private server run compiled libraries.")
    ] = False
    token_file: connecting.TokenFile = None
    tls: connecting.UseTls = False
    tls_ca: connecting.TlsCa = None
    client_cert: connecting.ClientCert = None
    client_key: connecting.ClientKey = None

    def open(self, **private_flags: Any) -> farcall.Session:
        if self.server is None:
            return farcall.launch(
                target=self._offered(),
                plugin=self.plugin,
                allow_native=self.allow_native,
                shared_memory=self.shared_memory,
                **private_flags,
            )
        if self.plugin or self.allow_native:
            raise farcall.InvalidArgument(
                "--plugin and --allow-native are for a private server; "
                f"give them to `farcall serve` on {self.server}"
            )
        return self._connect(self.server)

    def _offered(self) -> str | None:
        """A private server offers every GPU, and the request then chooses among them."""
        if self.target is None:
            return None
        wanted, _ = parse_request(self.target)
        return "cuda" if wanted.kind == "cuda" else str(wanted)

    def join(self, first: farcall.Session) -> farcall.Session:
        """Another session on the same server."""
        if self.server is None:
            return farcall.connect(str(first.address), first.token)
        return self._connect(self.server)

    def _connect(self, address: str) -> farcall.Session:
        access = connecting.Access(
            self.token_file, self.tls, self.tls_ca, self.client_cert, self.client_key
        )
        return farcall.connect(address, access.token, access.tls, shared_memory=self.shared_memory)


@dataclass(frozen=True)
class Job:
    """A workload, loaded and ready to call."""

    session: farcall.Session
    executable: farcall.Executable
    machine: farcall.Machine
    name: str
    inputs: list[Any]
    arguments: list[Any]  # the inputs, or their handles if the function fills them

    @property
    def may_yield(self) -> bool:
        return "vm.yield" in self.executable.function_indexes

    @property
    def fills_arguments(self) -> bool:
        """A TVM kernel writes its results into tensors that are among its arguments."""
        kernel = self.executable.kernels.get(self.name)
        if kernel is None or kernel.format != "tvm":
            return False
        from farcall_vm.engines.tvm.contents import read_contents

        return not read_contents(kernel.code.data).is_relax


@dataclass(frozen=True, kw_only=True)
class Workload:
    file: File
    function: Annotated[
        str | None, typer.Option("--function", "-f", help="The default is the file's entry.")
    ] = None
    inputs: Inputs
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds for each request.")] = None
    placement: Placement

    @contextmanager
    def start(self, **private_flags: Any) -> Iterator[Job]:
        """Files and inputs are checked first, so that a mistake costs no wait for a server."""
        executable = farcall.load(self.file)
        name = self.function or executable.entry
        if name not in executable.function_indexes:
            names = [f.name for f in executable.functions if f.kind != FuncKind.PACKED_FUNC]
            raise farcall.NotFound(
                f"{self.file} has no function {name!r}; it has {', '.join(names):.1000}"
            )
        info = executable.functions[executable.function_indexes[name]]
        arguments, made_up = self.inputs.arguments(info, executable.signatures.get(name))
        with self.placement.open(**private_flags) as session:
            job = self.load(session, executable, name, arguments)
            if made_up:
                print("Random inputs:", *made_up, sep="\n  ", file=sys.stderr)
            yield job

    def load(
        self, session: farcall.Session, executable: farcall.Executable, name: str, inputs: list[Any]
    ) -> Job:
        place = self.placement
        target = place.target
        machine = session.load(
            executable, target, precision=place.precision, progress=sys.stderr.isatty()
        )
        job = Job(session, executable, machine.options(timeout=self.timeout), name, inputs, inputs)
        if job.fills_arguments:
            stored = [session.put(x, target) if isinstance(x, np.ndarray) else x for x in inputs]
            return replace(job, arguments=stored)
        return job
