"""A local session whose calls begin together, and a record of what its engine then runs."""

import threading
from typing import NamedTuple

from farcall_session.models.lockstep import Lockstep
from farcall_vm.engines.ort.cpu import CpuKernel


class Run(NamedTuple):
    inputs: list
    outputs: list

    @property
    def rows(self):
        return len(self.inputs[0])


def watch_lockstep(monkeypatch):
    """The rows of each run in lockstep."""
    rows, run = [], Lockstep.run
    monkeypatch.setattr(Lockstep, "run", lambda *args: rows.append(args[0].rows) or run(*args))
    # Or a slow machine would look for new calls in the middle of each step.
    monkeypatch.setattr("farcall_session.models.scheduler._UNBROKEN", 60)
    monkeypatch.setattr("farcall_session.models.side_by_side._GRACE", 60)
    return rows


class Crowd:
    def __init__(self, session, monkeypatch, engine=CpuKernel):
        self.session, self.runs = session, []
        execute = engine.execute

        def recorded(kernel, session, args, options):
            self.runs.append(Run(list(args), execute(kernel, session, args, options)))
            return self.runs[-1].outputs

        monkeypatch.setattr(engine, "execute", recorded)

    def publish(self, script, max_batch=8, **options):
        return self.session.publish("m", script, max_batch=max_batch, **options)

    def start(self, calls, how="stream", timeouts=None):
        self.runs.clear()
        # The model's thread then takes them all in before it starts the first.
        all_came = threading.Event()
        self.session._client.connection._models._served["m"].do(all_came.wait)
        try:
            model = self.session.model("m")
            return [
                getattr(model.options(timeout=(timeouts or {}).get(at)), how)(*call)
                for at, call in enumerate(calls)
            ]
        finally:
            all_came.set()

    def values(self, calls):
        return [list(stream) for stream in self.start(calls)]

    @property
    def rows(self):
        return [run.rows for run in self.runs]

    @property
    def error(self):
        return self.session.models()[0].error
