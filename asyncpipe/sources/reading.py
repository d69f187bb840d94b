"""Reading one file in any stream format."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import aclosing
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream, join
from asyncpipe.core.context import Context
from asyncpipe.core.errors import FormatError, StorageError
from asyncpipe.core.faults import OnError
from asyncpipe.core.history import without_note
from asyncpipe.core.locations import is_local, shown
from asyncpipe.core.node import WholeReader
from asyncpipe.core.threads import POOL, off_loop
from asyncpipe.formats.base import (
    PARSE_BYTES,
    Fault,
    Format,
    Job,
    Output,
    Position,
    Records,
    Source,
    run_jobs,
)
from asyncpipe.formats.compression import HEAD_SIZE, MOST_OUTPUT, Inflater
from asyncpipe.formats.text import transcoder
from asyncpipe.sources.records import FileNode
from asyncpipe.sources.waiting import unless_stopped
from asyncpipe.storage import local
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import OpenFile, open_file

Blocks = AsyncGenerator[bytes, None]

_FIRST_BYTES = 64 << 10
_FEWEST_BYTES = 4 << 10
_ON_LOOP_BYTES = 32 << 10  # So small a file is parsed sooner than a thread would answer.
_JOBS_AHEAD = 2
_JOB_GROWTH = 4  # About how many times its text a job holds: copies, offsets and columns.
_PIECE_BYTES = 128 << 10  # What taking one output of a job counts as, in the loop's work.


class _State(NamedTuple):
    version: str | None = None
    seeks: bool = False
    offset: int = 0  # In inflated bytes, so a compressed file resumes by inflating up to there.
    line: int = 0
    skipped: int = 0  # A hash of the faults that were.


class _BlockSize:
    size = _FIRST_BYTES


class ReadStream(FileNode):
    def __init__(
        self, form: Format, limit: int, on_error: OnError, file: File, number: int = 0
    ) -> None:
        super().__init__(form.kind, file, on_error, **form.settings)
        self._format, self._limit, self.content = form, limit, form.content

    def whole_reader(self) -> WholeReader | None:
        is_plain = is_local(self.file) and self._format.encoding == "utf-8" and not self.content
        return self._read_whole if is_plain else None

    def _read_whole(self, context: Context) -> list[Chunk] | None:
        if (small := local.read_small(self.file, _FIRST_BYTES)) is None:
            return None
        (rest, version), source, records = small, Source(self._limit), []
        if codec := self._format.codec(rest[:HEAD_SIZE]):
            inflater = Inflater(codec)
            inflater.feed(rest)
            rest = inflater.inflate()
            if not inflater.hungry:
                return None
            inflater.finish()
        if len(rest) > min(PARSE_BYTES, self._limit):
            return None
        for output in run_jobs(self._format.parse(source, Position(), shown(self.file))):
            if output is None:
                source.view, source.ended, rest = memoryview(rest), not rest, b""
            elif isinstance(output, Fault):
                return None
            else:
                records.append(output)
        if context.files_read is not None:
            context.files_read[self.file] = version
        chunks = _chunks(records, version, codec is None, 0)
        return [self.with_version(context, version, chunk) for chunk in chunks]

    async def run(self, context: Context, state: State) -> Stream:
        version, seeks, offset, line, skipped = _State(*without_note(state)[0] or ())
        source = Source(self._limit)
        feed = _Feed(context, self.file, self._format, version, seeks)
        parser = self._format.parse(source, Position(offset, line), shown(self.file))
        async with aclosing(
            _Parsing(context, self._format, feed, source, parser).outputs()
        ) as each:
            async for output in each:
                if isinstance(output, Fault):
                    skipped = await self._skip(context, skipped, output)
                else:
                    chunk = join(_chunks(output, feed.version, feed.seeks, skipped))
                    context.meter.failures_in_a_row = 0
                    yield self.with_version(context, feed.version, chunk)
                    del chunk
                del output

    async def _skip(self, context: Context, skipped: int, fault: Fault) -> int:
        where = f"offset {fault.offset}" if fault.line is None else f"line {fault.line}"
        cause = fault.cause
        if fault.last and self.on_error != "raise":
            cause += ". The rest of the file is not read"
        if fault.error is not None and fault.line is not None:
            where += f", {cause}"
        return await self.skip(context, skipped, fault.error or cause, where, fault.record)


def _chunks(
    records: Iterable[Records], version: str | None, seeks: bool, skipped: int
) -> list[Chunk]:
    return [Chunk(items, partial(_state, version, seeks, skipped, *at)) for items, *at in records]


def _state(
    version: str | None, seeks: bool, skipped: int, ends: Any, lines: Any, index: int
) -> State:
    line = 0 if lines is None else int(lines[index])
    return _State(version, seeks, int(ends[index]), line, skipped)


class _Started(NamedTuple):
    """A job on its thread."""

    outputs: Future[Iterable[Records | Fault]]
    nbytes: int


class _Parsing:
    """Drives a parser over one file, on the loop or on threads."""

    def __init__(
        self,
        context: Context,
        form: Format,
        feed: "_Feed",
        source: Source,
        parser: Iterator[Output | None],
    ) -> None:
        self._context, self._format, self._feed = context, form, feed
        self._source, self._parser = source, parser

    async def outputs(self) -> AsyncGenerator[list[Records] | Fault, None]:
        """The faults, and between them the records that should travel as one chunk."""
        context, source = self._context, self._source
        outputs = self._whole_step()
        while True:
            count = 0
            for kind, run in groupby(outputs, type):
                if kind is Records:
                    records = list(run)
                    count += sum(len(each.items) for each in records)
                    yield records
                    del records
                elif kind is Fault:
                    for fault in run:
                        yield fault
            if not outputs or outputs[-1] is not None:
                return
            del outputs, run
            if fault := await self._show(count):
                yield fault
                return
            if self._format.parses_off_loop and source.offset + len(source.view) > _ON_LOOP_BYTES:
                break
            await context.shared.wait_to_parse(len(source.view))
            outputs = (
                await off_loop(self._whole_step) if self._format.content else self._whole_step()
            )
        ahead = Buffer(context, self._start_jobs(), _JOBS_AHEAD)
        while chunk := await ahead.get(everything=False):
            (work,) = chunk.items
            done = await asyncio.wrap_future(work.outputs) if type(work) is _Started else [work]
            for output in done:
                context.stop.check()
                yield output if isinstance(output, Fault) else [output]
                del output
                await context.shared.wait_to_parse(_PIECE_BYTES)
            del chunk, work, done

    async def _start_jobs(self) -> Stream:
        """The rest of the parser's outputs, one in each chunk, with the jobs started."""
        while True:
            count = 0
            for output in await off_loop(self._step):
                if output is None:
                    break
                if isinstance(output, Job):
                    count += output.records
                    output = _Started(POOL.submit(output.run), _JOB_GROWTH * output.nbytes)
                yield Chunk([output], NO_STATE)
            else:
                return
            if fault := await self._show(count):
                yield Chunk([fault], NO_STATE)
                return

    def _step(self) -> list[Any]:
        """What the bytes in view give, ending in None unless the file is done."""
        return list(_until_starved(self._parser))

    def _whole_step(self) -> list[Any]:
        return list(run_jobs(_until_starved(self._parser)))

    async def _show(self, records: int) -> Fault | None:
        """Puts more bytes in view, or gives the fault that ends the file."""
        try:
            await self._feed.show(self._source, records)
        except (FormatError, StorageError) as error:
            problem = error if isinstance(error, StorageError) else None
            return Fault(str(error), self._source.offset, last=True, error=problem)
        return None


def _until_starved(parser: Iterator[Output | None]) -> Iterator[Output | None]:
    for output in parser:
        yield output
        if output is None:
            return


class _Feed:
    """Shows a parser the file's content, inflated and in UTF-8, a little at a time."""

    def __init__(
        self, context: Context, file: File, form: Format, version: str | None, seeks: bool
    ) -> None:
        self.version, self.seeks = version, seeks
        self._context, self._file, self._format = context, file, form
        self._opened: OpenFile | None = None
        self._blocks: Blocks | None = None
        self._rest = memoryview(b"")
        self._shown = 0
        self._learned = context.learned(_BlockSize)
        self._view_bytes = self._learned.size
        self._most_bytes = form.most_bytes
        if form.parses_off_loop:  # Several views are then held at once.
            self._most_bytes = context.block_size(form.most_bytes)

    async def show(self, source: Source, records: int) -> None:
        """`records` is how many the last view gave."""
        most = self._format.most_records
        if 2 * self._shown >= self._view_bytes or records > most:
            fitting = self._shown * most // max(1, records)
            self._view_bytes = min(self._most_bytes, max(_FEWEST_BYTES, fitting))
            self._learned.size = self._view_bytes
        self._context.stop.check()
        skips = self.seeks and source.resume_at > source.offset + len(self._rest)
        if skips or not self._rest:
            await unless_stopped(self._context.stop, self._read_block, source, skips)
        views = round(len(self._rest) / self._view_bytes) or 1  # Equal ones, with no small last.
        largest = min(max(PARSE_BYTES, self._most_bytes), source.limit)
        self._shown = min(-(-len(self._rest) // views), largest)
        source.view, self._rest = self._rest[: self._shown], self._rest[self._shown :]

    async def _read_block(self, source: Source, skips: bool) -> None:
        if skips:
            source.offset, self._rest = source.resume_at, memoryview(b"")
            self._blocks = self._in_large_blocks(await self._open(source.offset))
        if self._blocks is None:
            self._blocks = self._in_large_blocks(await self._open_decoded())
        while not self._rest and not source.ended:
            block = await anext(self._blocks, None)
            self._rest, source.ended = memoryview(block or b""), block is None

    async def _open(self, offset: int) -> Blocks:
        if self._opened is not None:
            await self._opened.aclose()
        self._opened = await open_file(
            self._context, self._file, offset=offset, version=self.version
        )
        self.version = self._opened.version
        return self._owned(self._opened.blocks())

    def _owned(self, blocks: Blocks) -> Blocks:
        self._context.scope.streams[blocks] = blocks
        return blocks

    def _in_large_blocks(self, blocks: Blocks) -> Blocks:
        if self._most_bytes <= PARSE_BYTES:
            return blocks
        return self._owned(_gathered(blocks, self._most_bytes))

    async def _open_decoded(self) -> Blocks:
        blocks, head = await self._open(0), b""
        while len(head) < HEAD_SIZE and (block := await anext(blocks, None)):
            head += block
        codec, encoding = self._format.codec(head[:HEAD_SIZE]), self._format.encoding
        self.seeks = codec is None and encoding == "utf-8"
        blocks = self._owned(_with_head(head, blocks))
        if codec is not None:
            # Buffered, so that a thread inflates the next piece while the loop parses this one.
            inflater = Inflater(codec, self._context.block_size(MOST_OUTPUT))
            pieces = Buffer(self._context, _inflated(blocks, inflater), 2)
            blocks = self._owned(_drained(pieces))
        return blocks if encoding == "utf-8" else self._owned(_transcoded(blocks, encoding))


async def _with_head(head: bytes, blocks: Blocks) -> Blocks:
    yield head
    del head
    async for block in blocks:
        yield block


async def _gathered(blocks: Blocks, size: int) -> Blocks:
    """Joins blocks up to `size`. The first is not held back, nor a short one of a slow source."""
    yield await anext(blocks, b"")
    held: list[bytes] = []
    try:
        async for block in blocks:
            held.append(block)
            if len(block) < size // 4 or sum(map(len, held)) + len(block) > size:
                block, held = b"".join(held), []
                yield block
    except (FormatError, StorageError):
        yield b"".join(held)  # The records before a fault are delivered.
        raise
    yield b"".join(held)


async def _inflated(blocks: Blocks, inflater: Inflater) -> Stream:
    async with aclosing(blocks):
        async for block in blocks:
            inflater.feed(block)
            while not inflater.hungry:
                yield Chunk([await off_loop(inflater.inflate)], NO_STATE)
    inflater.finish()


async def _drained(pieces: Buffer) -> Blocks:
    while (chunk := await pieces.get(everything=False)) is not None:
        yield chunk.items[0]


async def _transcoded(blocks: Blocks, encoding: str) -> Blocks:
    transcode = transcoder(encoding)
    async for block in blocks:
        yield transcode(block, False)
    yield transcode(b"", True)
