"""The limits on memory, time, silence and replies, which the front enforces on a worker."""

import time
from typing import TYPE_CHECKING

from farcall_protos.v1.session_pb2 import Failure, Reply
from farcall_protos.v1.worker_pb2 import WorkerControl
from farcall_server.settings import Settings
from farcall_server.workers.backlog import Job
from farcall_server.workers.gauges import Gauge, started_last
from farcall_server.workers.memory import INTERPRETER_MEMORY, in_transit
from farcall_server.workers.process import WorkerProcess
from farcall_server.workers.pulse import Pulse
from farcall_session.arena import WORKER_HALF
from farcall_vm.context import MAX_PRINTED
from farcall_vm.errors import ResourceExhausted, Timeout, Unavailable

if TYPE_CHECKING:
    from farcall_server.workers.supervisor import Supervisor

# A client on this host writes its tensors before they can be refused, and then takes them back.
_REFUSAL_WAIT = 3.0
# In bytes, and well above what a call can print. A unary method keeps these replies until the last.
_MOST_PRINTED, _COST_OF_A_REPLY = 16 * MAX_PRINTED, 128


def check_reply(reply: Reply, frame_size: int, job: Job, settings: Settings) -> None:
    """Raises if no honest worker sends it. Reading a payload that was never written costs pages."""
    if reply.more and not job.request.call.HasField("stream"):
        job.printed += frame_size + _COST_OF_A_REPLY
        if reply.HasField("payload") or job.printed > _MOST_PRINTED:
            raise ValueError("only a stream has values before its last")
    if reply.HasField("payload"):
        size = reply.payload.size
        if size > settings.max_session_memory or reply.payload.offset + size > WORKER_HALF.stop:
            raise ValueError("the payload is outside the worker's memory")
    if reply.HasField("failure"):
        Failure.Kind.Name(reply.failure.kind)
    if reply.HasField("profile") and reply.profile.turn_ns < 0:
        raise ValueError("the time is negative")


def enforce_memory(supervisor: "Supervisor", worker: WorkerProcess, settings: Settings) -> None:
    # Without these allowances, storing what the allocator permits, or fetching it, would kill.
    private, now = worker.private_memory(), time.monotonic()
    memory = private + in_transit(supervisor.descriptors, supervisor.warm_size)
    if memory <= (limit := settings.max_session_memory + INTERPRETER_MEMORY):
        worker.fitted_at = now
    elif private > limit or now - worker.fitted_at > _REFUSAL_WAIT:
        worker.kill(
            ResourceExhausted(
                f"the worker was killed for using {memory:,} bytes of memory; the limit "
                f"is {settings.max_session_memory:,} (--max-session-memory)"
            )
        )


def enforce_life(worker: WorkerProcess, settings: Settings) -> None:
    """Kill a worker that has frozen. What it had not started goes to the next."""
    if worker.pulse is None:
        if worker.pid:
            worker.pulse = Pulse(worker.pid, settings, lambda: worker.tell(WorkerControl()))
    elif freeze := worker.pulse.check(
        worker.gauges[Gauge.HEARD], is_busy=worker.gauges[Gauge.RUNNING] != 0
    ):
        worker.kill(Unavailable(f"the worker was killed because {freeze.value}"))


def enforce_time(supervisor: "Supervisor", worker: WorkerProcess, settings: Settings) -> None:
    """Stop what has run for too long, and kill a worker that ignores that."""
    gauges = worker.gauges
    # The ids are read before the times, which a worker writes first.
    running = started_last(gauges) if gauges[Gauge.RUNNING] else []
    since, deadline, now = gauges[Gauge.RUNNING_SINCE], gauges[Gauge.DEADLINE], time.monotonic_ns()
    is_overdue = now - since > settings.max_call_time * 1e9
    # A load cannot be stopped, and a new worker would only have to begin it again.
    if not running or (gauges[Gauge.LOADING] and not is_overdue):
        return
    stops = [stop for each in running if (stop := supervisor.stopped(each))]
    is_wanted = len(stops) < len(running)
    if is_wanted and is_overdue:
        limit = f"{settings.max_call_time:g} s (--max-call-time)"
        if len(running) > 1:  # Its calls run again alone, which shows whose fault it was.
            return worker.kill(Timeout(f"a batch ran past the limit of {limit}"))
        return supervisor.stop(running[0], Timeout(f"the call ran past the limit of {limit}"))
    if not stops:
        if 0 < deadline < now:
            supervisor.stop(running[0], Timeout("the call did not finish in time"))
        return
    # A batch is stopped with the last of its calls, or with the first once it is overdue.
    reason, stopped_at = (min if is_wanted else max)(stops, key=lambda stop: stop[1])
    if is_wanted:
        since += gauges[Gauge.PATIENCE]
    if now - max(since, stopped_at) > settings.kill_grace * 1e9:
        cause = "a timeout" if isinstance(reason, Timeout) else "being cancelled"
        ignored = f"a kernel did not stop within {settings.kill_grace:g} s of {cause}"
        worker.kill(type(reason)(f"the worker was killed because {ignored}"))
