import mmap
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from farcall_protos.v1 import executable_pb2
from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import InvalidArgument, InvalidExecutable, NotFound, ResourceExhausted
from farcall_vm.formats import fcx, files
from farcall_vm.limits import Limits
from farcall_vm.loading import load
from tests.support.programs import FACTORIAL, FROZEN

SMALL = load(FACTORIAL)
STORED = b"".join(fcx.write_fcx(SMALL))


def holding(*constants):
    builder = Builder()
    f = builder.function("main")
    f.ret(f.adt([f.constant(value) for value in constants]))
    return builder.build()


def memory_behind(array):
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array


def test_a_file_cut_anywhere_is_called_truncated():
    for size in range(len(STORED)):
        with pytest.raises(InvalidExecutable, match=f"truncated.* has {size} bytes"):
            fcx.read_fcx(memoryview(STORED[:size]))


def test_a_change_to_any_byte_is_noticed():
    for position in range(len(STORED)):
        damaged = bytearray(STORED)
        damaged[position] ^= 0x10
        with pytest.raises(InvalidExecutable):
            fcx.read_fcx(memoryview(damaged))
    with pytest.raises(InvalidExecutable, match="blobs end at byte"):
        fcx.read_fcx(memoryview(STORED + b"\n"))


def test_a_newer_file_is_refused_with_both_versions(tmp_path):
    (tmp_path / "new.fcx").write_bytes(STORED[:8] + struct.pack("<I", 2) + STORED[12:])
    with pytest.raises(InvalidExecutable, match=r"new\.fcx.* version 2, but .* version 1; upgrade"):
        load(tmp_path / "new.fcx")


def restore(exe, change, **options):
    message = executable_pb2.Executable.FromString(bytes(exe.blobs()[exe.digest].data))
    change(message)
    root = Blob(message.SerializeToString())
    return Executable.from_blobs(root.digest, {**exe.blobs(), root.digest: root}.get, **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m, "format_version", 2), "version 2, but this farcall reads version 1"),
        (lambda m: m.instructions[0].Clear(), "no opcode that this version"),
        (lambda m: setattr(m.functions[0].info, "kind", 7), "unknown kind 7"),
        (lambda m: setattr(m.constants[0].payload, "digest", "../x"), "is no digest"),
        (lambda m: setattr(m.constants[0].payload, "size", 1), "1 were announced"),
        (lambda m: setattr(m.constants[0].value.table[0].tensor.payload, "offset", 1), "aligned"),
        (lambda m: setattr(m.constants[0].value.table[0].tensor.payload, "offset", 64), "lies at"),
    ],
)
def test_a_faulty_message_is_refused(change, words):
    with pytest.raises(InvalidExecutable, match=words):
        restore(holding(np.zeros(9000)), change)


def test_a_message_past_the_limit_is_refused():
    with pytest.raises(ResourceExhausted, match="instructions, but the limit is 3"):
        restore(SMALL, lambda message: None, limits=Limits(max_instructions=3))


def test_weights_are_aligned_views_of_the_file_and_outlive_its_replacement(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAP_FROM_SIZE", 1)
    weights = [np.full(40_001, 1, np.int8), np.full(9001, 2.0), np.full(33_333, 3, np.uint8)]
    holding(*weights).save(tmp_path / "a.fcx")
    exe = load(tmp_path / "a.fcx")
    exe.save(tmp_path / "a.fcx")
    SMALL.save(tmp_path / "a.fcx")
    for constant, wanted in zip(exe.constants, weights, strict=True):
        assert isinstance(memory_behind(constant.value), mmap.mmap)
        assert constant.value.ctypes.data % 64 == 0
        assert not constant.value.flags.writeable
        np.testing.assert_array_equal(constant.value, wanted)


@pytest.mark.slow
def test_weights_may_pass_2_gib(tmp_path):
    size = 2**31 + 1
    holding(np.frombuffer(bytes(size), np.uint8), np.arange(9000)).save(tmp_path / "big.fcx")
    try:
        big, after = (constant.value for constant in load(tmp_path / "big.fcx").constants)
        assert (big.shape, big[-1], after[-1]) == ((size,), 0, 8999)
        assert isinstance(memory_behind(big), mmap.mmap)
    finally:
        (tmp_path / "big.fcx").unlink()


@pytest.mark.parametrize("name", ["model", "model.bin", "MODEL.FCX", "größe 1.txt"])
@pytest.mark.parametrize("source", ["version1.fcx", "version1.fasm"])
def test_the_format_is_told_from_the_contents(source, name, tmp_path):
    if source.endswith(".fasm"):
        name = name.replace("FCX", "FASM")
    (tmp_path / name).write_bytes((FROZEN / source).read_bytes())
    assert load(str(tmp_path / name)) == load(FROZEN / source)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.fcx", b"", "the file is empty"),
        ("a.fcx", b"PK\3\4" * 9, "does not start like an .fcx"),
        ("a.fcx", STORED.replace(b"\r\n", b"\n"), "does not start like an .fcx"),
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.png", b"\x89PNG\r\n\x1a\n", "none of the formats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(name, contents, words, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InvalidExecutable, match=f"{name}: .*{words}"):
        load(tmp_path / name)


def test_an_executable_that_has_run_can_go_to_another_process():
    assert SMALL(3) == 6
    assert pickle.loads(pickle.dumps(SMALL))(4) == 24


def test_bad_paths(tmp_path):
    with pytest.raises(NotFound, match=r"cannot read .*absent\.fcx"):
        load(tmp_path / "absent.fcx")
    with pytest.raises(NotFound, match="cannot write"):
        SMALL.save(tmp_path / "absent" / "a.fcx")
    for path in (tmp_path, "a\0b", b"bytes", None):
        with pytest.raises(InvalidArgument):
            load(path)
        with pytest.raises(InvalidArgument):
            SMALL.save(path)
    with pytest.raises(InvalidArgument, match=r"saves \.fcx or \.fasm, not \.onnx"):
        SMALL.save(tmp_path / "a.onnx")
    with pytest.raises(InvalidArgument, match="kernels= is for Relay files"):
        load(FACTORIAL, kernels={"a": "b"})


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.fcx").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(ResourceExhausted, match="No space left"):
        SMALL.save(tmp_path / "a.fcx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_saving_follows_a_link_and_keeps_permissions(tmp_path):
    real, link = tmp_path / "real.fcx", tmp_path / "link.fcx"
    real.touch(0o600)
    link.symlink_to(real)
    SMALL.save(link)
    assert (link.readlink(), real.stat().st_mode & 0o777) == (Path(real), 0o600)
    assert load(real) == SMALL
