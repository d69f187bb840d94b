"""The blocks of a file in a stream format: found by one scan, and parsed one at a time."""

from __future__ import annotations

import asyncio
import codecs
from bisect import bisect_right
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from asyncpipe.core.blocks import Columnar
from asyncpipe.core.context import Context
from asyncpipe.core.errors import FormatError, StateError, StorageError
from asyncpipe.core.locations import shown
from asyncpipe.core.order import Indices
from asyncpipe.core.scope import Scope
from asyncpipe.core.threads import off_loop
from asyncpipe.formats.base import Fault, Format, Position, Records, Source, run_jobs
from asyncpipe.formats.text import BLANK, Lines
from asyncpipe.index.cutting import Cutter
from asyncpipe.index.layout import BlockEntry, Damage, FileBlocks, Layout, Parts
from asyncpipe.index.written import written_layout
from asyncpipe.sources.feed import Feed
from asyncpipe.sources.parsing import Parsing
from asyncpipe.sources.records import located
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import RandomFile, open_random, packed_member

_SLACK = 16  # A parser may look a little past a record, to see that it has ended.
_MORE = 16 << 10  # If it needs the file's head or the next block's, at first so much is read.
# A compressed member of a zip is read in order, as a .gz is. A larger one may be a whole data set,
# which would then mix badly, so it is unpacked to disk.
_LARGEST_READ_IN_ORDER = 64 << 20


class StreamBlocks(FileBlocks):
    def __init__(
        self, context: Context, file: File, form: Format, limit: int, *, skips: bool
    ) -> None:
        self._skips = skips
        self._context, self._file, self._format, self._limit = context, file, form, limit
        self._random: RandomFile | None = None
        self._head = b""
        self._opening = asyncio.Lock()

    async def layout(self) -> Layout:
        context, form = self._context, self._format
        member = await packed_member(context, self._file)
        seeks = member is None or member.size > _LARGEST_READ_IN_ORDER
        if (
            seeks
            and form.encoding == "utf-8"
            and (found := await written_layout(context, form.kind, self._file))
        ):
            return found
        source, cutter = Source(self._limit), Cutter()
        feed = Feed(context, self._file, form, None, False)
        parser = form.parse(source, Position(), shown(self._file))
        async with aclosing(Parsing(context, form, feed, source, parser).outputs()) as outputs:
            async for output in outputs:
                if not isinstance(output, Fault):
                    for records in output:
                        cutter.add(records.ends, records.lines)
                elif isinstance(output.error, StorageError):
                    raise output.error
                else:
                    # What a function of the user's rejects today, it may take tomorrow.
                    cutter.add_damaged("" if output.error else "{1}: {0}".format(*located(output)))
        assert feed.version is not None
        return cutter.layout(feed.version, source.offset, seeks=seeks and feed.seeks)

    async def read(self, layout: Layout, first: int) -> AsyncGenerator[Parts, None]:
        async with aclosing(await self._content(layout)) as content:
            for number in range(first, layout.blocks):
                entry = layout.entry(number)
                yield await self._block(layout, content, entry, number + 1 == layout.blocks)

    async def _content(self, layout: Layout) -> _Ranges | _Inflated:
        if layout.entry(0).follows:
            return _Inflated(self._context, self._file, self._format, layout.version)
        async with self._opening:
            if self._random is None:
                self._random = await open_random(self._context, self._file, version=layout.version)
        return _Ranges(self._random)

    async def _block(
        self, layout: Layout, content: _Ranges | _Inflated, entry: BlockEntry, is_last: bool
    ) -> Parts:
        form, parts = self._format, (_AsWritten if layout.is_written else _Collected)(entry)
        ending = None if is_last else form.ending
        content.needed_from = entry.start
        try:
            data = await content.read(entry.start, entry.stop + (0 if ending else _SLACK))
            # A line that is parsed only when it is used can no longer be skipped.
            may_wait = not (layout.damage or (layout.is_written and self._skips))
            if isinstance(form, Lines) and may_wait:
                await self._context.shared.wait_to_parse(len(data) // 4)
                if len(lines := _lines(data[: entry.stop - entry.start])) == entry.records:
                    return [_Unparsed(form, lines, entry.weight // entry.records)]
            await self._parse(layout, content, entry, data, ending, parts)
        except FormatError as error:
            parts.add(Fault(str(error), entry.stop))
        return parts.complete(layout.damage)

    async def _parse(
        self,
        layout: Layout,
        content: _Ranges | _Inflated,
        entry: BlockEntry,
        data: bytes,
        ending: bytes | None,
        parts: _Collected,
    ) -> None:
        """Shows the parser what it asks for: perhaps the file's head, then the block, and on."""
        form, source = self._format, Source(self._limit)
        outputs = run_jobs(form.parse(source, Position(entry.start, entry.mark), shown(self._file)))
        held, held_from, is_ended = memoryview(data), entry.start, False
        most = min(form.most_bytes, self._limit)
        while True:
            if form.parses_off_loop or form.content:
                is_starved = await off_loop(parts.add_until_starved, outputs)
            else:
                is_starved = parts.add_until_starved(outputs)
            if not is_starved:
                return
            offset = source.offset = max(source.offset, source.resume_at)
            if offset < entry.start:
                source.view = (await self._head_from(layout, offset))[
                    : min(most, entry.start - offset)
                ]
                continue
            if offset >= held_from + len(held) and not is_ended:
                is_ended = ending is not None
                more = ending or await content.read(offset, 2 * offset - entry.stop + _MORE)
                held, held_from = memoryview(more), offset
            source.view = held[offset - held_from :][:most]
            source.ended = not source.view
            await self._context.shared.wait_to_parse(len(source.view))

    async def _head_from(self, layout: Layout, offset: int) -> memoryview:
        if offset >= len(self._head):
            async with aclosing(await self._content(layout)) as content:
                self._head = await content.read(0, 4 * offset + _MORE)
        return memoryview(self._head)[offset:]


class _Collected:
    """As many outputs of a parser as the scan counted in a block."""

    def __init__(self, entry: BlockEntry) -> None:
        self.entry, self.missing = entry, entry.records
        self.found: Parts = []

    @property
    def is_done(self) -> bool:
        return not self.missing

    def add(self, output: Records | Fault) -> None:
        if isinstance(output, Fault):
            self.found.append(Damage(1, *located(output), output.record))
            self.missing -= 1
        else:
            self.found.append(output.items[: self.missing])
            self.missing -= len(self.found[-1])

    def add_until_starved(self, outputs: Iterator[Records | Fault | None]) -> bool:
        """Whether the parser needs more bytes to give the rest."""
        for output in outputs:
            if output is None:
                return True
            self.add(output)
            if self.is_done:
                break
        return False

    def complete(self, damage: str) -> Parts:
        """`damage` is the first that the scan saw in the file."""
        if self.missing and not damage:
            raise StateError("the file does not hold the records that its index lists")
        if self.missing:
            self.found.append(Damage(self.missing, damage, f"offset {self.entry.start}"))
        return self.found


class _AsWritten(_Collected):
    """The outputs up to a block's end. Damage that no scan saw may have joined or split records."""

    _reached = 0

    @property
    def is_done(self) -> bool:
        return self._reached >= self.entry.stop

    def add(self, output: Records | Fault) -> None:
        stop = self.entry.stop
        if isinstance(output, Records):
            self._reached = int(output.ends[-1])
            self.found.append(output.items[: bisect_right(output.ends, stop)])
            self.missing -= len(self.found[-1])
        elif output.offset > stop or (output.offset == stop and not self.missing):
            self._reached = output.offset
        else:
            super().add(output)

    def complete(self, damage: str) -> Parts:
        """Damage takes up the difference, so that the records after it keep their positions."""
        found, where = self.found, f"offset {self.entry.start}"
        for at, part in reversed(list(enumerate(found))):
            if self.missing and isinstance(part, Damage):
                records = max(0, part.records + self.missing)
                found[at : at + 1] = [part._replace(records=records)] * bool(records)
                self.missing -= records - part.records
        problem = "these are not the records that were written. Delete the folder _index beside it"
        return [Damage(self.entry.records, problem, where)] if self.missing else found


class _Ranges:
    needed_from = 0

    def __init__(self, file: RandomFile) -> None:
        self.read = file.read

    async def aclose(self) -> None:
        pass


class _Inflated:
    """Content that can only be read from its start."""

    needed_from = 0  # What lies before is let go.

    def __init__(self, context: Context, file: File, form: Format, version: str) -> None:
        self._scope = Scope()
        own = context.replace(scope=self._scope, lanes=16 * context.lanes)
        self._feed, self._source = Feed(own, file, form, version, False), Source(1 << 62)
        self._held = bytearray()  # It ends at the source's offset.
        self._error: FormatError | None = None

    async def read(self, start: int, stop: int) -> bytes:
        source, held = self._source, self._held
        while True:
            del held[: max(0, self.needed_from - (source.offset - len(held)))]
            if source.offset >= stop or source.ended or self._error:
                break
            try:
                await self._feed.show(source, 0)
            except FormatError as error:
                self._error = error
            held += source.view
            source.advance(len(source.view))
        if self._error and source.offset <= start:  # Once all before the damage has been read.
            raise self._error
        first = source.offset - len(held)
        return bytes(memoryview(held)[max(0, start - first) : max(0, stop - first)])

    async def aclose(self) -> None:
        await self._scope.close()


def _lines(data: bytes) -> list[bytes]:
    data = data.replace(b"\r\n", b"\n") if b"\r" in data else data
    lines = [] if data.startswith(codecs.BOM_UTF8) else data.split(b"\n")
    return lines[:-1] if data.endswith(b"\n") else lines


class _Unparsed(Columnar):
    """Lines that each hold a record. As text they take far less memory than as objects."""

    __slots__ = ("_format", "_line_bytes", "_lines")

    def __init__(self, form: Lines, lines: list[bytes], line_bytes: int) -> None:
        self._format, self._lines, self._line_bytes = form, lines, line_bytes

    def _with(self, lines: list[bytes]) -> _Unparsed:
        return _Unparsed(self._format, lines, self._line_bytes)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, part: slice) -> _Unparsed:
        return self._with(self._lines[part])

    @property
    def form(self) -> object:
        return type(self._format)

    @property
    def nbytes(self) -> int:
        return len(self._lines) * self._line_bytes

    def rows(self) -> list[Any]:
        try:
            return self._format.each(self._lines)
        except (ValueError, RecursionError):
            return list(map(self._row, self._lines))

    def _row(self, line: bytes) -> Any:
        try:
            if (row := self._format.one(line.decode())) is BLANK:
                raise ValueError("a line is blank")
        except ValueError as error:
            raise FormatError(
                f"a file was damaged after it had been written or indexed: {error}. With "
                "on_error='skip', the reader names it and leaves the record out"
            ) from None
        return row

    def take(self, indices: Indices) -> _Unparsed:
        return self._with(list(map(self._lines.__getitem__, indices.tolist())))

    def put(self, indices: Indices, block: _Unparsed) -> None:
        for index, line in zip(indices.tolist(), block._lines, strict=True):
            self._lines[index] = line

    def concat(self, others: Sequence[_Unparsed]) -> _Unparsed:
        lines = self._lines.copy()
        for other in others:
            lines += other._lines
        return self._with(lines)
