"""Reading one file in any stream format."""

from collections.abc import AsyncGenerator, Iterable, Iterator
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
from asyncpipe.core.threads import off_loop
from asyncpipe.formats.base import PARSE_BYTES, Fault, Format, Position, Records, Source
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
        for output in self._format.parse(source, Position(), shown(self.file)):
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

        def step() -> list[Any]:
            """What the bytes in view give, ending in None unless the file is done."""
            return list(_until_starved(parser))

        outputs = step()
        while True:
            count = 0
            for kind, run in groupby(outputs, type):
                if kind is Records:
                    chunk = join(_chunks(run, feed.version, feed.seeks, skipped))
                    count += len(chunk.items)
                    context.meter.failures_in_a_row = 0
                    yield self.with_version(context, feed.version, chunk)
                    del chunk
                elif kind is Fault:
                    for fault in run:
                        skipped = await self._skip(context, skipped, fault)
            if not outputs or outputs[-1] is not None:
                return
            del outputs, run
            try:
                await feed.show(source, count)
            except (FormatError, StorageError) as error:
                problem = error if isinstance(error, StorageError) else None
                fault = Fault(str(error), source.offset, last=True, error=problem)
                await self._skip(context, skipped, fault)
                return
            await context.shared.wait_to_parse(len(source.view))
            outputs = await off_loop(step) if self.content else step()

    async def _skip(self, context: Context, skipped: int, fault: Fault) -> int:
        where = f"offset {fault.offset}" if fault.line is None else f"line {fault.line}"
        cause = fault.cause
        if fault.last and self.on_error != "raise":
            cause += ". The rest of the file is not read"
        if fault.error is not None and fault.line is not None:
            where += f", {cause}"
        return await self.skip(context, skipped, fault.error or cause, where, fault.record)


def _until_starved(parser: Iterator[Records | Fault | None]) -> Iterator[Records | Fault | None]:
    for output in parser:
        yield output
        if output is None:
            return


def _chunks(
    records: Iterable[Records], version: str | None, seeks: bool, skipped: int
) -> list[Chunk]:
    return [Chunk(items, partial(_state, version, seeks, skipped, *at)) for items, *at in records]


def _state(
    version: str | None, seeks: bool, skipped: int, ends: Any, lines: Any, index: int
) -> State:
    line = 0 if lines is None else int(lines[index])
    return _State(version, seeks, int(ends[index]), line, skipped)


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

    async def show(self, source: Source, records: int) -> None:
        """`records` is how many the last view gave."""
        most = self._format.most_records
        if 2 * self._shown >= self._view_bytes or records > most:
            fitting = self._shown * most // max(1, records)
            self._view_bytes = min(self._format.most_bytes, max(_FEWEST_BYTES, fitting))
            self._learned.size = self._view_bytes
        self._context.stop.check()
        skips = self.seeks and source.resume_at > source.offset + len(self._rest)
        if skips or not self._rest:
            await unless_stopped(self._context.stop, self._read_block, source, skips)
        views = round(len(self._rest) / self._view_bytes) or 1  # Equal ones, with no small last.
        self._shown = min(-(-len(self._rest) // views), PARSE_BYTES, source.limit)
        source.view, self._rest = self._rest[: self._shown], self._rest[self._shown :]

    async def _read_block(self, source: Source, skips: bool) -> None:
        if skips:
            source.offset, self._rest = source.resume_at, memoryview(b"")
            self._blocks = await self._open(source.offset)
        if self._blocks is None:
            self._blocks = await self._open_decoded()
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
