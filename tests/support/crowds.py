"""A local session whose calls begin together, and a record of what its engine then runs."""

import threading
from typing import NamedTuple

import farcall
from farcall_vm.engines.ort.cpu import CpuKernel

_open = threading.Event()
# A script calls this first. Its call holds up the model until the others have come.
wait_for_others = farcall.register_func("test.door", lambda: _open.wait(60), override=True)


class Run(NamedTuple):
    inputs: list
    outputs: list

    @property
    def rows(self):
        return len(self.inputs[0])


class Crowd:
    def __init__(self, session, monkeypatch):
        self.session, self.runs = session, []
        execute = CpuKernel.execute

        def recorded(kernel, engine, args, options):
            self.runs.append(Run(list(args), execute(kernel, engine, args, options)))
            return self.runs[-1].outputs

        monkeypatch.setattr(CpuKernel, "execute", recorded)

    def publish(self, script, max_batch=8, **options):
        return self.session.publish("m", script, max_batch=max_batch, **options)

    def start(self, calls, how="stream", timeouts=None):
        self.runs.clear()
        _open.clear()
        try:
            model = self.session.model("m")
            return [
                getattr(model.options(timeout=(timeouts or {}).get(at)), how)(*call)
                for at, call in enumerate(calls)
            ]
        finally:
            _open.set()

    def values(self, calls):
        return [list(stream) for stream in self.start(calls)]

    @property
    def rows(self):
        return [run.rows for run in self.runs]

    @property
    def error(self):
        return self.session.models()[0].error
