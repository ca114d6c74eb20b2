"""`%` and `str.format` with a fixed text, whose fields may need a class's own `__str__`."""

import itertools
import re
import string

from farcall_vm.script import objects, standard
from farcall_vm.script.arguments import Arguments
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Label, Operand

_PERCENT = re.compile(r"%([-+ #\d.]*)(.)", re.DOTALL)


def for_percent(body: Body, text: Operand, values: Operand) -> tuple[Operand, Operand]:
    """The operands of `%`, with the values for %s, %r and %a turned into text beforehand."""
    if not (isinstance(text, Known) and type(text.value) is str):
        return text, values
    codes = [code for _, code in _PERCENT.findall(text.value) if code != "%"]
    if {*"sra"}.isdisjoint(codes) or not all(map(str.isalpha, codes)) or {*"hlL"} & {*codes}:
        return text, values
    result, packed, end = body.produce("move", [values]), Label(), Label()
    body.leave_if(body.kernel("op.isinstance", result, objects.keys_of(body, [tuple])), packed)
    body.move(body.produce("tuple", [result]), result)
    body.place(packed)
    fits = body.kernel("op.eq", body.kernel("op.len", result), Known(len(codes)))
    body.leave_if(fits, end, equals=False)  # Then `%` raises its own error.
    items = [body.produce("field", [result], position) for position in range(len(codes))]
    pairs = zip(items, codes, strict=True)
    texts = [standard.shown(body, item, code) if code in "sra" else item for item, code in pairs]
    body.move(body.produce("tuple", texts), result)
    body.place(end)
    plain = _PERCENT.sub(lambda m: f"%{m[1]}s" if m[2] in "ra" else m[0], text.value)
    return Known(plain), result


def in_line(body: Body, text: str, arguments: Arguments) -> Operand | None:
    """`text.format(...)` as an f-string. None unless each field is plainly one of the arguments."""
    try:
        parts = list(string.Formatter().parse(text))
    except ValueError:
        return None
    names, turns = [name for _, name, _, _ in parts if name is not None], itertools.count()
    if arguments.spliced is not None or ("" in names and any(map(str.isdigit, names))):
        return None
    given = {name: each for name, each in arguments.keywords.items() if not name.isdigit()}
    given |= {str(n): each for n, each in enumerate(arguments.positional)}
    pieces: list[tuple[Operand, str, str] | str] = []
    for literal, name, spec, conversion in parts:
        pieces.append(literal)
        if name is not None:
            value = given.get(name or str(next(turns)))
            if value is None or "{" in (spec or "") or conversion not in (None, *"sra"):
                return None
            pieces.append((value, conversion or "", spec or ""))
    texts = [
        Known(each) if isinstance(each, str) else standard.shown(body, *each[:2], Known(each[2]))
        for each in pieces
    ]
    return body.kernel("str.join", Known(""), body.produce("tuple", texts))
