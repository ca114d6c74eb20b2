"""Published models on disk. They are the user's data, and are never evicted.

    NAME.model/model.json           the record: the kept versions, and which blobs may be deleted
    NAME.model/blobs-XXXX/DIGEST    the blobs of all of them

Replacing the record is the one step that changes what is published. A blob is deleted only while
the record lists it as disposable, so whatever a lost or an older record does not know of stays.
"""

import asyncio
import json
import logging
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format

from farcall_protos.v1.models_pb2 import KeptVersion
from farcall_server.store import LockedFolder, check_digest, is_intact
from farcall_session.models.history import History, needed_by
from farcall_session.models.specs import check_name, check_spec
from farcall_vm.errors import Error, InvalidExecutable, ResourceExhausted
from farcall_vm.formats.files import file_errors, replace_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_RECORD = "model.json"
_SUFFIX = ".model"
_UNFINISHED = ".part"


class ModelFolder:
    """One model's folder. Its methods wait for the disk: call them on a thread, under `lock`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.blob_folder = path / f"blobs-{secrets.token_hex(8)}"
        self.history: History = []
        self.lock = asyncio.Lock()
        self.holds: Counter[str] = Counter()  # the blobs of workers, and of those about to start
        self._disposable: set[str] = set()
        self._has_record = False  # one that this server has read or written

    @property
    def is_empty(self) -> bool:
        return not (self._has_record or self.holds)

    def read(self) -> None:
        record = self.path / _RECORD
        contents = json.loads(record.read_bytes())
        if contents["format"] == 1:
            only = {key: contents[key] for key in ("version", "spec")}
            contents |= {"versions": [only | {"published": record.stat().st_mtime}]}
        elif contents["format"] != FORMAT_VERSION:
            raise InvalidExecutable(
                f"it has format version {contents['format']}, "
                f"and this farcall reads up to version {FORMAT_VERSION}"
            )
        history = [json_format.ParseDict(each, KeptVersion()) for each in contents["versions"]]
        for kept in history:
            kept.spec.name = self.path.stem  # So a folder can be copied or renamed.
            check_spec(kept.spec)
        numbers, blobs = {kept.version for kept in history}, contents["blobs"]
        if len(numbers) < len(history) or not all(0 < number < 2**63 for number in numbers):
            raise ValueError("its versions are not numbered from 1, each once")
        if not re.fullmatch(r"blobs-\w+", blobs):
            raise ValueError(f"{blobs!r} is no folder of blobs")
        disposable = set(contents.get("disposable", ()))
        for digest in disposable | needed_by(history):
            check_digest(digest)
        self.history, self.blob_folder = history, self.path / blobs
        self._disposable, self._has_record = disposable, True

    def strays(self) -> list[str]:
        """What lies in the folder that its record does not name."""
        known = {self.path / _RECORD, self.blob_folder}
        known |= {self.blob_folder / d for d in self._disposable | needed_by(self.history)}
        found = {*self.path.glob("*"), *self.blob_folder.glob("*")}
        return sorted(str(path.relative_to(self.path)) for path in found - known)

    def add_blobs(self, source: Path, digests: Collection[str]) -> None:
        """They are disposable until a version that needs them is committed."""
        with file_errors("write to", self.blob_folder):
            self.path.mkdir(exist_ok=True)
            absent = {digest for digest in digests if not (self.blob_folder / digest).exists()}
            self._write(self.history, self._disposable | absent)
            self.blob_folder.mkdir(exist_ok=True)
            for digest in digests:
                _place(source / digest, self.blob_folder / digest)
        _sync_names(self.blob_folder, self.path)

    def commit(self, history: History) -> None:
        """With no versions, the model is removed."""
        known = self._disposable | needed_by(self.history)
        self._write(history, known - needed_by(history))

    def sweep(self, held: Collection[str]) -> None:
        """Delete what is disposable and not held, and the folder once that leaves it empty."""
        doomed = self._disposable - needed_by(self.history) - set(held)
        try:
            for digest in doomed:
                for name in (digest, digest + _UNFINISHED):
                    (self.blob_folder / name).unlink(missing_ok=True)
            if self.history or self._disposable - doomed:
                if doomed:
                    self._write(self.history, self._disposable - doomed)
            else:
                with suppress(OSError):  # It holds something else.
                    self.blob_folder.rmdir()
                if self._has_record:
                    (self.path / _RECORD).unlink(missing_ok=True)
                self._disposable, self._has_record = set(), False
                with suppress(OSError):
                    self.path.rmdir()
        except (OSError, Error) as error:
            log.error("model not cleared", extra={"file": str(self.path), "reason": str(error)})

    def _write(self, history: History, disposable: set[str]) -> None:
        record = self.path / _RECORD
        contents = {
            "format": FORMAT_VERSION,
            "blobs": self.blob_folder.name,
            "versions": [
                json_format.MessageToDict(kept, preserving_proto_field_name=True)
                for kept in history
            ],
            "disposable": sorted(disposable),
        }
        data = json.dumps(contents, indent=2).encode() + b"\n"
        with file_errors("write", record):
            if not self._has_record and record.exists():
                aside = record.rename(f"{record}.{secrets.token_hex(4)}.unread")
                log.warning("record set aside", extra={"file": str(aside)})
            try:
                replace_file(record, [data])
            except ResourceExhausted:
                # A full disk must not prevent a removal. A torn record only keeps the blobs.
                if history or not self.history:
                    raise
                record.write_bytes(data)
        self.history, self._disposable, self._has_record = history, disposable, True
        _sync_names(self.path, self.path.parent)


class ModelStore:
    """The folder of published models."""

    def __init__(self, root: Path) -> None:
        self._root = root
        with file_errors("keep models in", root):
            self._lock = LockedFolder(root)

    def close(self) -> None:
        self._lock.close()

    def new_folder(self, name: str) -> ModelFolder:
        return ModelFolder(self._root / f"{check_name(name)}{_SUFFIX}")

    def read(self) -> Iterator[ModelFolder]:
        """Also finishes what a crash left half done. What cannot be read is left untouched."""
        for path in sorted(self._root.glob(f"*{_SUFFIX}")):
            folder = ModelFolder(path)
            try:
                folder.read()
            except (OSError, ValueError, KeyError, TypeError, json_format.Error, Error) as error:
                reason = f"{type(error).__name__}: {error}"
                log.error("model unreadable", extra={"file": str(path / _RECORD), "reason": reason})
                continue
            folder.sweep(())
            if strays := folder.strays():
                log.warning("files left alone", extra={"folder": str(path), "files": strays[:20]})
            if not folder.is_empty:
                yield folder


def _place(source: Path, destination: Path) -> None:
    """One that is there already may have been damaged, and is then mended."""
    if destination.exists() and (destination.samefile(source) or is_intact(destination)):
        return
    unfinished = destination.with_suffix(_UNFINISHED)
    try:
        unfinished.unlink(missing_ok=True)
        try:
            os.link(source, unfinished)
        except OSError:  # Another file system, or one without links.
            _sync(shutil.copyfile(source, unfinished))
        unfinished.replace(destination)
    finally:
        unfinished.unlink(missing_ok=True)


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
