"""`cache`: the first complete pass is kept, pickled, so that no later stage can change it.

State: `[count, check]`, the same whether it is filling or serving. A run resumed without the cache
fills it from the start. Where errors are skipped upstream, that could give other elements, so
`check` is then a hash of upstream's state at the element; otherwise it is 0.
"""

import copyreg
import io
import logging
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from asyncpipe.cache.fingerprint import fingerprint
from asyncpipe.cache.stores import FileWriter, MemoryWriter, Stored, open_stored
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, Stream, join
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentTypeError, ElementError, StateError
from asyncpipe.core.faults import locate
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node
from asyncpipe.core.spans import checksum
from asyncpipe.core.threads import off_loop
from asyncpipe.sources.files import ListFiles, file_versions
from asyncpipe.storage.config import File, digest, identity, shown

T = TypeVar("T")

_FRAME_BYTES = 1 << 19
_FRAME_ELEMENTS = 1 << 13

logger = logging.getLogger("asyncpipe")


class Cache(Node):
    kind = "cache"
    replays = True

    def __init__(self, source: Node, path: str | os.PathLike[str] | None, key: Any) -> None:
        is_folder = isinstance(path, str | os.PathLike) and path != "" and "://" not in str(path)
        if path is not None and not is_folder:
            raise ArgumentTypeError(f"cache takes a local folder, or None for memory, not {path!r}")
        super().__init__(source)
        self._path = None
        if path is not None:
            # Ranks and splits can share a folder, since their arguments or sources differ.
            origins = [_origin(node) for node in source.walk() if not node.inputs]
            name = f"{digest(*source.signature(closing=False), origins)}.cache"
            self._path = Path(path).expanduser().absolute() / name
        self._key = key
        self._memory: Stored | None = None
        self.length, self.content = source.length, (key,)
        self.declare(varies="", needs_epoch="", reshuffled=False, live=False)

    async def run(self, context: Context, state: State) -> Stream:
        context = context.descend(epoch=0, numbered=True, path=(), rounds=0, replayed=True)
        done, check = state or (0, 0)
        listed = [await node.versions(context) for node in self._listings()]
        if (stored := await self._find(context, listed)) is None:
            position, stream = 0, self._fill(context, listed)
        else:
            position = max(0, done - 1)
            stream = self._serve(context, stored, position)
        async with aclosing(stream):
            async for chunk in stream:
                passed, position = done - position, position + len(chunk.items)
                # There is no check until a lane that may skip has opened, which may be early.
                arrives = check and 0 < passed <= len(chunk.items)
                if arrives and chunk.after(passed - 1)[1] not in (check, 0):
                    position = -1
                    break
                if passed < len(chunk.items):
                    yield chunk.cut(passed) if passed > 0 else chunk
                del chunk
        if position < done and not context.stop.requested:
            raise StateError(
                "cannot resume: the cache holds other elements than the saved run read. A file "
                "changed, or a skipped error did not recur. Start the epoch again with "
                "iterate(epoch=state['epoch'])"
            )

    async def _serve(self, context: Context, stored: Stored, position: int) -> Stream:
        frames = Buffer(context, _frames(context, stored, position))
        while (chunk := await frames.get(everything=False)) is not None:
            yield chunk
            del chunk

    def _listings(self) -> list[ListFiles]:
        return [node for node in self.walk() if self._path and isinstance(node, ListFiles)]

    async def _sources(self, listed: list[list[str]]) -> str:
        """A hash of what feeds a disk cache."""
        hash_of = partial(fingerprint, keyed=self._key is not None)
        return await off_loop(hash_of, self.source, self._key, listed) if self._path else ""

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
        """Whether all files that were read, also by lanes and fetch, are as they were."""
        if not stored.facts["files"]:
            return True
        files = [node.file for node in self.walk() if hasattr(node, "file")]
        for listing in self._listings():
            view = await listing.view(context)
            files += view.take(view.indices(0, view.length))
        known = {identity(file): file for file in files}
        storages = (getattr(node, "storage", None) for node in self.walk())
        storage = next(filter(None, storages), None)
        keys, names, versions = zip(*stored.facts["files"], strict=True)
        files = [
            known.get(key) or File(name, storage) for key, name in zip(keys, names, strict=True)
        ]
        if tuple(map(identity, files)) != keys:  # A URL whose query was not stored.
            return False
        try:
            return tuple(await file_versions(context, files)) == versions
        except OSError:
            return False

    async def _fill(self, context: Context, listed: list[list[str]]) -> Stream:
        sources = await self._sources(listed)
        filling = _Filling(context, self._path)
        files: dict[Any, str] = {}
        outer = context.files_read
        reading = context if self._path is None else context.replace(files_read=files)
        position = 0
        async for items, after, _ in reading.open(self.source, None):
            lossy = self.traits.lossy or context.meter.may_skip()
            checks = _checks(after, len(items)) if lossy else None
            await filling.add(items, checks)
            yield Chunk(items, partial(_filled, after, partial(_state, position, checks)))
            position += len(items)
            del items
        files = files.copy()  # A read that was abandoned on a thread may still add to it.
        if outer is not None:
            outer.update(files)
        if context.stop.requested:
            return
        facts = {
            # A function that counts its calls, or remembers things, has changed by now.
            "sources": [sources, await self._sources(listed)],
            "files": [[identity(file), shown(file), version] for file, version in files.items()],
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

    async def add(self, items: list[Any], checks: list[int] | None) -> None:
        if self._failed:
            return
        try:
            heavy = weigh_all(items) > _FRAME_BYTES
            entry = (items, checks)
            try:
                pickled = await off_loop(_by_name, entry) if heavy else _by_name(entry)
            except (pickle.PicklingError, AttributeError, TypeError):
                pickled = await off_loop(_by_value, entry)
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


def _origin(node: Node) -> Any:
    """A glob counts as written, so that a new match replaces its cache and leaves no old one."""
    if isinstance(node, ListFiles):
        return [identity(each) if isinstance(each, File) else each.pattern for each in node.entries]
    return node.length


def _by_name(entry: Any) -> bytes:
    """By value, a script's enum would come back as another class, whose members equal nothing."""
    if (tensor := getattr(sys.modules.get("torch"), "Tensor", None)) is None:
        return pickle.dumps(entry, 5)
    pickler = pickle.Pickler(stream := io.BytesIO(), 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, tensor: _reduce_tensor}
    pickler.dump(entry)
    return stream.getvalue()


def _reduce_tensor(tensor: Any) -> Any:
    """A row of a tensor would take all of that tensor's storage with it."""
    is_dense = tensor.layout is sys.modules["torch"].strided
    if is_dense and tensor.untyped_storage().nbytes() > tensor.nbytes:
        tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor.__reduce_ex__(5)


def _by_value(entry: Any) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(entry)  # type: ignore[no-any-return]


def _checks(after: After, count: int) -> list[int] | None:
    try:
        return [checksum(after(index)) for index in range(count)]
    except StateError:  # A live source, say: such a pipeline is never resumed.
        return None


async def _frames(context: Context, stored: Stored, position: int) -> Stream:
    start = 0
    for index, count in enumerate(stored.counts):
        if context.stop.requested:
            return
        if position < start + count:
            chunk = await off_loop(_load, stored, index, start)
            yield chunk.cut(position - start) if position > start else chunk
            del chunk
        start += count


def _load(stored: Stored, index: int, start: int) -> Chunk:
    frame = stored.frame(index)
    stream, chunks = io.BytesIO(frame), []
    while stream.tell() < len(frame):
        items, checks = pickle.load(stream)
        chunks.append(Chunk(items, partial(_state, start, checks)))
        start += len(items)
    return join(chunks)


def _filled(upstream: After, own: After, index: int) -> State:
    upstream(index)  # Raises if a lane cannot be resumed.
    return own(index)


def _state(start: int, checks: list[int] | None, index: int) -> State:
    return [start + index + 1, checks[index] if checks else 0]
