"""Uploaded blobs on disk, named by their SHA-256 and evicted when least recently used."""

import asyncio
import errno
import fcntl
import hashlib
import itertools
import os
import re
import secrets
import shutil
import stat
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from farcall_server.scratch import remove_tree
from farcall_vm.errors import InvalidArgument, NotFound, ResourceExhausted, Unavailable

Chunks: TypeAlias = AsyncIterator[bytes | memoryview]

FORMAT_VERSION = 1
_DIGEST = re.compile(r"[0-9a-f]{64}")


def check_digest(digest: str) -> None:
    if not _DIGEST.fullmatch(digest):
        raise InvalidArgument(f"a digest is 64 lowercase hexadecimal digits, not {digest!r:.80}")


class LockedFolder:
    """A folder in farcall's format that only this process uses."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._file = (root / "farcall-store").open("a+")
        try:
            self._claim(root)
        except BaseException:
            self._file.close()
            raise

    def _claim(self, root: Path) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(f"another server uses the store {root}; pass --store DIR") from None
        self._file.seek(0)
        version = self._file.read().strip()
        if not version:
            print(FORMAT_VERSION, file=self._file, flush=True)
        elif version != str(FORMAT_VERSION):
            raise InvalidArgument(
                f"the store {root} has format version {version:.20}, "
                f"and this farcall reads version {FORMAT_VERSION}"
            )

    def close(self) -> None:
        self._file.close()


class Store:
    """A blob appears under its name only when it is whole, checked and on disk."""

    def __init__(self, root: Path, capacity: int, max_upload_size: int) -> None:
        self._lock = LockedFolder(root)
        self._capacity = capacity
        self._max_upload_size = max_upload_size
        self.blob_folder = root / "blobs"
        self.cache_folder = root / "prepared-kernels"
        self._incoming_folder = root / "partial-uploads"
        self.scratch_folder = root / "worker-scratch"
        shutil.rmtree(self._incoming_folder, ignore_errors=True)
        remove_tree(self.scratch_folder)
        for draft in self.cache_folder.glob("draft-*"):  # of a worker that was killed
            shutil.rmtree(draft, ignore_errors=True)
        for folder in (self.blob_folder, self.cache_folder, self._incoming_folder):
            folder.mkdir(exist_ok=True)
        blobs = [
            (p.name, p.stat()) for p in self.blob_folder.iterdir() if _DIGEST.fullmatch(p.name)
        ]
        blobs.sort(key=lambda blob: blob[1].st_mtime_ns)
        self._sizes = OrderedDict((name, found.st_size) for name, found in blobs)
        # Blobs from an earlier run are hashed again before their first use.
        self._unchecked = set(self._sizes)
        self._holds: Counter[str] = Counter()
        self._arriving = 0
        # Deleting takes time for each file and each byte. This is the last that was asked for.
        self._deleter = ThreadPoolExecutor(1, "farcall-delete")
        self._deleting: Future[None] | None = None
        self._prepared: dict[tuple[str, int], int] = {}  # sizes, by name and inode
        # Asks a holder that can do without its blobs to let go, and says whether one did.
        self.reclaim: Callable[[], bool] = lambda: False
        self.size = sum(self._sizes.values())

    def close(self) -> None:
        if self._deleting is not None:
            self._deleting.result()
        remove_tree(self.scratch_folder)
        self._lock.close()

    async def find_missing(self, blobs: dict[str, int]) -> list[str]:
        for digest, size in blobs.items():
            check_digest(digest)
            if digest not in self._sizes:
                self._check_upload_size(size)
        if (total := sum(blobs.values())) > self._capacity:
            raise ResourceExhausted(
                f"{total:,} bytes do not fit a store of {self._capacity:,} (--max-store-size)"
            )
        await self.verify(blobs)
        return [digest for digest in blobs if not self._touch(digest)]

    async def verify(self, digests: Iterable[str]) -> None:
        """Drop those of the blobs that were damaged while no server ran."""
        for digest in self._unchecked.intersection(digests):
            intact = await asyncio.to_thread(is_intact, self.blob_folder / digest)
            if not intact and digest in self._unchecked:
                self._forget(digest)
                self._delete([digest])
            self._unchecked.discard(digest)

    async def add(self, digest: str, size: int, chunks: Chunks) -> None:
        check_digest(digest)
        self._check_upload_size(size)
        while not self.make_room(size):
            if not self.reclaim():
                raise ResourceExhausted(
                    f"the store has no room for {size:,} bytes: what sessions have loaded "
                    f"fills its {self._capacity:,} (--max-store-size)"
                )
        self._arriving += size
        folder = self._incoming_folder / secrets.token_hex(16)
        try:
            folder.mkdir()
            await self._receive(folder / digest, size, chunks)
            await self._await_deletions()  # An older copy may be among them.
            with suppress(OSError):  # If one is left, it goes with the folder.
                os.link(self.blob_folder / digest, folder / "replaced")
            (folder / digest).replace(self.blob_folder / digest)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise (ResourceExhausted if full else Unavailable)(
                f"the store's disk cannot take {size:,} bytes: {error.strerror}"
            ) from None
        finally:
            self._arriving -= size
            self._delete((), [folder])
        self.size += size - self._sizes.pop(digest, 0)
        self._sizes[digest] = size
        self._unchecked.discard(digest)

    async def _receive(self, path: Path, size: int, chunks: Chunks) -> None:
        hasher, received = hashlib.sha256(), 0
        with path.open("wb") as file:

            def take(chunk: bytes | memoryview) -> None:
                hasher.update(chunk)
                file.write(chunk)

            if size:  # A full disk shows now, before the transfer.
                await self._reserve(path, size)
            async for chunk in chunks:
                received += len(chunk)
                if received > size:
                    break
                await asyncio.to_thread(take, chunk)
            if received != size:
                raise InvalidArgument(f"a blob of {size} bytes was announced; {received} came")
            if hasher.hexdigest() != path.name:
                raise InvalidArgument(
                    f"the blob's SHA-256 is {hasher.hexdigest()}, not {path.name}"
                )
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())

    async def _reserve(self, path: Path, size: int) -> None:
        """The disk may be smaller than the store's limit. What is unused then makes way too."""
        while True:
            await self._await_deletions()
            try:
                return await asyncio.to_thread(_allocate, path, size)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                await asyncio.to_thread(os.truncate, path, 0)
                lacking = max(size - shutil.disk_usage(self.blob_folder).free, 1)
                if not (self._evict(lacking) or self.reclaim()):
                    raise

    def hold(self, digests: Collection[str]) -> None:
        """Keep the blobs from eviction until they are let go."""
        for digest in digests:
            check_digest(digest)
            if not self._touch(digest):
                raise NotFound(f"blob {digest} is not in the store; upload it")
        self._holds.update(digests)

    def size_of(self, digests: Iterable[str]) -> int:
        return sum(self._sizes.get(digest, 0) for digest in digests)

    def let_go(self, digests: Collection[str]) -> None:
        holds = self._holds
        for digest in digests:
            if (count := holds.pop(digest, 0)) > 1:
                holds[digest] = count - 1

    def make_room(self, size: int = 0) -> bool:
        """Evict until `size` more bytes fit within the limit, and say whether they do."""
        prepared = sum(self._measure_prepared().values())
        excess = self.size + prepared + self._arriving + size - self._capacity
        return excess <= 0 or self._evict(excess)

    def _measure_prepared(self) -> dict[tuple[str, int], int]:
        """Every upload and load asks, so an entry, which never changes, is walked only once."""
        known, self._prepared = self._prepared, {}
        with suppress(FileNotFoundError), os.scandir(self.cache_folder) as entries:
            for entry in entries:
                size = known.get(key := (entry.name, entry.inode()))
                if size is None or entry.name.startswith("draft-"):
                    size = _size_on_disk(Path(entry))
                self._prepared[key] = size
        return self._prepared

    def _evict(self, amount: int) -> bool:
        """Free that many bytes, or none. Prepared kernels go first: they need no upload."""
        folder, prepared = self.cache_folder, self._measure_prepared()
        unheld = [digest for digest in self._sizes if digest not in self._holds]
        if amount > self.size_of(unheld) + sum(prepared.values()):
            return False
        paths, digests = [], []
        for key in sorted(prepared, key=lambda key: _last_used(f"{folder}/{key[0]}")):
            if amount > 0:
                path = folder / key[0]
                with suppress(OSError):  # So that its name is free at once.
                    path = path.rename(self._incoming_folder / secrets.token_hex(16))
                paths.append(path)
                amount -= prepared.pop(key)
        for digest in unheld:
            if amount > 0:
                digests.append(digest)
                amount -= self._forget(digest)
        self._delete(digests, paths)
        return True

    def _delete(self, digests: Iterable[str], paths: Iterable[Path] = ()) -> None:
        def delete() -> None:
            for path in itertools.chain(paths, map(self.blob_folder.joinpath, digests)):
                with suppress(OSError):
                    remove_tree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()

        self._deleting = self._deleter.submit(delete)

    async def _await_deletions(self) -> None:
        while self._deleting is not None and not self._deleting.done():
            await asyncio.shield(asyncio.wrap_future(self._deleting))

    def _check_upload_size(self, size: int) -> None:
        if size > self._max_upload_size:
            raise ResourceExhausted(
                f"a blob of {size:,} bytes passes the limit of {self._max_upload_size:,} "
                "(--max-upload-size)"
            )

    def _touch(self, digest: str) -> bool:
        """Mark a blob as just used. The user may clear the cache folder at any time."""
        if digest not in self._sizes:
            return False
        try:
            os.utime(f"{self.blob_folder}/{digest}")  # A Path would take several times as long.
        except FileNotFoundError:
            self._forget(digest)
            return False
        self._sizes.move_to_end(digest)
        return True

    def _forget(self, digest: str) -> int:
        self._unchecked.discard(digest)
        size = self._sizes.pop(digest)
        self.size -= size
        return size


def is_intact(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == path.name
    except OSError:
        return False


def _allocate(path: Path, size: int) -> None:
    """With its own descriptor, since it may outlive a cancelled upload's."""
    with path.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, size)


def _size_on_disk(path: Path) -> int:
    try:
        return sum(part.stat().st_size for part in (path, *path.rglob("*")))
    except FileNotFoundError:  # A worker has just moved it into place.
        return 0


def _last_used(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except FileNotFoundError:
        return 0
