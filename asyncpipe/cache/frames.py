"""Elements to frames of pickles, and back. Each pickle is an `Entry`, as a plain tuple."""

import copyreg
import functools
import io
import logging
import pickle
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from asyncpipe.cache.stores import FileWriter, MemoryWriter, Stored
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream, join
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError, StateError
from asyncpipe.core.faults import locate
from asyncpipe.core.history import (
    History,
    checksum,
    history_of,
    noted,
)
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.threads import off_loop, off_loop_if
from asyncpipe.elements.tabulating import as_table

T = TypeVar("T")

_FRAME_BYTES = 1 << 19
_FRAME_ELEMENTS = 1 << 13

logger = logging.getLogger("asyncpipe")


class CacheState(NamedTuple):
    """The same whether the cache is filling or serving."""

    given: int = 0
    check: int = 0  # Where errors are skipped upstream, a hash of the state there.


class Entry(NamedTuple):
    items: Block  # On disk always a list, so that the format names none of our classes.
    checks: list[int] | None
    # Upstream's history, from each index at which it changes. Version 1 has none.
    histories: Sequence[tuple[int, tuple[int, ...]]] = ((0, History(gaps=1)),)

    @classmethod
    def of(cls, chunk: Chunk, *, is_lossy: bool, reads_files: bool) -> "Entry":
        count, after = len(chunk.items), chunk.after
        try:
            checks = [checksum(after(index)) for index in range(count)] if is_lossy else None
            histories = _changes(after, count, is_lossy) if reads_files or is_lossy else ()
            return cls(chunk.items, checks, histories)
        except StateError:  # A live source, say: such a pipeline is never resumed.
            return cls(chunk.items, None, ())

    def chunk(self, start: int) -> Chunk:
        return Chunk(self.items, partial(_state, start, self.checks, self.histories))


def _changes(after: After, count: int, is_lossy: bool) -> list[tuple[int, tuple[int, ...]]]:
    """A history never returns to an earlier value, so halving finds where it changes."""

    @functools.cache
    def history_at(index: int) -> tuple[int, ...]:
        history = history_of(after(index))
        return tuple(history if is_lossy else history._replace(endings=0))  # They change often.

    changes, stretches = [0], [(0, count - 1)]
    while stretches:
        first, last = stretches.pop()
        if history_at(first) == history_at(last):
            continue
        if last == first + 1:
            changes.append(last)
        else:
            stretches += [((first + last) // 2, last), (first, (first + last) // 2)]
    return [(index, history_at(index)) for index in changes]


def _state(start: int, checks: list[int] | None, histories: Any, index: int) -> State:
    state = CacheState(start + index + 1, checks[index] if checks else 0)
    latest = bisect_right(histories, index, key=lambda change: change[0])
    return noted(state, History(*histories[latest - 1][1])) if latest else state


class Filling:
    """Gathers pickles into frames. If the disk fails, the pass goes on without a cache."""

    def __init__(self, context: Context, path: Path | None, *, as_columns: bool) -> None:
        self._context, self._path, self._as_columns = context, path, as_columns
        self._writer = MemoryWriter() if path is None else None
        self._failed = False
        self._pickles: list[bytes] = []
        self._bytes = self._count = self._position = 0
        context.scope.defer(self._discard)

    async def add(self, entry: Entry) -> None:
        if self._failed:
            return
        items = entry.items
        if self._as_columns and isinstance(items, list):
            items = as_table(items, flat=True)
        fields = tuple(entry._replace(items=items))
        try:
            heavy = weigh_all(items) > _FRAME_BYTES
            try:
                pickled = await off_loop_if(heavy, _by_name, fields)
            except (pickle.PicklingError, AttributeError, TypeError):
                pickled = await off_loop(_by_value, fields)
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
            return await off_loop_if(self._path, action, self._writer)
        except OSError as error:
            logger.warning("cannot write the cache %s, so going on without: %s", self._path, error)
            self._failed = True
            await self._discard()
            return None

    async def _discard(self) -> None:
        if self._path is not None and self._writer is not None:
            await off_loop(self._writer.discard)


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


async def read_frames(context: Context, stored: Stored, position: int) -> Stream:
    start = 0
    for index, count in enumerate(stored.counts):
        context.stop.check()
        if position < start + count:
            chunk = await off_loop(_load, stored, index, start)
            yield chunk.cut(position - start) if position > start else chunk
            del chunk
        start += count


def _load(stored: Stored, index: int, start: int) -> Chunk:
    frame = stored.frame(index)
    stream, chunks = io.BytesIO(frame), []
    while stream.tell() < len(frame):
        chunks.append(Entry(*pickle.load(stream)).chunk(start))
        start += len(chunks[-1].items)
    return join(chunks)
