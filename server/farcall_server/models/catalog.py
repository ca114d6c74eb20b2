"""The models that a server offers, by name."""

import asyncio
import logging
from collections.abc import Awaitable, Iterator
from typing import TypeVar

from farcall_protos.v1.models_pb2 import ModelSpec, ModelStatus
from farcall_protos.v1.session_pb2 import ModelName
from farcall_server.models.model_store import ModelStore, Record
from farcall_server.models.version import Version
from farcall_server.state import ServerState
from farcall_session.models.specs import check_spec, find_version
from farcall_vm.errors import ResourceExhausted, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")


class Catalog:
    """The published models of a server, by name."""

    def __init__(self, state: ServerState, model_store: ModelStore) -> None:
        self.state = state
        self._model_store = model_store
        self._served: dict[str, Version] = {}
        self._changing = asyncio.Lock()
        for spec, number, blob_folder in model_store.read():
            version = self._served[spec.name] = Version(state, spec, blob_folder, was_served=True)
            version.serve_as(number, None)

    def __iter__(self) -> Iterator[Version]:
        return (version for _, version in sorted(self._served.items()))

    def find(self, wanted: ModelName) -> Version:
        return find_version(self._served, wanted)

    def statuses(self) -> list[ModelStatus]:
        return [version.status() for version in self]

    async def publish(self, spec: ModelSpec) -> ModelStatus:
        check_spec(spec)
        self._check_room(spec.name)
        version = await self._prepare(spec)
        try:
            await version.described()
            async with self._changing:
                self._check_room(spec.name)
                await _to_the_end(self._serve(version))
        finally:
            if not version.number:
                self._retire(version)
        return version.status()

    async def remove(self, name: str) -> None:
        async with self._changing:
            await _to_the_end(self._withdraw(self.find(ModelName(name=name))))

    def close(self) -> None:
        for version in self:
            version.close()

    def _check_room(self, name: str) -> None:
        if self.state.draining:
            raise Unavailable("the server is shutting down")
        if name not in self._served and len(self._served) >= self.state.settings.max_models:
            count = len(self._served)
            raise ResourceExhausted(f"the server has its limit of {count} models (--max-models)")

    async def _prepare(self, spec: ModelSpec) -> Version:
        """Copy the blobs out of the store, and start a worker on them."""
        store, digests = self.state.store, {spec.executable.digest, *spec.executable.blobs}
        await store.verify(digests)
        store.hold(digests)
        try:
            folder = self._model_store.new_folder(spec.name)
            try:
                blobs = [store.blob_folder / digest for digest in digests]
                await _to_the_end(asyncio.to_thread(self._model_store.fill, folder, blobs))
                return Version(self.state, spec, folder, was_served=False)
            except BaseException:
                self._model_store.discard(folder)
                raise
        finally:
            store.let_go(digests)

    async def _serve(self, version: Version) -> None:
        old = self._served.get(version.name)
        number = 1 if old is None else old.number + 1
        await asyncio.to_thread(
            self._model_store.commit, Record(version.spec, number, version.blob_folder)
        )
        version.serve_as(number, old)
        self._served[version.name] = version
        log.info("model published", extra={"model": version.name, "version": number})
        if old is not None:
            self._retire(old)

    async def _withdraw(self, version: Version) -> None:
        await asyncio.to_thread(self._model_store.remove, version.name)
        del self._served[version.name]
        log.info("model removed", extra={"model": version.name, "version": version.number})
        self._retire(version)

    def _retire(self, version: Version) -> None:
        version.retire(lambda: self._model_store.discard(version.blob_folder))


async def _to_the_end(work: Awaitable[T]) -> T:
    """Finish even if the client gives up, so that the disk and the catalog agree."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            await asyncio.wait([task])
