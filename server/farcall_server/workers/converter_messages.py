"""The messages between the front and a converter: a pickle, and its large buffers beside it."""

import io
import pickle
import struct
from typing import Any

# A message is the number of its parts, each part's size, and then the parts.
NUMBER = struct.Struct("<Q")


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
