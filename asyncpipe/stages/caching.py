"""`cache`: the first complete pass is kept, pickled, so that no later stage can change it.

State while it fills: `["fill", upstream's]`. A run resumed there goes on without caching.
State while it serves: `["read", count, which pass]`. If the cache is gone it is built again first.
"""

import asyncio
import importlib
import io
import logging
import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import Chunk, State, Stream, tagged
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentTypeError, ElementError, StateError, StorageError
from asyncpipe.core.faults import locate
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.meter import Meter
from asyncpipe.core.node import Node
from asyncpipe.core.spans import checksum
from asyncpipe.core.threads import off_loop
from asyncpipe.stages.cache_stores import FileWriter, MemoryWriter, Stored, open_stored
from asyncpipe.stages.files import ListFiles
from asyncpipe.stages.fingerprint import fingerprint
from asyncpipe.storage.config import File, digest, identity, shown
from asyncpipe.storage.reader import file_version

T = TypeVar("T")

_FRAME_BYTES = 1 << 19
_FRAME_ELEMENTS = 1 << 13
_CHECKS_AT_ONCE = 64

logger = logging.getLogger("asyncpipe")


class Cache(Node):
    kind = "cache"

    def __init__(self, source: Node, path: str | os.PathLike[str] | None, key: Any) -> None:
        if path is not None and (not isinstance(path, str | os.PathLike) or "://" in str(path)):
            raise ArgumentTypeError(f"cache takes a local folder, or None for memory, not {path!r}")
        self.replays = path is None
        super().__init__(source)
        self._path = None
        if path is not None:
            # Ranks and splits can share a folder, since their stages' arguments differ.
            name = f"{digest(*source.signature(closing=False))}.cache"
            self._path = Path(path).expanduser().absolute() / name
        self._key = key
        self._memory: Stored | None = None
        self.length, self.content = source.length, (key,)
        self.declare(varies="", needs_epoch="", reshuffled=False, live=False)

    async def run(self, context: Context, state: State) -> Stream:
        context = context.descend(epoch=0, numbered=True, path=(), rounds=0, replayed=True)
        if state is not None and state[0] == "fill":
            async for items, after, _ in context.open(self.source, state[1]):
                yield Chunk(items, partial(tagged, "fill", after))
            return
        listed = [await node.versions(context) for node in self._listings()]
        stored = await self._find(context, listed)
        if stored is None:
            async for chunk in self._fill(context, listed):
                if state is None:
                    yield chunk
                del chunk
            if state is None or context.stop.requested:
                return
            stored = await self._find(context, listed)
        if stored is None or (state is not None and state[2] != stored.facts["pass"]):
            raise StateError(
                "cannot resume: the cache was built again and holds other elements than the saved "
                "run read. Start the epoch again with iterate(epoch=state['epoch'])"
            )
        frames = Buffer(context, _frames(context, stored, state[1] if state else 0))
        context.scope.defer(frames.release)
        while (ready := await frames.get(everything=False)) is not None:
            yield ready
            del ready

    def _listings(self) -> list[ListFiles]:
        return [node for node in self.walk() if self._path and isinstance(node, ListFiles)]

    async def _sources(self, listed: list[list[str]]) -> str:
        """A hash of what feeds a disk cache."""
        return await off_loop(fingerprint, self.source, self._key, listed) if self._path else ""

    async def _find(self, context: Context, listed: list[list[str]]) -> Stored | None:
        if self._path is None:
            return self._memory
        stored = await off_loop(open_stored, self._path)
        if stored is not None:
            context.scope.defer(stored.close)
            same = await self._sources(listed) in stored.facts["sources"]
            if same and await self._unchanged(context, stored):
                return stored
            logger.info("building the cache %s again: what feeds it has changed", self._path)
        return None

    async def _unchanged(self, context: Context, stored: Stored) -> bool:
        """Whether the files that were read, also by lanes and by fetch, still have their versions."""
        files = [node.file for node in self.walk() if hasattr(node, "file")]
        for listing in self._listings():
            view = await listing.view(context)
            files += view.take(view.indices(0, view.length))
        known = {identity(file): file for file in files}
        storages = (getattr(node, "storage", None) for node in self.walk())
        storage = next(filter(None, storages), None)
        read = iter(stored.facts["files"])
        changed = []

        async def check() -> None:
            for key, name, version in read:
                file = known.get(key) or File(name, storage)
                try:
                    same = identity(file) == key and await file_version(context, file) == version
                except (StorageError, OSError):
                    same = False
                if not same or changed:
                    changed.append(name)
                    return

        await asyncio.gather(*(context.spawn(check()) for _ in range(_CHECKS_AT_ONCE)))
        return not changed

    async def _fill(self, context: Context, listed: list[list[str]]) -> Stream:
        sources = await self._sources(listed)
        filling = _Filling(context, self._path)
        files: dict[Any, str] = {}
        outer = context.files_read
        reading = context if self._path is None else context.replace(files_read=files)
        last = None
        async for items, after, _ in reading.open(self.source, None):
            await filling.add(items)
            last = partial(after, len(items) - 1)
            yield Chunk(items, partial(tagged, "fill", after))
            del items
        if outer is not None:
            outer.update(files)
        if context.stop.requested:
            return
        try:
            ending = checksum([last and last(), _skipped(context.meter)])
        except StateError:  # No other pass can be told to be the same.
            ending = int.from_bytes(os.urandom(4))
        facts = {
            # A function that counts its calls, or remembers things, has changed by now.
            "sources": [sources, await self._sources(listed)],
            "files": [[identity(file), shown(file), version] for file, version in files.items()],
            "pass": int.from_bytes(os.urandom(4)) if self.traits.unordered else ending,
        }
        self._memory = await filling.commit(facts)


class _Filling:
    """Gathers pickles into frames. If the disk fails, the pass goes on without a cache."""

    def __init__(self, context: Context, path: Path | None) -> None:
        self._context, self._path = context, path
        self._writer = MemoryWriter() if path is None else None
        self._failed = False
        self._pickles: list[bytes] = []
        self._bytes = self._count = self._position = 0
        context.scope.defer(self._discard)

    async def add(self, items: list[Any]) -> None:
        if self._failed:
            return
        if not self._position:
            self._dumps = (await off_loop(importlib.import_module, "cloudpickle")).dumps
        try:
            heavy = weigh_all(items) > _FRAME_BYTES
            pickled = await off_loop(self._dumps, items) if heavy else self._dumps(items)
        except Exception as error:
            problem = ElementError(f"cache() needs elements that can be pickled: {error}")
            raise locate(problem, self._context, f"from element {self._position} on") from error
        self._pickles.append(pickled)
        self._bytes, self._count = self._bytes + len(pickled), self._count + len(items)
        self._position += len(items)
        if self._bytes >= _FRAME_BYTES or self._count >= _FRAME_ELEMENTS:
            await self._flush()

    async def _flush(self) -> None:
        frame, count = b"".join(self._pickles), self._count
        self._pickles, self._bytes, self._count = [], 0, 0
        await self._write(lambda writer: writer.write(frame, count))

    async def commit(self, facts: dict[str, Any]) -> Stored | None:
        if self._pickles:
            await self._flush()
        return await self._write(lambda writer: writer.commit(facts))

    async def _write(self, action: Callable[[MemoryWriter], T]) -> T | None:
        if self._failed:
            return None
        try:
            if self._writer is None:
                assert self._path is not None
                self._writer = await off_loop(FileWriter, self._path)
            return await off_loop(action, self._writer) if self._path else action(self._writer)
        except OSError as error:
            logger.warning("cannot write the cache %s, so going on without: %s", self._path, error)
            self._failed = True
            await self._discard()
            return None

    async def _discard(self) -> None:
        if self._path is not None and self._writer is not None:
            await off_loop(self._writer.discard)


def _skipped(meter: Meter) -> int:
    return meter.skipped + sum(map(_skipped, meter.children.values()))


async def _frames(context: Context, stored: Stored, position: int) -> Stream:
    start = 0
    for index, count in enumerate(stored.counts):
        if context.stop.requested:
            return
        if position < start + count:
            items = (await off_loop(_load, stored, index))[position - start :]
            yield Chunk(items, partial(_reading, position, stored.facts["pass"]))
            position = start + count
        start += count


def _load(stored: Stored, index: int) -> list[Any]:
    frame = stored.frame(index)
    stream, items = io.BytesIO(frame), []
    while stream.tell() < len(frame):
        items += pickle.load(stream)
    return items


def _reading(position: int, which: int, index: int) -> State:
    return ["read", position + index + 1, which]
