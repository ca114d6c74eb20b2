"""The messages between the front and a converter: a pickle, and its large buffers beside it."""

import io
import pickle
import struct
from typing import Any

# A message is the number of its parts, each part's size, and then the parts.
NUMBER = struct.Struct("<Q")
# All that an answer may hold beside plain data. A converter has parsed what a stranger sent.
_ANSWERS_CLASSES = {
    "builtins": {"memoryview"},
    "collections": {"deque"},
    "farcall_protos.v1.session_pb2": {"Failure", "Load", "Request"},
    "farcall_protos.v1.stateless_pb2": {"StatelessRequest"},
    "farcall_server.http.generate": {"FlatObject"},
    "farcall_server.http.infer": {"Response"},
    "farcall_server.kserve.messages": {"Response"},
    "farcall_server.kserve.questions": {"Question"},
    "farcall_server.sessions.parts": {"_Part"},
}


def pack(value: object) -> list[bytes | memoryview]:
    """What to send, in order. The value's memoryviews and arrays are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    pickler = pickle.Pickler(file := io.BytesIO(), 5, buffer_callback=buffers.append)
    pickler.dispatch_table = {memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),))}
    pickler.dump(value)
    parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    return [b"".join(map(NUMBER.pack, [len(parts), *map(len, parts)])), *filter(len, parts)]


def unpack(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def unpack_answer(parts: list[memoryview]) -> Any:
    return _AnswerUnpickler(io.BytesIO(parts[0]), buffers=parts[1:]).load()


class _AnswerUnpickler(pickle.Unpickler):
    """An unpickler that calls nothing but the classes of an answer."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ANSWERS_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"a converter's answer names {module:.80}.{name:.80}")
        return super().find_class(module, name)
