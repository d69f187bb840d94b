"""Reading one Parquet file, by the ranges of the chosen columns and row groups."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.core.ahead import ahead_on_thread
from asyncpipe.core.blocks import Block
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import StorageError
from asyncpipe.core.faults import OnError
from asyncpipe.core.history import without_note
from asyncpipe.core.threads import off_loop
from asyncpipe.formats import arrow, parquet
from asyncpipe.formats.parquet import DAMAGE, Decoder, Pieces, RowGroup
from asyncpipe.sources.records import FileNode
from asyncpipe.sources.waiting import unless_stopped
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import RandomFile, open_random

_Fetched = AsyncGenerator[tuple[RowGroup, Pieces | Exception], None]

_TAIL = 32 << 10  # Holds most footers, which saves a request.
_GROUPS_AHEAD = 4
_BATCHES_AHEAD = 2
_BYTES_AHEAD = 128 << 20
_RANGES_AT_ONCE = 16
_MOST_ARRAYS = 1 << 9  # Made in one pass of the loop.


class _State(NamedTuple):
    version: str | None = None
    group: int = 0
    given: int = 0  # Of its rows.
    skipped: int = 0  # A hash of the faults that were.


class _Batch(NamedTuple):
    """Rows of a group from `start` on, or the error that ended the group."""

    group: int
    start: int
    table: Any


class ReadParquet(FileNode):
    """`number` is the file's place in its list, so that the ranks take turns to start a file."""

    def __init__(
        self,
        columns: list[str] | None,
        batch_size: int | None,
        shard: tuple[int, int] | None,
        on_error: OnError,
        file: File,
        number: int = 0,
    ) -> None:
        settings = {"columns": columns, "batch_size": batch_size, "shard": shard}
        super().__init__("read_parquet", file, on_error, **settings)
        self._columns, self._batch_size = columns, batch_size
        self._ranks, index = shard or (1, 0)
        self._first = (index - number) % self._ranks
        if shard:
            self.declare(shards=(shard,))

    async def run(self, context: Context, state: State) -> Stream:
        version, first, given, skipped = _State(*without_note(state)[0] or ())
        try:
            file, decoder = await unless_stopped(context.stop, self._open, context, version)
        except DAMAGE as error:
            await self.skip(context, skipped, _problem(error), "footer")
            return
        own = decoder.groups[self._first :: self._ranks]
        groups = [g for g in own if g.rows and (g.number, g.rows) > (first, given)]
        # Buffered, so that a thread decodes the next batch while the loop works on this one.
        stream = self._batches(_fetched(context, file, groups), decoder, first, given)
        batches = Buffer(context, stream, 2)
        failed = None
        while chunk := await unless_stopped(context.stop, partial(batches.get, everything=False)):
            batch: _Batch = chunk.items[0]
            if batch.group == failed:
                continue
            try:
                for items, ends in self._elements(batch):
                    context.meter.failures_in_a_row = 0
                    after = partial(_state, file.version, batch.group, ends, skipped)
                    yield self.with_version(context, file.version, Chunk(items, after))
                    context.stop.check()
            except DAMAGE as error:
                failed = batch.group
                skipped = await self.skip(context, skipped, _problem(error), f"row group {failed}")

    async def _open(self, context: Context, version: str | None) -> tuple[RandomFile, Decoder]:
        file = await open_random(context, self.file, version=version)
        tail = await file.read(max(0, file.size - _TAIL), file.size)
        size = parquet.footer_size(tail, file.size)
        tail = await file.read(file.size - size, file.size - len(tail)) + tail
        return file, await off_loop(Decoder, tail[-size:], file.size, self._columns)

    async def _batches(self, fetched: _Fetched, decoder: Decoder, first: int, given: int) -> Stream:
        async with aclosing(fetched):
            async for group, pieces in fetched:
                start = given if group.number == first else 0
                try:
                    if isinstance(pieces, Exception):
                        raise pieces
                    tables = decoder.batches(group, pieces, start, self._batch_size or 1)
                    async with aclosing(ahead_on_thread(tables, _BATCHES_AHEAD)) as decoded:
                        async for table in decoded:
                            yield Chunk([_Batch(group.number, start, table)], NO_STATE)
                            start += len(table)
                except DAMAGE as error:
                    yield Chunk([_Batch(group.number, start, error)], NO_STATE)

    def _elements(self, batch: _Batch) -> Iterator[tuple[Block, Sequence[int]]]:
        """A few at a time, with how many rows of the group lie before each's end."""
        _, start, table = batch
        if isinstance(table, Exception):
            raise table
        rows, size = len(table), self._batch_size or 1
        fitting = arrow.rows_at_once(table)
        if self._batch_size is not None:
            fitting = min(fitting, size * _MOST_ARRAYS // table.num_columns)
        step = max(1, fitting // size) * size
        for at in range(0, rows, step):
            part = table.slice(at, step)
            stop = start + at + len(part)
            if self._batch_size is None:
                yield arrow.to_block(part), range(start + at + 1, stop + 1)
            else:
                parts = [part.slice(first, size) for first in range(0, len(part), size)]
                ends = [*range(start + at + size, stop, size), stop]
                yield list(map(arrow.to_arrays, parts)), ends


def _problem(error: Exception) -> str | Exception:
    return error if isinstance(error, StorageError) else str(error)


def _state(version: str, group: int, ends: Sequence[int], skipped: int, index: int) -> State:
    return _State(version, group, ends[index], skipped)


async def _fetched(context: Context, file: RandomFile, groups: list[RowGroup]) -> _Fetched:
    """Each group with its bytes, while the next few are on their way."""
    hold, limit = context.hold(), asyncio.Semaphore(_RANGES_AT_ONCE)

    async def fetch(start: int, stop: int, into: dict[int, Any]) -> None:
        try:
            async with limit:
                into[start] = await file.read(start, stop)
        except Exception as error:
            into[start] = error

    waiting = deque(groups)
    started: deque[tuple[RowGroup, dict[int, Any], list[asyncio.Task[None]]]] = deque()
    while waiting or started:
        while waiting and len(started) <= _GROUPS_AHEAD:
            size = waiting[0].size
            if started and size > min(hold.room, _BYTES_AHEAD - hold.size):
                break
            hold.set(hold.size + size)
            group, pieces = waiting.popleft(), dict[int, Any]()
            started.append(
                (group, pieces, [context.spawn(fetch(*r, pieces)) for r in group.ranges])
            )
        group, pieces, tasks = started.popleft()
        await asyncio.wait(tasks)
        yield group, next((p for p in pieces.values() if isinstance(p, Exception)), pieces)
        hold.set(hold.size - group.size)
