"""The bytes of one file, as a parser is shown them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import FormatError, StorageError
from asyncpipe.core.threads import off_loop
from asyncpipe.formats.base import (
    PARSE_BYTES,
    Format,
    Source,
)
from asyncpipe.formats.compression import HEAD_SIZE, MOST_OUTPUT, Inflater
from asyncpipe.formats.text import transcoder
from asyncpipe.sources.waiting import unless_stopped
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import OpenFile, open_file

Blocks = AsyncGenerator[bytes, None]

FIRST_BYTES = 64 << 10
_FEWEST_BYTES = 4 << 10


class _BlockSize:
    size = FIRST_BYTES


class Feed:
    """Shows a parser the file's content, inflated and in UTF-8, a little at a time."""

    def __init__(
        self, context: Context, file: File, form: Format, version: str | None, seeks: bool
    ) -> None:
        self.version, self.seeks = version, seeks
        self._context, self.file, self._format = context, file, form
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
            self._context, self.file, offset=offset, version=self.version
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
