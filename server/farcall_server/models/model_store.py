"""Published models on disk. They are the user's data, and are never evicted.

    NAME.model/model.json           the format, the version, the `ModelSpec` and its blobs' folder
    NAME.model/blobs-XXXX/DIGEST

Replacing or deleting model.json is the one step that changes what is published.
"""

import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf import json_format

from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_server.store import LockedFolder, check_digest
from farcall_session.models.specs import check_name, check_spec
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats.files import file_errors, replace_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD = "model.json"
_SUFFIX = ".model"


class Record(NamedTuple):
    spec: ModelSpec
    version: int
    blob_folder: Path


class ModelStore:
    """The folder of published models.

    `fill`, `commit` and `remove` wait for the disk, and may be called on any thread.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        with file_errors("keep models in", root):
            self._lock = LockedFolder(root)

    def close(self) -> None:
        self._lock.close()

    def read(self) -> Iterator[Record]:
        """Also clears what a crash left half done. What cannot be read is left untouched."""
        for folder in sorted(self._root.glob(f"*{_SUFFIX}")):
            current = None
            try:
                record = _parse(folder)
                current = record.blob_folder
                yield record
            except FileNotFoundError:
                pass
            except (
                OSError,
                ValueError,
                KeyError,
                TypeError,
                json_format.Error,
                InvalidArgument,
                InvalidExecutable,
            ) as error:
                reason = f"{type(error).__name__}: {error}"
                log.error(
                    "model unreadable", extra={"file": str(folder / _RECORD), "reason": reason}
                )
                continue
            for blob_folder in set(folder.glob("blobs-*")) - {current}:
                self.discard(blob_folder)

    def new_folder(self, name: str) -> Path:
        folder = self._folder_of(name) / f"blobs-{secrets.token_hex(8)}"
        with file_errors("create", folder):
            folder.mkdir(parents=True)
        return folder

    def fill(self, folder: Path, blobs: Iterable[Path]) -> None:
        with file_errors("write to", folder):
            for blob in blobs:
                try:
                    os.link(blob, folder / blob.name)
                except OSError:  # Another file system, or one without links.
                    _sync(shutil.copyfile(blob, folder / blob.name))
        _sync_names(folder)

    def commit(self, record: Record) -> None:
        contents = {
            "format": FORMAT_VERSION,
            "version": record.version,
            "blobs": record.blob_folder.name,
            "spec": json_format.MessageToDict(record.spec, preserving_proto_field_name=True),
        }
        folder = record.blob_folder.parent
        replace_file(folder / _RECORD, [json.dumps(contents, indent=2).encode(), b"\n"])
        _sync_names(folder, self._root)

    def remove(self, name: str) -> None:
        folder = self._folder_of(name)
        with file_errors("remove", folder / _RECORD):
            (folder / _RECORD).unlink(missing_ok=True)
        _sync_names(folder)

    def discard(self, blob_folder: Path) -> None:
        shutil.rmtree(blob_folder, ignore_errors=True)
        with suppress(OSError):  # The model has other versions.
            blob_folder.parent.rmdir()

    def _folder_of(self, name: str) -> Path:
        return self._root / f"{check_name(name)}{_SUFFIX}"


def _parse(folder: Path) -> Record:
    contents = json.loads((folder / _RECORD).read_bytes())
    if contents["format"] != FORMAT_VERSION:
        raise InvalidExecutable(
            f"it has format version {contents['format']}, "
            f"and this farcall reads version {FORMAT_VERSION}"
        )
    spec = json_format.ParseDict(contents["spec"], ModelSpec())
    spec.name = folder.stem  # So a folder can be copied or renamed.
    check_spec(spec)
    for digest in (spec.executable.digest, *spec.executable.blobs):
        check_digest(digest)
    version, blobs = contents["version"], contents["blobs"]
    if not (type(version) is int and 0 < version < 2**63 and re.fullmatch(r"blobs-\w+", blobs)):
        raise ValueError(f"{version!r} is no version, or {blobs!r} no folder of blobs")
    return Record(spec, version, folder / blobs)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_names(*folders: Path) -> None:
    """Not every file system can, and by now the change has been made."""
    for folder in folders:
        with suppress(OSError):
            _sync(folder)
