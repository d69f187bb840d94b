"""What all readers share: the records of one file, and several files one after another."""

import zlib
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from asyncpipe.calls.function import Function
from asyncpipe.calls.options import Calls
from asyncpipe.calls.stream import call_each
from asyncpipe.core import faults
from asyncpipe.core.chunk import After, Chunk, State, Stream, numbered
from asyncpipe.core.context import Context
from asyncpipe.core.errors import FormatError, StorageError
from asyncpipe.core.faults import OnError
from asyncpipe.core.history import History, noted
from asyncpipe.core.locations import identity, shown
from asyncpipe.core.node import Node, Plan
from asyncpipe.formats.base import Fault
from asyncpipe.index.layout import FileBlocks
from asyncpipe.lanes.cycle import interleave
from asyncpipe.lanes.opening import declare_lanes
from asyncpipe.lanes.pool import CALLS_AHEAD, Ahead, Interleaving
from asyncpipe.sources.files import ListFiles, note_unread
from asyncpipe.storage.config import File
from asyncpipe.tuning.controller import Tuning


class FileNode(Node):
    """The records of one file."""

    could_have_index = True
    record_limit = 0  # Its `max_record_size`, which decides what an index lists as damaged.

    def __init__(self, kind: str, file: File, on_error: OnError, **settings: Any) -> None:
        self.kind = kind
        super().__init__(file=identity(file), **settings)
        self.file, self.on_error = file, on_error
        self.declare_on_error(on_error)

    async def files(self, context: Context) -> list[File]:
        return [self.file]

    def blocks(self, context: Context) -> FileBlocks:
        """For `index=`."""
        raise NotImplementedError

    def with_version(self, context: Context, version: Any, chunk: Chunk) -> Chunk:
        """A replay may pass through the whole file, so its version goes into the history."""
        if not context.lineage.replayed:
            return chunk
        return Chunk(chunk.items, partial(_noted, self.settings["file"], version, chunk.after))

    async def skip(
        self,
        context: Context,
        skipped: int,
        problem: str | Exception,
        where: str,
        record: Any = None,
    ) -> int:
        """Reports a fault and, if the run goes on, gives the new hash of the faults skipped."""
        if isinstance(problem, StorageError):
            note_unread(context, self.file, problem)
        place = f"{shown(self.file)}, {where}"
        error = FormatError(f"{place}: {problem}") if isinstance(problem, str) else problem
        element = shown(self.file) if record is None else record
        await faults.report(context, self.on_error, error, element, f"in {place}")
        return zlib.crc32(where.encode(), skipped)


def located(fault: Fault) -> tuple[str | Exception, str]:
    """The problem, and where it is."""
    where = f"offset {fault.offset}" if fault.line is None else f"line {fault.line}"
    if fault.error is not None and fault.line is not None:
        where += f", {fault.cause}"
    return fault.error or fault.cause, where


def _noted(file: str, version: str, after: After, index: int) -> State:
    return noted(after(index), History.of_file(file, version))


class ReadFiles(Node):
    """One file after another, with the next ones opened early. `read(file, number)` reads one."""

    could_have_index = True

    def __init__(self, files: ListFiles, read: Callable[[File, int], FileNode]) -> None:
        model = read(File(""), 0)
        self.kind = model.kind
        super().__init__(files, **{k: v for k, v in model.settings.items() if k != "file"})
        self._read, self._how = read, Interleaving(Tuning())
        self.name, self.content = f"{model.kind}(files)", model.content
        self.declare(lossy=model.traits.lossy, shards=model.traits.shards)
        declare_lanes(self)

    def run(self, context: Context, state: State) -> Stream:
        return interleave(context, self, self._lanes, state, self._how)

    def _lanes(self, context: Context, state: State) -> Stream:
        function = Function(lambda pair: Plan(self._read(*pair)), is_ours=True, is_cheap=True)
        function = function._replace(ahead=context.learned(Ahead))
        calls = Calls("loop", buffer_size=CALLS_AHEAD)
        return call_each(context, self._numbered, state, function, calls)

    async def _numbered(self, context: Context, state: State) -> Stream:
        count, upstream = state or (0, None)
        async with aclosing(context.open_ahead(self.source, upstream)) as stream:
            async for files, after, _ in stream:
                pairs = [(file, number) for number, file in enumerate(files, count)]
                yield Chunk(pairs, partial(numbered, count, after))
                count += len(files)
