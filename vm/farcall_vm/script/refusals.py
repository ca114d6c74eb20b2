"""Gathers what a script's functions cannot do into one error, each at a line of the user's own."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from farcall_vm.errors import InvalidExecutable
from farcall_vm.objects.classes import describe
from farcall_vm.script.body import Body
from farcall_vm.script.callables import Partial
from farcall_vm.script.ir import Function, Op
from farcall_vm.script.source import Refusal

_MOST_SHOWN = 50
_KEYED = {
    f"op.{name}" for name in ("set_add", "get", "setdefault", "getitem", "setitem", "contains")
}


def needed_by(roots: Iterable[Function]) -> set[Function]:
    pending = list(roots)
    found = set(pending)
    while pending:
        new = pending.pop().needs - found
        found |= new
        pending += new
    return found


def fatal(
    entry: Function,
    functions: list[Function],
    guesses: Mapping[Function, list[list[set[Function]]]],
) -> list[Refusal]:
    """A method that was compiled only on a guess may be refused, unless no other could be meant."""
    if not any(function.refusals for function in functions):
        return []
    needed, judged = needed_by([entry]), set[Function]()
    while pending := [function for function in functions if function in needed - judged]:
        judged.update(pending)
        for choices in (each for function in pending for each in guesses.get(function, ())):
            reached = [needed_by(choice) for choice in choices]
            if len(choices) == 1 or all(any(f.refusals for f in each) for each in reached):
                needed |= reached[0]
    return [shown(f, each) for f in functions if f in needed for each in f.refusals]


def check_results(body: Body) -> None:
    """Refuse what the script is sure to hand to its caller, and that cannot leave it."""
    writers = _sole_writers(body.function)
    for op in body.function.ops:
        if op.kind == "return" or (op.kind == "kernel" and op.detail == "vm.yield"):
            reasons = filter(None, map(_why_it_stays, _makers(writers, op.args[0])))
            body.function.refusals += [Refusal(op.source, reason) for reason in reasons]


def check_keys(body: Body) -> None:
    """Refuse an object that is sure to be hashed, if only its class's own code could do that."""
    writers = _sole_writers(body.function)
    for op in body.function.ops:
        for maker in _makers(writers, *_hashed(writers, op)):
            cls = getattr(maker.about, "token", None)
            if isinstance(cls, type) and "__hash__" in (kind := describe(cls)).defines:
                body.function.refusals.append(Refusal(op.source, kind.why_not("__hash__")))


def _hashed(writers: Mapping[int | None, Op], op: Op) -> Sequence[int]:
    if op.kind != "kernel" or not op.args or (first := writers.get(op.args[0])) is None:
        return ()
    if op.detail in _KEYED:
        is_table = any(
            each.detail in ("op.dict", "op.set") for each in _makers(writers, op.args[0])
        )
        return op.args[1:2] if is_table else ()
    if op.detail == "op.dict" and first.kind == "tuple":
        pairs = (writers.get(register) for register in first.args)
        return [pair.args[0] for pair in pairs if pair and pair.kind == "tuple" and pair.args]
    return first.args if op.detail == "op.set" and first.kind == "tuple" else ()


def _sole_writers(function: Function) -> dict[int | None, Op]:
    ops = function.ops
    counts = Counter([*range(len(function.signature.inputs)), *(op.dst for op in ops)])
    armed = {op.site.result for op in ops if op.site and op.site.arms}
    return {op.dst: op for op in ops if counts[op.dst] == 1 and op.dst not in armed}


def _why_it_stays(maker: Op) -> str | None:
    if maker.kind == "call" and maker.detail.resumer:
        return "a generator cannot leave a script; use `yield from`, or wrap it in list"
    if isinstance(getattr(maker.about, "token", None), Partial):
        return "a partial, a class or a method cannot leave a script; return a lambda"
    if maker.kind == "kernel" and maker.detail in ("op.keys", "op.values", "op.items"):
        return "a dict's view cannot leave a script; wrap it in list"
    return None


def _makers(writers: Mapping[int | None, Op], *registers: int) -> Iterator[Op]:
    """The operations that are sure to have made the value, or the members of that tuple."""
    pending, seen = list(registers), set()
    while pending:
        if (op := writers.get(pending.pop())) and op not in seen:
            seen.add(op)
            if op.kind in ("move", "tuple"):
                pending += op.args
            else:
                yield op


def shown(function: Function, refusal: Refusal) -> Refusal:
    """One inside a library moves to the line at which the user's code called that."""
    if function.entered is None:
        return refusal
    where, name = function.entered
    inner = refusal.where
    reason = f'a script cannot call {name}: {refusal.reason} (in "{inner.file}", line {inner.line})'
    return Refusal(where, reason, is_inherited=True)


def report(refusals: list[Refusal]) -> InvalidExecutable:
    files = list(dict.fromkeys(each.where.file for each in refusals))
    distinct: dict[object, Refusal] = {}
    for each in refusals:  # A library's first refusal says enough.
        distinct.setdefault((each.where, each.is_inherited or each.reason), each)
    ordered = sorted(distinct.values(), key=lambda r: (files.index(r.where.file), r.where.line))
    texts = [str(each) for each in ordered[:_MOST_SHOWN]]
    if len(ordered) > _MOST_SHOWN:
        texts.append(f"and {len(ordered) - _MOST_SHOWN} more")
    return InvalidExecutable("\n".join(texts))
