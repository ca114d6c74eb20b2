"""numpy's .npy and .npz files, without pickle."""

import io
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from farcall_vm.dtypes import STRING, Array
from farcall_vm.errors import InvalidArgument, NotFound, ResourceExhausted
from farcall_vm.formats.files import file_errors, replacing

_ZIP_MAGIC = b"PK"
# Names that promise another format.
_OTHER_SUFFIXES = {
    *(".json", ".jsonl", ".yaml", ".yml", ".xml", ".txt", ".csv", ".tsv", ".parquet", ".gz"),
    *(".h5", ".hdf5", ".mat", ".pb", ".pickle", ".pkl", ".pt", ".pth", ".safetensors"),
    *(".fasm", ".fcx", ".onnx", ".jpeg", ".jpg", ".png", ".wav"),
}
# numpy's header is Python text, and an archive may be damaged, encrypted or oddly compressed.
_DAMAGE = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of an .npy file, or the named arrays of an .npz, whatever the file is called."""
    with file_errors("read", path), path.open("rb") as file, _damage_reported(path):
        if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, _ZIP_MAGIC)):
            raise ValueError("it is not an .npy or .npz file" if file.peek() else "it is empty")
        loaded = np.load(file if file.seekable() else io.BytesIO(file.read()), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = dict(loaded)
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise ValueError(f"its member {name!r} is not an array")
        return arrays


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise ResourceExhausted(f"cannot read {path}: {error}") from None
    except _DAMAGE as error:
        pickled = "allow_pickle" in str(error)
        reason = "it holds pickled objects, which are never loaded" if pickled else error
        raise InvalidArgument(f"cannot read {path}: {reason}") from None


def check_format(path: Path) -> None:
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise InvalidArgument(
            f"cannot write {path}: results are saved as .npz or .npy, not as {path.suffix}"
        )


def check_destination(path: Path) -> None:
    """Refuses what can be known to fail, before the work is done."""
    with file_errors("write", path):
        # Not `is_dir`, which from Python 3.14 hides such errors as a name that is too long.
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISDIR(path.stat().st_mode):
                raise InvalidArgument(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise NotFound(f"cannot write {path}: there is no folder {path.parent}")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file, or an .npy file if it is so named."""
    single = path.suffix.lower() == ".npy"
    if single and len(arrays) != 1:
        raise InvalidArgument(
            f"cannot write {path}: an .npy file holds one array, but {len(arrays)} came; "
            "name an .npz file"
        )
    with replacing(path) as file:
        if single:
            return _write_array(file, *arrays.values())
        # Not np.savez, which takes arrays named "file" or "allow_pickle" for its own parameters.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_array(member, array)


def _write_array(file: IO[bytes], array: Array) -> None:
    if array.dtype == STRING:
        array = np.array(array.tolist(), None if array.size else str).reshape(array.shape)
    elif array.dtype.isbuiltin == 2:  # bfloat16 and the like, for which the format has no name
        array = array.view(f"V{array.itemsize}")
    np.lib.format.write_array(file, array, allow_pickle=False)
