"""The cache of prepared kernels, as confined workers get at it.

A worker has run a client's calls, so nothing that it writes is kept. An entry is made by a
preparer: a fresh process that is given only the entry's recipe and the blobs that this names.
A graph that takes its preparer over can thus spoil no entry but its own.
"""

import asyncio
import logging
import os
import shutil
import socket
import stat
from contextlib import suppress
from pathlib import Path

from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.state import ServerState
from farcall_server.workers.confinement import WorkerFolder
from farcall_server.workers.files import Blobs, create_folder, link_folder, remove_later
from farcall_server.workers.memory import INTERPRETER_MEMORY, memory_beyond
from farcall_server.workers.pulse import Pulse
from farcall_server.workers.questions import Answer, Questions
from farcall_server.workers.scratch_watch import MAX_SCRATCH_SIZE, Writer
from farcall_server.workers.template_messages import Command
from farcall_vm.engines.recipes import MAX_GROWTH, Recipe
from farcall_vm.errors import Error, ResourceExhausted, Timeout, Unavailable

log = logging.getLogger(__name__)

_WATCH_PERIOD = 0.05
_MOST_FILES = 16


class PreparedKernels:
    """One worker's loans from the cache, which last until its load ends."""

    def __init__(self, state: ServerState, blobs: Blobs, folder: WorkerFolder) -> None:
        self._state = state
        self._blobs = blobs
        self._folder = folder
        self._lent: set[str] = set()

    async def lend(self, wanted: WorkerQuestion.Prepared) -> None:
        """If this fails, the worker finds no entry and prepares the graph for itself."""
        recipe, store = Recipe.decode(wanted.recipe), self._state.store
        with suppress(OSError, Error):
            self._blobs.check(recipe.digests)
            entry = store.cache_folder / recipe.key
            if wanted.build:
                await self._build(recipe, entry)
            os.utime(entry)  # The store evicts the entries least recently used.
            self._lent.add(recipe.key)
            await asyncio.to_thread(link_folder, entry, self._folder.prepared / recipe.key)
            if wanted.build:  # A worker need never say that its load has ended.
                store.make_room()

    def take_back(self) -> Answer:
        return self._unlink() if self._lent else None

    async def _unlink(self) -> None:
        """What the worker has mapped stays. Links would keep evicted entries on the disk."""
        while self._lent:
            await asyncio.to_thread(shutil.rmtree, self._folder.prepared / self._lent.pop(), True)

    async def _build(self, recipe: Recipe, entry: Path) -> None:
        blobs = Blobs(self._blobs.folder, lambda: recipe.digests)
        # A checked graph may hold a second copy of some of its weights.
        room = 2 * MAX_GROWTH * await asyncio.to_thread(_size_of, recipe, blobs.folder)
        preparer = _Preparer(self._state, recipe, blobs, room)
        try:
            await preparer.wait()
            await asyncio.to_thread(_adopt, preparer.folder, recipe, room, entry)
        finally:
            preparer.close()


def _size_of(recipe: Recipe, blob_folder: Path) -> int:
    return sum((blob_folder / digest).stat().st_size for digest in set(recipe.digests))


def _adopt(folder: WorkerFolder, recipe: Recipe, room: int, entry: Path) -> None:
    """Move what a preparer has left into the cache, if it is a few plain files of a fair size."""
    made = folder.scratch / recipe.key
    if not stat.S_ISDIR(made.lstat().st_mode):
        return
    with os.scandir(made) as files:
        for count, file in enumerate(files):
            found = file.stat(follow_symlinks=False)
            room -= max(found.st_size, found.st_blocks * 512)
            is_plain = found.st_mode & ~0o777 == stat.S_IFREG  # and so not set-user-id
            if count == _MOST_FILES or room < 0 or not is_plain:
                return
    with suppress(FileNotFoundError):  # One that a worker has found damaged.
        entry.rename(folder.path / "replaced")
    made.rename(entry)


class _Preparer:
    """The front's hold on one preparer process, with a worker's limits on memory and time."""

    def __init__(self, state: ServerState, recipe: Recipe, blobs: Blobs, room: int) -> None:
        self._state = state
        self._room = room
        self._pid = 0
        self._killed_for: Error | None = None
        self._pulse: Pulse | None = None
        self._is_wanted = True
        self._ended = asyncio.Event()
        ours, theirs = socket.socketpair()
        self.folder = create_folder(state.store.scratch_folder)
        with theirs:
            how = Command.START_PREPARER
            self._number = state.spawner.start(self, [theirs.fileno()], how, self.folder)
        self._questions = Questions(ours, lambda asked: blobs.open(asked.blobs.digests), self._kill)
        self._questions.pipe.write(recipe.encode())

    async def wait(self) -> None:
        """Until it has ended, and so can change nothing that it wrote."""
        settings, loop = self._state.settings, asyncio.get_running_loop()
        most_memory = settings.max_session_memory + INTERPRETER_MEMORY
        deadline = loop.time() + settings.max_call_time
        while not self._ended.is_set():
            if self._pulse is not None and (freeze := self._pulse.check()):
                self._kill(Unavailable(freeze.value))
            elif self._memory() > most_memory:
                self._kill(ResourceExhausted("it passed --max-session-memory"))
            elif loop.time() > deadline:
                self._kill(Timeout("it passed --max-call-time"))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _WATCH_PERIOD)

    def close(self) -> None:
        self._is_wanted = False
        self._questions.close()
        remove_later(self.folder.path) if self._ended.is_set() else self._kill()

    def started(self, pid: int) -> None:
        self._pid, self._pulse = pid, Pulse(pid, self._state.settings, lambda: None)
        writer = Writer(pid, self._kill, MAX_SCRATCH_SIZE + self._room)
        self._state.scratch.writers[self.folder.scratch] = writer

    def ended(self, exit_code: int, reason: Error | None = None) -> None:
        self._ended.set()
        self._state.scratch.writers.pop(self.folder.scratch, None)
        if self._killed_for is not None:
            log.warning(
                "preparer killed", extra={"pid": self._pid, "reason": str(self._killed_for)}
            )
        if not self._is_wanted:
            remove_later(self.folder.path)

    def _kill(self, reason: Error | None = None) -> None:
        self._killed_for = self._killed_for or reason
        self._state.spawner.kill(self._number)

    def _memory(self) -> int:
        return memory_beyond(self._state.spawner.ready.base_memory, self._pid)
