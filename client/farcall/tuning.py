"""Measuring MetaSchedule's candidates on farcall servers."""

import functools
import queue
import tarfile
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from farcall.callees import measuring
from farcall.client import check_seconds
from farcall.pool.pool import Pool
from farcall.session import Session, connect
from farcall.transport.channels import TLS
from farcall_vm.bytecode.executable import Executable
from farcall_vm.dtypes import Array, parse_dtype
from farcall_vm.errors import (
    ExecutionError,
    InvalidArgument,
    ResourceExhausted,
    Timeout,
    Unavailable,
)
from farcall_vm.loading import load
from farcall_vm.target.matching import parse_request
from farcall_vm.target.target import TargetLike

# Opens a session on a device that suits the Target.
Opener: TypeAlias = Callable[[TargetLike], Session]
Linker: TypeAlias = Callable[[str, list[str]], object]
# A candidate's times in seconds, or why it has none.
Outcome: TypeAlias = Sequence[float] | str


def meta_schedule_runner(
    servers: str | Sequence[str] | Pool,
    *,
    token: str | None = None,
    tls: bool | TLS | None = None,
    target: TargetLike | None = None,
    timeout: float = 10.0,
    number: int = 3,
    repeat: int = 1,
    min_repeat_ms: float = 100,
    link: Linker | None = None,
) -> Any:
    """A runner for MetaSchedule's `tune_tir`, `tune_relax` and `tune_tasks`.

    Each address, or each device of a pool, measures one candidate at a time. A candidate that
    crashes, or that passes `timeout`, is recorded as failed. `link(output, objects)` makes a shared
    library of a candidate; by default this machine's C++ compiler does.
    """
    try:
        from tvm.support.cc import create_shared
        from tvm.target import Target as TvmTarget
    except ImportError:
        raise Unavailable("tuning needs TVM: install farcall's tvm extra") from None
    measuring(number, repeat, min_repeat_ms, 0)  # refuses bad counts now, and not mid-search
    target = str(target) if isinstance(target, TvmTarget) else target
    if target is not None:
        parse_request(target)
    plan = _Plan(
        target,
        check_seconds("timeout", timeout),
        {"number": number, "repeat": repeat, "min_repeat_ms": min_repeat_ms},
        link or create_shared,
    )
    if isinstance(servers, Pool):
        return _runner_class()(lambda: [servers.lease] * len(servers.targets), plan)
    addresses = [servers] if isinstance(servers, str) else servers
    is_list = isinstance(addresses, list | tuple) and all(isinstance(a, str) for a in addresses)
    if not (is_list and addresses):
        raise InvalidArgument(
            f"servers is an address, a list of them or a Pool, not {servers!r:.80}"
        )
    openers = [lambda _, address=address: connect(address, token, tls) for address in addresses]
    return _runner_class()(lambda: openers, plan)


@dataclass(frozen=True)
class _Plan:
    target: TargetLike | None
    timeout: float
    counts: dict[str, Any]
    link: Linker


@dataclass(frozen=True)
class _Candidate:
    artifact: Path
    kind: str
    tensors: tuple[tuple[tuple[int, ...], str], ...]  # the shape and dtype of each argument


class _Batch:
    """Candidates that share the servers. One that is lost stays out until the next batch."""

    def __init__(self, openers: Sequence[Opener], plan: _Plan) -> None:
        if not openers:
            raise Unavailable("the pool has no devices")
        self._plan = plan
        self._left = len(openers)
        self._lock = threading.Lock()
        # Once every server is lost, it holds the last one's error.
        self._free: queue.SimpleQueue[Opener | Exception] = queue.SimpleQueue()
        for opener in openers:
            self._free.put(opener)
        self._inputs = functools.cache(_random_tensor)

    def start(self, candidates: Sequence[_Candidate]) -> list[Future[Outcome]]:
        # One thread more than servers, to link the next candidate meanwhile.
        threads = ThreadPoolExecutor(self._left + 1, "farcall tuning")
        futures = [threads.submit(self._measure_somewhere, each) for each in candidates]
        threads.shutdown(wait=False)
        return futures

    def _measure_somewhere(self, candidate: _Candidate) -> Outcome:
        executable = _linked(candidate.artifact, self._plan.link)
        target = self._plan.target or candidate.kind
        while True:
            opener: Opener | Exception | None = self._free.get()
            try:
                if isinstance(opener, Exception):
                    raise opener
                assert opener is not None
                try:
                    # A session has its own worker, so no candidate can spoil the next one's.
                    with opener(target) as session:
                        return self._measure(session, executable, target, candidate)
                except Unavailable as error:
                    opener = self._give_up(error)
            finally:
                if opener is not None:
                    self._free.put(opener)

    def _give_up(self, error: Unavailable) -> Exception | None:
        with self._lock:
            self._left -= 1
            return None if self._left else Unavailable(f"no server can measure: {error}")

    def _measure(
        self, session: Session, executable: Executable, target: TargetLike, candidate: _Candidate
    ) -> Outcome:
        # What stops a load, such as a missing flag, would stop every candidate: it ends the search.
        machine = session.load(executable, target)
        evaluate = machine.options(timeout=self._plan.timeout).time_evaluator(**self._plan.counts)
        try:
            args = [session.put(self._inputs(*each), target) for each in candidate.tensors]
            return evaluate(*args).results
        except (Timeout, ExecutionError, InvalidArgument, ResourceExhausted, Unavailable) as error:
            if isinstance(error, Unavailable):
                session.put(0)  # fails too if the server is gone, and not just the worker
            return f"{type(error).__name__}: {error}"


def _linked(artifact: Path, link: Linker) -> Executable:
    """MetaSchedule's builder leaves an archive of objects, and a server has no linker."""
    if artifact.suffix != ".tar":
        return load(artifact)
    with (
        tempfile.TemporaryDirectory(prefix="farcall-") as folder,
        tarfile.open(artifact) as objects,
    ):
        objects.extractall(folder, filter="data")
        library = str(Path(folder, "candidate.so"))
        link(library, sorted(map(str, Path(folder).iterdir())))
        return load(library)


def _random_tensor(shape: tuple[int, ...], dtype: str) -> Array:
    """Neither zeros nor denormal numbers, which processors handle at other speeds."""
    return np.asarray(np.random.default_rng(0).uniform(1, 10, shape)).astype(parse_dtype(dtype))


@functools.cache
def _runner_class() -> Any:
    """Its base classes are TVM's, which `import farcall` does not load."""
    from tvm.ir.utils import derived_object
    from tvm.s_tir.meta_schedule.runner import PyRunner, PyRunnerFuture, RunnerResult

    @derived_object
    class FarcallFuture(PyRunnerFuture):  # type: ignore[misc]
        def __init__(self, future: Future[Outcome]) -> None:
            self.future = future

        def done(self) -> bool:
            return self.future.done()

        def result(self) -> Any:
            outcome = self.future.result()
            if isinstance(outcome, str):
                return RunnerResult(None, outcome)
            return RunnerResult(list(outcome), None)

    @derived_object
    class FarcallRunner(PyRunner):  # type: ignore[misc]
        def __init__(self, find_openers: Callable[[], Sequence[Opener]], plan: _Plan) -> None:
            self.find_openers = find_openers
            self.plan = plan

        def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
            batch = _Batch(self.find_openers(), self.plan)
            return list(map(FarcallFuture, batch.start(list(map(_candidate, runner_inputs)))))

    return FarcallRunner


def _candidate(runner_input: Any) -> _Candidate:
    tensors = tuple(
        (tuple(map(int, info.shape)), str(info.dtype)) for info in runner_input.args_info
    )
    kind = "llvm" if runner_input.device_type == "cpu" else str(runner_input.device_type)
    return _Candidate(Path(runner_input.artifact_path), kind, tensors)
