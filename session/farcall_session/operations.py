"""What each kind of request does."""

import time
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

import numpy as np

from farcall_protos.v1.session_pb2 import Call, Reply, TargetRequest
from farcall_session.exchange import Exchange
from farcall_session.holes import padded
from farcall_session.layouts import WrittenLayouts
from farcall_session.measuring import Invocation, measure
from farcall_session.profiling import profile
from farcall_session.results import write_result
from farcall_session.workspace import describe_machine
from farcall_vm.context import stoppable
from farcall_vm.devices import Device
from farcall_vm.devices.access import frozen, is_writable, on_host
from farcall_vm.devices.base import CPU
from farcall_vm.dtypes import STRING, Array, dtype_from_proto
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine
from farcall_vm.machine.frames import ModelCall
from farcall_vm.machine.virtual_machine import must_stream
from farcall_vm.objects.nested import map_host_tensors, rebuild
from farcall_vm.objects.registry import type_key
from farcall_vm.objects.values import ADT, Closure

# A call in steps, each of which runs it until it has written a new reply, or pauses.
Steps: TypeAlias = Generator[None, None, None]


def perform(exchange: Exchange, reply: Reply) -> Steps | None:
    """Fill the reply, or for a stream, its first reply and return the steps that are left."""
    operation = exchange.request.WhichOneof("operation")
    if operation is None:
        raise InvalidArgument("the request has no operation that this server knows")
    return _OPERATIONS[operation](exchange, reply)


def _call(exchange: Exchange, reply: Reply) -> Steps | None:
    call, workspace, context = exchange.request.call, exchange.workspace, exchange.context
    function: str | Closure
    if call.HasField("closure"):
        closure = workspace.handles.resolve(call.closure)
        if not isinstance(closure, Closure):
            raise InvalidArgument(f"only a closure can be called, not a {type_key(closure)}")
        assert isinstance(closure.machine, VirtualMachine)
        machine, function = closure.machine, closure
    else:
        machine, function = workspace.machine(call.machine), call.function
        if context.stopped is not None:  # while the executable was loaded again
            raise context.stopped
    args = exchange.read(call.arguments)
    args, kwargs = arguments_for(machine, exchange, args)
    mode = call.WhichOneof("mode")
    if mode == "measure":
        invocation = Invocation(machine, function, args, kwargs, context)
        measure(invocation, workspace, call.measure, reply.timings)
        return None
    workspace.host.take_turn(machine.device, context)
    if call.prints and mode != "profile":
        exchange.forward_prints()
    if mode is None and exchange.pause is None:
        _write_result(exchange, machine.invoke(function, args, kwargs, context), reply)
    elif mode == "profile":
        invocation = Invocation(machine, function, args, kwargs, context)
        exchange.write_into([profile(invocation, workspace, reply.profile)], reply.profile.result)
        reply.profile.queue_ns = reply.profile.turn_ns - exchange.arrived_ns
    else:
        values = machine.start(function, args, kwargs, context, exchange.pause)
        steps = _in_steps(exchange, machine, values)
        next(steps)
        return steps
    return None


def arguments_for(
    machine: VirtualMachine, exchange: Exchange, args: list[Any]
) -> tuple[list[Any], dict[str, Any]]:
    call = exchange.request.call
    if exchange.workspace.has_gpu and machine.device.device_type == CPU:
        args = rebuild(args, _fetched)
    return args, take_keywords(call, args) if call.keywords else {}


def _fetched(array: Array) -> Array:
    """A machine on the CPU sees a GPU's tensor as a read-only copy."""
    return array if isinstance(array, np.ndarray) else frozen(on_host(array))


def check_keywords(call: Call, count: int) -> None:
    if count < len(call.keywords) or len(set(call.keywords)) < len(call.keywords):
        raise InvalidArgument(f"{count} arguments cannot have the keywords {call.keywords}")


def take_keywords(call: Call, args: list[Any]) -> dict[str, Any]:
    """Move the arguments that are passed by keyword out of `args`."""
    check_keywords(call, len(args))
    positional = len(args) - len(call.keywords)
    kwargs = dict(zip(call.keywords, args[positional:], strict=True))
    del args[positional:]
    return kwargs


def _in_steps(
    exchange: Exchange, machine: VirtualMachine, values: Generator[Any, None, Any]
) -> Steps:
    call, take_turn = exchange.request.call, exchange.workspace.host.take_turn
    is_stream, padded_id = call.HasField("stream"), padded(exchange.id)
    # Values that grow have each shape once, so another stream's having had it too says nothing.
    layouts = WrittenLayouts(exchange.workspace.value_layouts)
    try:
        while True:
            if type(value := next(values)) is ModelCall:
                exchange.paused_at = value
            elif is_stream:
                exchange.batch_rows, exchange.linked_rows = exchange.linked_rows, 0
                busy_ns = time.perf_counter_ns() - exchange.resumed_ns + exchange.ran_ns
                write_result(exchange, layouts, padded_id, busy_ns, value, more=True)
            else:
                raise must_stream(call.function or machine.executable.entry)
            del value
            yield
            exchange.paused_at = None
            take_turn(machine.device, exchange.context)
    except StopIteration as end:
        _write_result(exchange, end.value, exchange.begin_reply())
        yield
    finally:
        values.close()


def _write_result(exchange: Exchange, result: Any, reply: Reply) -> None:
    if exchange.request.call.HasField("keep"):
        result = with_handles(exchange, result)
    exchange.write([result], reply)


def with_handles(exchange: Exchange, result: Any) -> Any:
    """The result, with handles for what the call asks to keep."""
    if not (flags := exchange.request.call.keep.fields):
        return exchange.keep(result)
    results = result if type(result) is tuple else (result,)
    if len(flags) != len(results):
        raise InvalidArgument(f"keep has {len(flags)} flags, but there are {len(results)} results")
    marked = tuple(exchange.keep(v) if flag else v for v, flag in zip(results, flags, strict=True))
    return marked if type(result) is tuple else marked[0]


def _load(exchange: Exchange, reply: Reply) -> None:
    load, workspace = exchange.request.load, exchange.workspace
    # Preparing kernels would disturb a measurement as much as a call does.
    device = workspace.device(load.targets[0] if load.targets else TargetRequest())
    workspace.host.take_turn(device, exchange.context)
    with stoppable(exchange.context):
        machine = workspace.load(load)
    reply.loaded.CopyFrom(describe_machine(machine))


def _put(exchange: Exchange, reply: Reply) -> None:
    put = exchange.request.put
    device = exchange.workspace.device(put.target)
    values = exchange.read(put.value)
    exchange.write(list(map(exchange.keep, map_host_tensors(values, device.copy_in))), reply)


def _allocate(exchange: Exchange, reply: Reply) -> None:
    allocate = exchange.request.allocate
    device = exchange.workspace.device(allocate.target)
    tensor = device.empty(tuple(allocate.tensor.shape), dtype_from_proto(allocate.tensor.dtype))
    exchange.write([exchange.keep(tensor)], reply)


def _write(exchange: Exchange, reply: Reply) -> None:
    write = exchange.request.write
    data = np.frombuffer(exchange.incoming or b"", np.uint8)
    tensor = exchange.workspace.handles.resolve(write.handle)
    device = _device_of(tensor, exchange)
    if not (tensor.flags.c_contiguous and is_writable(tensor)):
        raise InvalidArgument("only a tensor made by Allocate or Put can be written")
    _byte_range(tensor, write.offset, len(data))[...] = device.xp.asarray(data)
    exchange.write([], reply)


def _fetch(exchange: Exchange, reply: Reply) -> None:
    fetch = exchange.request.fetch
    value = exchange.workspace.handles.resolve(fetch.handle)
    if fetch.HasField("range"):
        _device_of(value, exchange)
        value = _byte_range(value, fetch.range.offset, fetch.range.size)
    exchange.write([value], reply)


def _device_of(tensor: Any, exchange: Exchange) -> Device:
    for device in exchange.workspace.devices.values():
        if device.holds(tensor) and tensor.dtype != STRING:
            device.select()
            return device
    raise InvalidArgument(f"only a numeric tensor has bytes, and this is a {type_key(tensor)}")


def _byte_range(tensor: Array, offset: int, size: int) -> Array:
    """A view of a dense tensor's bytes, or a copy of just those of any other tensor."""
    item = tensor.dtype.itemsize
    if offset + size > tensor.nbytes or offset % item or size % item:
        raise InvalidArgument(
            f"bytes {offset} to {offset + size} are not whole elements "
            f"of a {tensor.dtype} tensor of {tensor.nbytes} bytes"
        )
    elements = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat
    return elements[offset // item : (offset + size) // item].view(np.uint8)


def _unpack(exchange: Exchange, reply: Reply) -> None:
    unpack = exchange.request.unpack
    value = exchange.workspace.handles.resolve(unpack.handle)
    fields = value.fields if isinstance(value, ADT) else value
    if not isinstance(fields, tuple | list):
        raise InvalidArgument(f"a {type_key(value)} has no fields")
    if (highest := max(unpack.indices, default=-1)) >= len(fields):
        raise InvalidArgument(f"there is no field {highest}: the value has {len(fields)}")
    exchange.write([exchange.keep(fields[index]) for index in unpack.indices], reply)


def _release(exchange: Exchange, reply: Reply) -> None:
    exchange.workspace.release(exchange.request.release)
    exchange.write([], reply)


_OPERATIONS: dict[str, Callable[[Exchange, Reply], Steps | None]] = {
    "call": _call,
    "load": _load,
    "put": _put,
    "allocate": _allocate,
    "write": _write,
    "fetch": _fetch,
    "unpack": _unpack,
    "release": _release,
}
