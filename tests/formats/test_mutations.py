"""Damaged programs give a result or a farcall error, whether they are read, printed or run."""

import random
import re
import threading
import traceback
from collections import Counter
from functools import cache

import numpy as np
import pytest
from google.protobuf.message import Message

from farcall_protos.v1 import executable_pb2
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable
from farcall_vm.context import CallContext
from farcall_vm.errors import Error, NotFound, Timeout
from farcall_vm.formats.fasm import assemble
from farcall_vm.formats.relay import read_relay
from farcall_vm.limits import Limits
from farcall_vm.loading import load
from tests.support.machines import load as load_machine
from tests.support.programs import FROZEN, PROGRAMS, calls
from tests.support.relay_files import CODE, relay_file

LIMITS = Limits(max_call_depth=2000, max_memory=16 << 20)
NUMBERS = [0, 0, 1, 1, 2, 3, 4, 5, -1, -2, 64, 255, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
SEEDS = [(path, calls(path)[0][0]) for path in PROGRAMS]
SEEDS.append((FROZEN / "version1.fasm", ([-1, 2],)))
TOKEN = re.compile(r'"[^"\n]*"|->|[\w.+-]+|\n|\S')


@cache
def original(path):
    return load(path)


def damage_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[at : at + rng.randint(1, 8)]
        case 1:
            data[at:at] = rng.randbytes(rng.randint(1, 8))
        case 2:
            data[at] = rng.randrange(256)
        case _:
            data[at] ^= 1 << rng.randrange(4)
    return bytes(data)


def with_root(exe, data):
    """As a server receives it: the digest is right, so the decoder sees the damage."""
    root = Blob(data)

    def fetch(digest):
        if digest != root.digest and digest not in exe.blobs():
            raise NotFound(digest)
        return exe.blobs().get(digest, root)

    return Executable.from_blobs(root.digest, fetch, LIMITS)


def message_bytes(path, rng):
    exe = original(path)
    return with_root(exe, damage_bytes(exe.blobs()[exe.digest].data, rng))


def message_fields(path, rng):
    exe = original(path)
    parts = [executable_pb2.Executable.FromString(bytes(exe.blobs()[exe.digest].data))]
    for part in parts:
        for field, value in part.ListFields():
            if field.message_type:
                parts += [value] if isinstance(value, Message) else value
    part = rng.choice([part for part in parts if part.DESCRIPTOR.fields])
    field = rng.choice(part.DESCRIPTOR.fields)
    value = getattr(part, field.name)
    if field.is_repeated and value:
        index = rng.randrange(len(value))
        value.insert(index, rng.choice(value)) if rng.random() < 0.5 else value.pop(index)
    elif type(value) is int:
        try:
            setattr(part, field.name, rng.choice(NUMBERS))
        except ValueError:  # too large for this field
            setattr(part, field.name, 7)
    else:
        part.ClearField(field.name)
    return with_root(exe, parts[0].SerializeToString())


def text_bytes(path, rng):
    return assemble(damage_bytes(original(path).text().encode(), rng).decode(errors="replace"))


def text_tokens(path, rng):
    tokens = TOKEN.findall(re.sub("#.*", "", original(path).text()))
    for _ in range(rng.randint(1, 2)):
        at = rng.choice([at for at, token in enumerate(tokens) if token[-1].isalnum()])
        alike = [token for token in tokens if token[0] == tokens[at][0]]
        is_number = tokens[at].lstrip("-").isdigit()
        tokens[at] = str(
            rng.choice(tokens if rng.random() < 0.2 else NUMBERS if is_number else alike)
        )
    return assemble(" ".join(tokens))


def text_lines(path, rng):
    lines = original(path).text().splitlines()
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.randrange(3)):
        lines.insert(rng.randrange(len(lines)), line)
    return assemble("\n".join(lines))


def relay_bytes(path, rng):
    return read_relay(memoryview(damage_bytes(relay_file(), rng)), {"fused_add": "add"})


def relay_operands(path, rng):
    code = [list(item) for item in CODE]
    instruction = rng.choice(code)
    instruction[rng.randrange(len(instruction))] = rng.choice(NUMBERS) % 2**64
    return read_relay(memoryview(relay_file(code)), {"fused_add": "add"})


def run_with_a_stop(machine, args):
    context = CallContext()
    timer = threading.Timer(0.03, context.stop, [Timeout("stopped")])
    timer.start()
    try:
        machine.invoke("", args, context=context)
    finally:
        timer.cancel()


def last_stage(mutate, seed):
    rng = random.Random(seed)
    path, args = rng.choice(SEEDS)
    if mutate in (relay_bytes, relay_operands):
        args = (np.int32([1, 2]),)
    stage = "read"
    try:
        exe = mutate(path, rng)
        stage = "load"
        text = exe.text()
        machine = load_machine(exe, LIMITS)
        stage = "run"
        run_with_a_stop(machine, args)
        stage = "result"
    except Error as error:
        assert str(error)
    except Exception:
        pytest.fail(f"{mutate.__name__} with seed {seed}:\n{traceback.format_exc()}")
    if stage in ("run", "result"):
        assert assemble(text).instructions == exe.instructions, seed
    return stage


MUTATIONS = [
    message_bytes,
    message_fields,
    text_bytes,
    text_tokens,
    text_lines,
    relay_bytes,
    relay_operands,
]


@pytest.mark.parametrize("mutate", MUTATIONS)
@pytest.mark.parametrize(
    "seeds",
    [range(150), pytest.param(range(150, 750), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_a_mutant_gives_a_result_or_a_farcall_error(mutate, seeds):
    stages = Counter(last_stage(mutate, seed) for seed in seeds)
    # Mutants that all fail at once, or all pass, would show little.
    assert stages["read"] and stages["load"] and stages["result"], stages
