"""Loaded executables and their functions."""

from collections.abc import Callable
from typing import Any

from farcall.callees import Callee, FunctionTable, measuring
from farcall.measurements import Profile, Timings
from farcall.models import ModelTable
from farcall.waiters import Future, Stream
from farcall_protos.v1.session_pb2 import Call


class Function(Callee):
    """A function on a device. It takes its arguments by position or by parameter name."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        client = self._client
        return client.ask(self._plain_request(args, kwargs), client.value)

    def submit(self, /, *args: Any, **kwargs: Any) -> Future:
        """Start a call without waiting for it. The arguments may be changed at once."""
        client = self._client
        return Future(client.connection, self._plain_request(args, kwargs), client.value)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Start a function that yields, and get each value as it is made."""
        client = self._client
        return Stream(client.connection, self._request(args, kwargs), client.value)


class Model(ModelTable, Function):
    """A published model. Calling it calls the default entry."""

    def __getitem__(self, name: str) -> Function:
        return self._look_up(name, Function)

    def invoke(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self[name](*args, **kwargs)


class Machine(FunctionTable, Function):
    """An executable, loaded on a device. Calling it calls the default entry."""

    def __getitem__(self, name: str) -> Function:
        return self._look_up(name, Function)

    def invoke(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self[name](*args, **kwargs)

    def time_evaluator(
        self,
        name: str | None = None,
        *,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        cooldown_interval_ms: float = 0,
    ) -> Callable[..., Timings]:
        """A function that times `name` on the device, with its inputs already there."""
        plan = measuring(number, repeat, min_repeat_ms, cooldown_interval_ms)
        function = self[name or self.entry]._with(plan)

        def evaluate(*args: Any, **kwargs: Any) -> Timings:
            reply = self._client.ask(function._request(args, kwargs), lambda reply, _: reply)
            return Timings.from_proto(reply.timings)

        return evaluate

    def profile(self, name: str, /, *args: Any, **kwargs: Any) -> Profile:
        """Run `name` once to warm up, and once more to record where its time goes."""
        function = self[name]._with(Call(profile=Call.Profile()))
        decode = Profile.decoder(self._client.decode)
        profile: Profile = self._client.ask(function._request(args, kwargs), decode)
        return profile
