"""Running, stopping and profiling an ONNX Runtime session, on any execution provider."""

import re
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from onnxruntime import RunOptions

from farcall_vm.context import CallContext
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.kernel import GraphKernel, engine_failure
from farcall_vm.engines.ort.profiler import Run, report_operators
from farcall_vm.engines.ort.sessions import open_session, plain_message, session_options
from farcall_vm.errors import Error, ExecutionError, InvalidArgument, ResourceExhausted

# A signature does not describe a map's entries, so it is the engine that refuses wrong ones.
_WRONG_INPUT = re.compile("Unexpected (input data|key|value) type")


class OrtKernel(GraphKernel):
    """A subclass opens `session` on its `providers`, and moves values in `execute`."""

    providers: Sequence[Any]
    session: Any

    def __init__(self, graph: CheckedGraph, threads: int) -> None:
        super().__init__(graph)
        self.threads = threads
        self.input_names = [spec.name for spec in graph.signature.inputs]
        self.output_names = [spec.name for spec in graph.signature.outputs]
        self._spare_options: list[Any] = []
        self._profiled_session: Any = None
        self._profiled_runs: list[Run] | None = None

    @abstractmethod
    def execute(self, session: Any, args: Sequence[Any], run_options: Any) -> list[Any]:
        """Run once, leaving out the arguments that are None."""

    def session_for(self, context: CallContext) -> Any:
        return self.session

    def run(self, args: Sequence[Any], context: CallContext) -> list[Any]:
        if context.record is not None and self._profiled_runs is None:
            with self.profiling():
                return self.run(args, context)
        try:
            run_options, context.interrupt = stoppable = self._spare_options.pop()
        except IndexError:
            run_options = RunOptions()
            context.interrupt = partial(setattr, run_options, "terminate", True)
            stoppable = run_options, context.interrupt
        try:
            context.check()
            session = self._profiled_session or self.session_for(context)
            return self.execute(session, args, run_options)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise context.stopped or _failure(error) from None
        finally:
            context.interrupt = None
            # A stop is noted before it interrupts, so none that comes later can reach these.
            if context.stopped is None:
                self._spare_options.append(stoppable)
            if self._profiled_runs is not None:
                self._profiled_runs.append(Run(time.perf_counter_ns(), context.record))

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Run on a twin session, since one can be profiled only once, and from its opening."""
        if self._profiled_runs is not None:
            yield
            return
        try:
            temporary = tempfile.TemporaryDirectory(prefix="farcall-profile-")
        except OSError as error:
            raise ResourceExhausted(f"profiling needs a folder for its trace: {error}") from None
        with temporary as folder:
            options = session_options(self.threads)
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(folder) / "trace")
            twin = open_session(self.graph, options, self.providers)
            runs: list[Run] = []
            self._profiled_session, self._profiled_runs = twin, runs
            try:
                yield
            finally:
                self._profiled_session = self._profiled_runs = None
                trace = Path(twin.end_profiling())
            report_operators(trace, runs)


def _failure(error: Exception) -> Error:
    message = plain_message(error)
    return engine_failure(
        message, InvalidArgument if _WRONG_INPUT.match(message) else ExecutionError
    )
