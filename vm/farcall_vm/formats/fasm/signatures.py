"""Signatures as text: `(x: float32[batch, 3], scale = 1.0) -> (y: float32[batch, ?])`."""

from farcall_vm.bytecode.constants import decode_one, encode_one
from farcall_vm.bytecode.signature import NO_DEFAULT, Dimension, Signature, ValueKind, ValueSpec
from farcall_vm.dtypes import dtype_name
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats.fasm.literals import ValueReader, ValueWriter, read_dtype
from farcall_vm.formats.fasm.tokens import Tokens, quote_name

_OTHER_KINDS: tuple[ValueKind, ...] = ("any", "sequence", "map")


def parse_signature(text: str) -> Signature:
    try:
        tokens = Tokens(text.strip())
        signature = read_signature(tokens, ValueReader(tokens))
        if tokens.next.kind != "end":
            raise tokens.unexpected("the end of the signature")
    except InvalidExecutable as error:
        raise InvalidArgument(f"in the signature, {error}") from None
    return signature


def read_signature(tokens: Tokens, values: ValueReader) -> Signature:
    def specs() -> tuple[ValueSpec, ...]:
        return tuple(tokens.listed("(", lambda: _read_spec(tokens, values)))

    return Signature(specs(), specs() if tokens.accept("->") else ())


def _read_spec(tokens: Tokens, values: ValueReader) -> ValueSpec:
    name = tokens.name().text
    kind: ValueKind = "any"
    dtype, shape, optional, default = None, None, False, NO_DEFAULT
    if tokens.accept(":"):
        optional = tokens.accept("optional")
        kind = next((kind for kind in _OTHER_KINDS if tokens.accept(kind)), "tensor")
        if kind == "tensor" or tokens.accept("of"):
            dtype = None if tokens.accept("tensor") else read_dtype(tokens)
            if tokens.next.text == "[":
                shape = tuple(tokens.listed("[", lambda: _read_dimension(tokens)))
    if tokens.accept("="):
        with tokens.blame(tokens.next):
            default = decode_one(encode_one(values.read()))  # read-only, as from a file
    return ValueSpec(name, kind, dtype, shape, optional, default)


def _read_dimension(tokens: Tokens) -> Dimension:
    if tokens.accept("?"):
        return None
    return tokens.integer() if tokens.next.kind == "number" else tokens.name().text


def write_signature(signature: Signature, values: ValueWriter) -> str:
    inputs, outputs = (
        ", ".join(_write_spec(spec, values) for spec in specs)
        for specs in (signature.inputs, signature.outputs)
    )
    return f"({inputs}) -> ({outputs})" if outputs else f"({inputs})"


def _write_spec(spec: ValueSpec, values: ValueWriter) -> str:
    text = "tensor" if spec.dtype is None else dtype_name(spec.dtype)
    if spec.shape is not None:
        text += f"[{', '.join(map(_write_dimension, spec.shape))}]"
    if spec.kind != "tensor":
        text = spec.kind if text == "tensor" else f"{spec.kind} of {text}"
    if spec.optional:
        text = f"optional {text}"
    text = quote_name(spec.name) + ("" if text == "any" else f": {text}")
    return f"{text} = {values.write(encode_one(spec.default))}" if spec.has_default else text


def _write_dimension(size: Dimension) -> str:
    if size is None:
        return "?"
    return quote_name(size) if isinstance(size, str) else str(size)
