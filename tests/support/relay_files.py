"""Writes a small Relay file from TVM's byte layout, sharing no code with the reader."""

import struct


def _list(items):
    return struct.pack("<Q", len(items)) + b"".join(items)


def _text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _texts(*texts):
    return _list([_text(text) for text in texts])


def _numbers(*numbers):
    return _list([struct.pack("<Q", number % 2**64) for number in numbers])


def _instruction(opcode, *operands):
    state = opcode
    for operand in operands:
        state ^= (operand + 0x9E3779B9 + 64 * state + state // 4) % 2**64
    return _numbers(state, opcode, *operands)


_INT32 = (0, 32, 1)
_TEN_AND_TWENTY = struct.pack(
    "<IQQiiiBBHqq2i", 0, 0xDD5E40F096B4A13F, 0, 1, 0, 1, *_INT32, 2, 8, 10, 20
)
LATE_BOUND = struct.pack("<I", 1) + _text("const_0")
# main(x) is fused_add(x, [10, 20]).
CODE = [
    (11, 0, 0, 1),
    (16, 0x7FFC_DEAD_BEEF, 64, *_INT32, 0, 1, 2, 2),  # TVM leaves a stray address in the size
    (14, 0, 3),
    (5, 2, 3, *_INT32, 1, 4, 2),
    (4, 0, 3, 1, 0, 1, 4),
    (1, 4),
]


def relay_file(code=CODE, version="0.19.0", constant=_TEN_AND_TWENTY):
    function = _texts("main", "5", str(len(code))) + _texts("x") + _numbers(0)
    return b"".join(
        [
            struct.pack("<Q", 0xD225DE2F4214151D) + _text(version),
            _list([struct.pack("<ii", 1, 0) + _text("")]) + struct.pack("<i", 0),
            _texts("main"),
            _list([constant]) + _numbers(0),
            _texts("fused_add") + _list([bytes(8) + _list([_text("hash") + _text("abc")])]),
            _list([function + b"".join(_instruction(*item) for item in code)]),
        ]
    )
