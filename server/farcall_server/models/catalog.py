"""The models that a server offers, by name."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from farcall_protos.v1.models_pb2 import ModelSpec, ModelStatus
from farcall_protos.v1.session_pb2 import ModelName
from farcall_server.bounds import MAX_ITEMS, check_limit, check_load
from farcall_server.models.model_store import ModelFolder, ModelStore
from farcall_server.models.retiring import Retiring
from farcall_server.models.version import Version
from farcall_server.state import ServerState
from farcall_session.frames import CHUNK_SIZE
from farcall_session.layouts import Named
from farcall_session.models.history import (
    History,
    after_publishing,
    after_rolling_back,
    changed_options,
    digests_of,
    find_kept,
    in_order,
)
from farcall_session.models.specs import check_spec, find_version
from farcall_vm.errors import NotFound, ResourceExhausted, Unavailable
from farcall_vm.formats.files import file_errors

log = logging.getLogger(__name__)

T = TypeVar("T")


class Catalog:
    """The published models of a server, by name."""

    def __init__(self, state: ServerState, model_store: ModelStore) -> None:
        self.state = state
        self.retiring = Retiring()
        self._model_store = model_store
        self._served: dict[str, Version] = {}
        self._folders = {folder.path.stem: folder for folder in model_store.read()}
        self._changing = asyncio.Lock()
        self._sweeps: set[asyncio.Task[None]] = set()
        for name, folder in self._folders.items():
            if folder.history:
                kept = folder.history[-1]
                self._hold(folder, kept.spec)
                self._served[name] = Version(state, kept.spec, folder.blob_folder, was_served=True)
                self._served[name].serve_as(kept, None)

    def __iter__(self) -> Iterator[Version]:
        return (version for _, version in sorted(self._served.items()))

    def find(self, wanted: ModelName | Named) -> Version:
        return find_version(self._served, wanted)

    def status(self, version: Version) -> ModelStatus:
        status = version.status()
        if self._served.get(version.name) is version:
            status.kept.extend(in_order(self._folders[version.name].history))
        return status

    def statuses(self) -> list[ModelStatus]:
        return list(map(self.status, self))

    async def publish(self, spec: ModelSpec) -> ModelStatus:
        check_load(spec.executable)
        check_limit(len(spec.batching.pad), MAX_ITEMS, "padded inputs")
        check_spec(spec)
        self._check_room(spec.name)
        store, digests = self.state.store, digests_of(spec)
        await store.verify(digests)
        with ExitStack() as unserved:
            store.hold(digests)
            try:
                if (folder := self._folders.get(spec.name)) is None:
                    folder = self._folders[spec.name] = self._model_store.new_folder(spec.name)
                self._hold(folder, spec)
                unserved.callback(self._let_go, folder, spec)
                await _on_disk(folder, folder.add_blobs, store.blob_folder, digests)
            finally:
                store.let_go(digests)
            version = Version(self.state, spec, folder.blob_folder, was_served=False)
            unserved.pop_all()
        most = self.state.settings.keep_versions
        return await self._serve(version, "published", lambda h: after_publishing(h, spec, most))

    async def rollback(self, wanted: ModelName) -> ModelStatus:
        served, folder = self.find(ModelName(name=wanted.name)), self._folders[wanted.name]
        self._check_room(wanted.name)
        if not folder.history:
            raise NotFound(f"the model {wanted.name!r} is being removed")
        kept = find_kept(folder.history, wanted.version)
        if kept.version == served.number:
            return self.status(served)
        version = Version(self.state, kept.spec, folder.blob_folder, was_served=True)
        self._hold(folder, kept.spec)
        return await self._serve(version, "rolled back", lambda h: after_rolling_back(h, kept))

    async def remove(self, name: str) -> None:
        async def withdraw(version: Version) -> None:
            await _on_disk(folder := self._folders[name], folder.commit, [])
            del self._served[name]
            log.info("model removed", extra={"model": name, "version": version.number})
            self._retire(version)

        async with self._changing:
            await _to_the_end(withdraw(self.find(ModelName(name=name))))

    async def copy_to_store(self, wanted: ModelName) -> ModelStatus:
        """Put a model's blobs among the uploads again, from where a session can load them."""
        version, store = self.find(wanted), self.state.store
        folder = self._folders[version.name]
        self._hold(folder, version.spec)
        try:
            with file_errors("read", folder.blob_folder):
                sizes = await asyncio.to_thread(_sizes_of, folder.blob_folder, version.spec)
                for digest in await store.find_missing(sizes):
                    await store.add(digest, sizes[digest], _chunks(folder.blob_folder / digest))
        finally:
            self._let_go(folder, version.spec)
        return self.status(version)

    def close(self) -> None:
        for version in (*self, *self.retiring):
            version.close()

    def _check_room(self, name: str) -> None:
        if self.state.draining:
            raise Unavailable("the server is shutting down")
        if name not in self._served and len(self._served) >= self.state.settings.max_models:
            count = len(self._served)
            raise ResourceExhausted(f"the server has its limit of {count} models (--max-models)")

    async def _serve(
        self, version: Version, verb: str, change: Callable[[History], History]
    ) -> ModelStatus:
        """Once the version has loaded, change the history to one that ends with it."""
        name, folder = version.name, self._folders[version.name]

        async def switch() -> ModelStatus:
            await _on_disk(folder, folder.commit, history := change(folder.history))
            old, self._served[name] = self._served.get(name), version
            version.serve_as(history[-1], old)
            status, fields = self.status(version), dict(version.supervisor.owner)
            if old is not None:
                self._retire(old)
                if changes := changed_options(old.spec, version.spec):
                    status.changed_options[:] = fields["changed"] = changes
            log.info(f"model {verb}", extra=fields)
            return status

        try:
            await version.described()
            async with self._changing:
                self._check_room(name)
                return await _to_the_end(switch())
        finally:
            if not version.number:
                self._retire(version)

    def _retire(self, version: Version) -> None:
        folder = self._folders[version.name]
        self.retiring.add(version, lambda: self._let_go(folder, version.spec))

    def _hold(self, folder: ModelFolder, spec: ModelSpec) -> None:
        folder.holds.update(digests_of(spec))

    def _let_go(self, folder: ModelFolder, spec: ModelSpec) -> None:
        folder.holds -= Counter(digests_of(spec))
        self._sweeps.add(task := asyncio.create_task(self._sweep(folder)))
        task.add_done_callback(self._sweeps.discard)

    async def _sweep(self, folder: ModelFolder) -> None:
        async with folder.lock:
            await _to_the_end(asyncio.to_thread(folder.sweep, set(folder.holds)))
        if folder.is_empty and self._folders.get(folder.path.stem) is folder:
            del self._folders[folder.path.stem]


async def _on_disk(folder: ModelFolder, change: Callable[..., None], *args: object) -> None:
    async with folder.lock:
        await _to_the_end(asyncio.to_thread(change, *args))


def _sizes_of(folder: Path, spec: ModelSpec) -> dict[str, int]:
    return {digest: (folder / digest).stat().st_size for digest in digests_of(spec)}


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
            yield chunk


async def _to_the_end(work: Awaitable[T]) -> T:
    """Finish even if the client gives up, so that the disk and the catalog agree."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            await asyncio.wait([task])
