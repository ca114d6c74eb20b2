"""What `run`, `bench` and `profile` share: a program, its inputs, and where it runs."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
import typer

import farcall
from farcall.callees import signatures_of
from farcall.models import load_copy
from farcall_cli import connecting
from farcall_cli.inputs import Inputs
from farcall_cli.published import look_up, names_a_model, needing_a_server
from farcall_vm.bytecode.executable import FuncKind, VMFuncInfo
from farcall_vm.bytecode.signature import Signature, ValueSpec
from farcall_vm.formats.messages import info_from_proto
from farcall_vm.target.matching import parse_request

_YIELD = "vm.yield"

File: TypeAlias = Annotated[
    Path,
    typer.Argument(
        metavar="FILE", help="An .onnx, .fcx, .fasm, tokenizer.json, Relay .ro or TVM .so file."
    ),
]
FileOrName: TypeAlias = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="An .onnx, .fcx, .fasm, .json, .ro or .so file, or a published model's name.",
    ),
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
        if self.server is None and first.address != connecting.DEFAULT_SERVER:  # a private one
            return farcall.connect(str(first.address), first.token)
        return self._connect(str(first.address))

    def _connect(self, address: str) -> farcall.Session:
        access = connecting.Access(
            self.token_file, self.tls, self.tls_ca, self.client_cert, self.client_key
        )
        return farcall.connect(address, access.token, access.tls, shared_memory=self.shared_memory)


@dataclass(frozen=True)
class Job:
    """A workload, ready to call."""

    session: farcall.Session
    name: str
    function: farcall.Function
    machine: Callable[[], farcall.Machine]  # Of a published model, this loads a private copy.
    again: Callable[[farcall.Session], "Job"]  # the same, in another session
    arguments: list[Any]  # the inputs, or their handles if the function fills them
    may_yield: bool
    fills_arguments: bool = False


@dataclass(frozen=True, kw_only=True)
class Workload:
    file: FileOrName
    function: Annotated[
        str | None, typer.Option("--function", "-f", help="The default is the file's entry.")
    ] = None
    inputs: Inputs
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds for each request.")] = None
    placement: Placement

    @contextmanager
    def start(self, **private_flags: Any) -> Iterator[Job]:
        """Files and inputs are checked first, so that a mistake costs no wait for a server."""
        if names_a_model(self.file, self.placement.server):
            with self._open_server() as session:
                loaded = look_up(session, self.file).loaded
                functions = [info_from_proto(each.info) for each in loaded.functions]
                name, inputs, made_up = self._choose(functions, loaded.entry, signatures_of(loaded))
                _announce(made_up)
                may_yield = any(info.name == _YIELD for info in functions)
                yield self._published(name, inputs, may_yield, session)
            return
        executable = farcall.load(self.file)
        name, inputs, made_up = self._choose(
            executable.functions, executable.entry, executable.signatures
        )
        with self.placement.open(**private_flags) as session:
            job = self._load(executable, name, inputs, session)
            _announce(made_up)
            yield job

    def _choose(
        self,
        functions: Sequence[VMFuncInfo],
        entry: str,
        signatures: Mapping[str, Signature | None],
    ) -> tuple[str, list[Any], list[ValueSpec]]:
        """The function's name, its inputs, and which of them are made up."""
        name = self.function or entry
        for info in functions:
            if info.name == name:
                return name, *self.inputs.arguments(info, signatures.get(name))
        names = ", ".join(f.name for f in functions if f.kind != FuncKind.PACKED_FUNC)
        raise farcall.NotFound(f"{self.file} has no function {name!r}; it has {names:.1000}")

    def _open_server(self) -> farcall.Session:
        place = self.placement
        if place.target is not None or place.precision != Placement.precision:
            raise farcall.InvalidArgument(
                f"there is no file {self.file}, and a published model has its own "
                "--target and --precision"
            )
        with needing_a_server(self.file):
            return replace(place, server=place.server or connecting.DEFAULT_SERVER).open()

    def _published(
        self, name: str, inputs: list[Any], may_yield: bool, session: farcall.Session
    ) -> Job:
        def own_copy() -> farcall.Machine:
            machine = farcall.Machine(session._client, *load_copy(session._client, self.file))
            return machine.options(timeout=self.timeout)

        function = session.model(self.file).options(timeout=self.timeout)[name]
        again = partial(self._published, name, inputs, may_yield)
        return Job(session, name, function, own_copy, again, inputs, may_yield)

    def _load(
        self, executable: farcall.Executable, name: str, inputs: list[Any], session: farcall.Session
    ) -> Job:
        place, arguments = self.placement, inputs
        machine = session.load(
            executable, place.target, precision=place.precision, progress=sys.stderr.isatty()
        ).options(timeout=self.timeout)
        if fills := _fills_arguments(executable, name):
            arguments = [
                session.put(x, place.target) if isinstance(x, np.ndarray) else x for x in inputs
            ]
        again = partial(self._load, executable, name, inputs)
        may_yield = _YIELD in executable.function_indexes
        return Job(
            session, name, machine[name], lambda: machine, again, arguments, may_yield, fills
        )


def _fills_arguments(executable: farcall.Executable, name: str) -> bool:
    """A TVM kernel writes its results into tensors that are among its arguments."""
    kernel = executable.kernels.get(name)
    if kernel is None or kernel.format != "tvm":
        return False
    from farcall_vm.engines.tvm.contents import read_contents

    return not read_contents(kernel.code.data).is_relax


def _announce(made_up: list[ValueSpec]) -> None:
    if made_up:
        print("Random inputs:", *made_up, sep="\n  ", file=sys.stderr)
