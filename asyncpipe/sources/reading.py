"""Reading one file in any stream format."""

from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.core.chunk import Chunk, State, Stream, join
from asyncpipe.core.context import Context
from asyncpipe.core.faults import OnError
from asyncpipe.core.history import without_note
from asyncpipe.core.locations import is_local, shown
from asyncpipe.core.node import WholeReader
from asyncpipe.formats.base import (
    PARSE_BYTES,
    Fault,
    Format,
    Position,
    Records,
    Source,
    parse_bytes,
)
from asyncpipe.formats.compression import HEAD_SIZE, Inflater
from asyncpipe.index.layout import FileBlocks
from asyncpipe.sources.feed import FIRST_BYTES, Feed
from asyncpipe.sources.parsing import Parsing
from asyncpipe.sources.records import FileNode, located
from asyncpipe.storage import local
from asyncpipe.storage.config import File


class _State(NamedTuple):
    version: str | None = None
    seeks: bool = False
    offset: int = 0  # In inflated bytes, so a compressed file resumes by inflating up to there.
    line: int = 0
    skipped: int = 0  # A hash of the faults that were.


class ReadStream(FileNode):
    def __init__(
        self, form: Format, limit: int, on_error: OnError, file: File, number: int = 0
    ) -> None:
        super().__init__(form.kind, file, on_error, **form.settings)
        self._format, self.record_limit, self.content = form, limit, form.content

    def blocks(self, context: Context) -> FileBlocks:
        from asyncpipe.sources.stream_blocks import StreamBlocks  # Late, to keep the import quick.

        skips = self.on_error != "raise"
        return StreamBlocks(context, self.file, self._format, self.record_limit, skips=skips)

    def whole_reader(self) -> WholeReader | None:
        is_plain = is_local(self.file) and self._format.encoding == "utf-8" and not self.content
        return self._read_whole if is_plain else None

    def _read_whole(self, context: Context) -> Chunk | None:
        if (small := local.read_small(self.file, FIRST_BYTES)) is None:
            return None
        data, version = small
        if codec := self._format.codec(data[:HEAD_SIZE]):
            inflater = Inflater(codec)
            inflater.feed(data)
            data = inflater.inflate()
            if not inflater.hungry:
                return None
            inflater.finish()
        if len(data) > PARSE_BYTES or len(data) > self.record_limit:
            return None
        if tiny := self._format.parse_tiny(data):
            chunk = _chunk(version, codec is None, 0, tiny)
        elif records := self._parse_whole(data):
            chunk = _joined(records, version, codec is None, 0)
        else:
            return None
        if context.files_read is not None:
            context.files_read[self.file] = version
        return self.with_version(context, version, chunk)

    def _parse_whole(self, data: bytes) -> list[Records] | None:
        outputs = list(
            parse_bytes(self._format, data, Position(), self.record_limit, shown(self.file))
        )
        records = [output for output in outputs if isinstance(output, Records)]
        return records if len(records) == len(outputs) else None

    async def run(self, context: Context, state: State) -> Stream:
        version, seeks, offset, line, skipped = _State(*without_note(state)[0] or ())
        source = Source(self.record_limit)
        form = self._format.for_batches() if self.needs.unseen else self._format
        feed = Feed(context, self.file, form, version, seeks)
        parser = form.parse(source, Position(offset, line), shown(self.file))
        parsing = Parsing(context, form, feed, source, parser)
        async with aclosing(parsing.outputs()) as outputs:
            async for output in outputs:
                if isinstance(output, Fault):
                    skipped = await self._skip(context, skipped, output)
                else:
                    chunk = _joined(output, feed.version, feed.seeks, skipped)
                    context.meter.failures_in_a_row = 0
                    yield self.with_version(context, feed.version, chunk)
                    del chunk
                del output

    async def _skip(self, context: Context, skipped: int, fault: Fault) -> int:
        if fault.last and self.on_error != "raise":
            fault = replace(fault, cause=f"{fault.cause}. The rest of the file is not read")
        return await self.skip(context, skipped, *located(fault), fault.record)


def _joined(records: Iterable[Records], version: str | None, seeks: bool, skipped: int) -> Chunk:
    return join([_chunk(version, seeks, skipped, each) for each in records])


def _chunk(version: str | None, seeks: bool, skipped: int, records: Records) -> Chunk:
    items, ends, lines = records
    return Chunk(items, partial(_state, version, seeks, skipped, ends, lines))


def _state(
    version: str | None, seeks: bool, skipped: int, ends: Any, lines: Any, index: int
) -> State:
    line = 0 if lines is None else int(lines[index])
    return _State(version, seeks, int(ends[index]), line, skipped)
