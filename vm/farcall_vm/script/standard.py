"""Python's built-ins and the standard library, where a call is more than one kernel's."""

import ast
import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, WrapperDescriptorType
from typing import Any

import numpy as np

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.objects.classes import STANDARD_ERRORS
from farcall_vm.objects.containers import FACTORIES
from farcall_vm.script import callables, calls, exceptions, expressions, loops, methods, objects
from farcall_vm.script.arguments import Arguments, match, pack
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Handler, Known, Label, Operand
from farcall_vm.script.prelude import FOR_FUNCTIONS, get_item, get_items, map_one
from farcall_vm.script.reach import FACTORY, Only

Form = Callable[[Body, Any, str, Arguments], Operand]
_FORMS: dict[Any, Form] = {}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor neg pos not_"
_OPERATORS += " invert eq ne lt le gt ge getitem abs"
KERNELS: dict[Any, str] = {
    **{each: f"op.{each.__name__}" for each in (set, frozenset, bytes, ord, chr, bin, hex, oct)},
    **{getattr(operator, name): f"op.{name.strip('_')}" for name in _OPERATORS.split()},
    **{
        getattr(module, name.partition(".")[2]): name
        for module in (heapq, itertools)
        for name in LIBRARY
        if name.startswith(f"{module.__name__}.") and name != "itertools.product"
    },
    collections.deque: "op.deque",
    dict.fromkeys: "op.fromkeys",
    str.maketrans: "op.maketrans",
}
# These read each iterable to its end.
CONSUMERS = (dict, collections.Counter, collections.OrderedDict, itertools.product)

_READING_ARGS = (OSError, SyntaxError, UnicodeError, BaseExceptionGroup, np.exceptions.AxisError)
_PLAIN_CALLABLES = (type, FunctionType, BuiltinFunctionType, WrapperDescriptorType)
_OUTSIDE = "do that before or after the call"
_ADVICE = {
    "open input breakpoint": f"a script has no files or terminal; {_OUTSIDE}",
    "eval exec compile __import__ globals locals": "a script runs only the code that it is made of",
    "vars dir": "name the fields, or use dataclasses.asdict",
    "id hash": "its result differs from one process to the next; use the value itself as a key",
    "type": "it is only for `type(x) is T`, type(x).__name__ and type(x)(...); use isinstance",
    "super": "it is only for calling a method, as in super().__init__(...)",
    "random": "draw from a generator made by np.random.default_rng(seed)",
    "time datetime": "a script has no clock; time it with time_evaluator or profile",
    "logging warnings": "use print",
}


def _look_up(table: dict[Any, Any], callee: Any) -> Any:
    """Hashing anything else could run its own code."""
    return table.get(callee) if type(callee) in _PLAIN_CALLABLES else None


def kernel_for(callee: Any) -> str | None:
    kernel: str | None = _look_up(KERNELS, callee)
    return kernel


def form_for(callee: Any) -> Form | None:
    form: Form | None = _look_up(_FORMS, callee)
    return form


def advice(callee: Any) -> str | None:
    """For one of Python's own functions that a script cannot call."""
    owner = getattr(callee, "__self__", None)
    module = getattr(callee, "__module__", None) or type(owner).__module__
    if isinstance(callee, functools._lru_cache_wrapper):
        return "a script keeps no cache between calls; call its __wrapped__, or keep a dict"
    package = str(module).partition(".")[0].lstrip("_")
    if package not in sys.stdlib_module_names:
        return None
    topic = getattr(callee, "__name__", "") if package in ("builtins", "io") else package
    found = (text for topics, text in _ADVICE.items() if topic in topics.split())
    return next(found, f"it is not among the parts of Python that compile; {_OUTSIDE}")


def _form(*functions: Any) -> Callable[[Form], Form]:
    def declare(form: Form) -> Form:
        _FORMS.update(dict.fromkeys(functions, form))
        return form

    return declare


def as_function(body: Body, operand: Operand) -> Operand:
    """For a value that is only called: `float` is then no dtype, and the call is direct."""
    if isinstance(operand, Known) and callable(operand.value):
        return callables.partial(body, operand, operand.name, Arguments([]))
    return operand


@_form(*FOR_FUNCTIONS)
def _in_prelude(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    is_single = callee is map and len(arguments.positional) == 2 and arguments.spliced is None
    arguments.positional = [as_function(body, each) for each in arguments.positional]
    arguments.keywords = {k: as_function(body, each) for k, each in arguments.keywords.items()}
    function = map_one if is_single else FOR_FUNCTIONS[callee]
    return calls.call_operand(body, Known(function), name, arguments)


@_form(dict, collections.Counter, collections.OrderedDict, collections.defaultdict)
def _mapping(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    flavour, given = "" if callee is dict else callee.__name__, list(arguments.positional)
    factory = given.pop(0) if given and callee is collections.defaultdict else Known(None)
    is_starred = arguments.spliced is not None and not isinstance(arguments.spliced, Known)
    if len(given) > 1 or is_starred:
        body.refuse(f"{name} takes one dict or iterable, written out, and keywords")
    source, value = given[0] if given else Known(()), getattr(factory, "value", ...)
    if value is None or any(value is each for each in FACTORIES.values()):
        flavour = f"{flavour} {getattr(value, '__name__', '')}".strip()
        mapping = body.kernel("op.dict", source, Known(flavour))
    else:
        operands = source, Known(flavour), as_function(body, factory)
        mapping = body.kernel("op.dict", *operands, about=Only(FACTORY))
    if arguments.keywords or arguments.mapping is not None:
        body.kernel("op.update", mapping, arguments.all_keywords(body))
    return mapping


@_form(itertools.product)
def _product(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    arguments.positional = [body.kernel("op.tuple", each) for each in arguments.positional]
    columns = arguments.gather(body)
    return calls.call_kernel(body, "itertools.product", name, arguments.after(columns))


@_form(str, repr, ascii, format)
def _text(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    if callee is format:
        given = match(body, lambda value, spec="", /: 0, name, arguments)
        return shown(body, given["value"], "", given.get("spec"))
    value = match(body, lambda value="", /: 0, name, arguments).get("value", Known(""))
    return shown(body, value, callee.__name__[0])


def shown(body: Body, value: Operand, conversion: str, spec: Operand | None = None) -> int:
    spec = Known("") if spec is None else spec
    return body.kernel("op.format", value, spec, Known(conversion), about=conversion)


@_form(print)
def _print(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    if arguments.mapping is not None:
        body.refuse("print takes its keywords written out")
    signature = lambda sep=None, end=None, file=None, flush=False: 0  # noqa: E731
    options = match(body, signature, name, Arguments([], arguments.keywords))
    if getattr(options.get("file", Known(None)), "value", ...) not in (None, sys.stdout):
        body.refuse("a script prints only to the caller's standard output; leave out file=")
    if arguments.spliced is None:
        texts = pack(body, [shown(body, each, "s") for each in arguments.positional])
    else:
        texts = loops.mapped(body, arguments.gather(body), lambda item: shown(body, item, "s"))
    sep, end = (options.get(key, Known(None)) for key in ("sep", "end"))
    body.kernel("vm.print", texts, sep, end)
    return Known(None)


@_form(iter)
def _iter(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    return body.kernel("op.iter", *match(body, lambda iterable, /: 0, name, arguments).values())


@_form(next)
def _next(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    iterator, *default = match(body, lambda iterator, default=0, /: 0, name, arguments).values()
    item, found = body.produce("move", [body.kernel("op.next", iterator)]), Label()
    body.leave_if(body.kernel("op.is_absent", item), found, equals=False)
    body.move(default[0], item) if default else body.fail("StopIteration")
    body.place(found)
    return item


@_form(functools.partial)
def _partial(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    if not arguments.positional:
        body.refuse(f"{name} needs its function as a plain first argument")
    function = arguments.positional.pop(0)
    return callables.partial(body, function, getattr(function, "name", name), arguments)


@_form(operator.itemgetter)
def _item_getter(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    keys = match(body, lambda key, /, *more: 0, name, arguments)
    key = arguments.gather(body) if "more" in keys else keys["key"]
    function = Known(get_items if "more" in keys else get_item)
    return callables.partial(body, function, name, Arguments([key]))


@_form(operator.attrgetter)
def _attribute_getter(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    field = _literal_name(body, name, match(body, lambda name, /: 0, name, arguments)["name"])
    return callables.partial(body, Known(_named_attribute), name, Arguments([Known(field)]))


def _named_attribute() -> None:
    """Stands for what `attrgetter` gives, whose first argument is the name."""


def _literal_name(body: Body, function: str, operand: Operand) -> str:
    name = getattr(operand, "value", None)
    if not (isinstance(name, str) and name.isidentifier()):
        body.refuse(
            f"{function} needs one name that is fixed when compiling; for others use a dict"
        )
    return name


@_form(getattr, hasattr, _named_attribute)
def _get_attribute(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    given = match(body, lambda value, name, default=0, /: 0, name, arguments).values()
    value, field, *default = reversed(given) if callee is _named_attribute else given
    field = _literal_name(body, name, field)
    if (
        isinstance(value, Known)
        and not hasattr(value.value, field)
        and (default or callee is hasattr)
    ):
        return default[0] if default else Known(False)
    if isinstance(value, Known) and callee is hasattr:
        return Known(True)
    if known := expressions.known_attribute(body, value, field):
        return known
    if callee is not hasattr and not default:
        return objects.attribute(body, value, field)
    handler, result, end = Handler(Label(), body.register()), body.register(), Label()
    with exceptions.handled_by(body, handler):
        found = objects.attribute(body, value, field, is_probe=True)
    body.move(found if default else Known(True), result)
    body.goto(end)
    error = exceptions.arrive(body, handler)
    body.move(default[0] if default else Known(False), result)
    body.leave_if(body.kernel("op.isinstance", error, objects.keys_of(body, [AttributeError])), end)
    exceptions.throw(body, error)
    body.place(end)
    return result


@_form(setattr, object.__setattr__)
def _set_attribute(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    record, field, value = match(body, lambda record, name, value, /: 0, name, arguments).values()
    field = _literal_name(body, name, field)
    if callee is setattr or isinstance(record, Known):
        objects.set_attribute(body, record, field, value)
        return Known(None)
    return objects.write_field(body, record, field, value, Known(True))


@_form(object.__init__)
def _no_constructor(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    match(body, lambda self, /: 0, name, arguments)
    return Known(None)


@_form(*{kind.__init__ for kind in STANDARD_ERRORS})  # type: ignore[misc]
def _error_constructor(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    if arguments.keywords or arguments.mapping is not None or not arguments.positional:
        body.refuse("an exception takes its arguments by position")
    owner = getattr(callee, "__objclass__", np.exceptions.AxisError)  # Only it is in Python.
    are_several = arguments.positional[2:] or arguments.spliced is not None
    if are_several and issubclass(owner, _READING_ARGS):
        body.refuse(f"{name.partition('.')[0]} interprets its arguments; give it one message")
    return objects.write_field(body, arguments.positional[0], "args", arguments.gather(body, 1))


@_form(callable)
def _callable(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    value = match(body, lambda value, /: 0, name, arguments)["value"]
    if isinstance(value, Known):
        return Known(callable(value.value))
    return body.kernel("op.isinstance", value, Known(("collections.abc.Callable",)))


@_form(copy.copy, copy.deepcopy)
def _copy(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    value = match(body, lambda x: 0, name, arguments)["x"]
    return body.kernel("op.clone", value, Known(callee is copy.deepcopy))


@_form(dataclasses.replace)
def _replace(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    if not arguments.positional:
        body.refuse(f"{name} needs its dataclass as a plain first argument")
    return methods.replaced(body, arguments.positional.pop(0), arguments)


@_form(dataclasses.asdict)
def _as_dict(body: Body, callee: Any, name: str, arguments: Arguments) -> Operand:
    return body.kernel("op.asdict", match(body, lambda obj: 0, name, arguments)["obj"])


def is_instance(body: Body, node: ast.Call) -> Operand:
    if len(node.args) != 2 or node.keywords or ast.Starred in map(type, node.args):
        body.refuse("isinstance takes a value and its classes, written out")
    value = expressions.evaluate(body, node.args[0])
    kinds = objects.classes_named(body, node.args[1])
    if isinstance(value, Known):
        return Known(isinstance(value.value, tuple(kinds)))
    return body.kernel("op.isinstance", value, objects.keys_of(body, kinds))


def type_of(body: Body, node: ast.expr) -> ast.expr | None:
    """The `x` of `type(x)` or `x.__class__`."""
    match node:
        case ast.Attribute(value, "__class__"):
            return value
        case ast.Call(function, [value], []) if known := expressions.peek(body, function):
            return value if known.value is type else None
    return None
