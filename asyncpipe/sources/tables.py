"""Reading one file that describes itself, with its decoder on a thread."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.core.ahead import ahead_on_thread
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.faults import OnError
from asyncpipe.core.history import without_note
from asyncpipe.formats.ranges import Fetcher
from asyncpipe.formats.tables import DAMAGE, Decoder, Limits, Lost, Merged, Rows, locate, problem_of
from asyncpipe.index.layout import FileBlocks
from asyncpipe.sources.fetching import Fetching
from asyncpipe.sources.records import FileNode
from asyncpipe.sources.waiting import unless_stopped
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import open_random

Opener = Callable[[Fetcher], Decoder]
Converted = tuple[Rows | Lost, Block]  # What was lost has no block.

_PIECE, _SMALLEST_PIECE = 4 << 20, 512 << 10
_SHARE, _SMALLEST_SHARE = 128 << 20, 4 << 20
_PIECES_AHEAD = 3


class _State(NamedTuple):
    version: str | None = None
    group: int = 0
    given: int = 0  # Of its rows.
    skipped: int = 0  # A hash of the faults that were.


class ReadTable(FileNode):
    """A subclass says how to open its format, and how rows become elements."""

    damage: tuple[type[Exception], ...] = DAMAGE  # What its library raises for a bad file.
    opening = "header"  # The part that says what the file holds.
    unit = 1  # Rows in an element.

    def __init__(self, kind: str, file: File, on_error: OnError, limit: int, **settings: Any):
        super().__init__(kind, file, on_error, **settings)
        self.limit = limit

    async def opener(self, context: Context) -> Opener:
        raise NotImplementedError

    def to_block(self, data: Any) -> Block:
        raise NotImplementedError

    def to_lasting_block(self, data: Any, texts: dict[Any, Any], *, is_swollen: bool) -> Block:
        """In memory of its own. `texts` is for keeping only one of each repeated text."""
        raise NotImplementedError

    def rows_at_once(self, data: Any) -> int:
        """How many can be made a block without holding up the loop."""
        return len(data)

    def blocks(self, context: Context) -> FileBlocks:
        from asyncpipe.sources.table_blocks import TableBlocks

        return TableBlocks(context, self)

    async def run(self, context: Context, state: State) -> Stream:
        version, group, given, skipped = _State(*without_note(state)[0] or ())
        share = context.shared.budget.limit // (4 * context.lanes)
        limits = Limits(self.limit, max(_SMALLEST_PIECE, context.block_size(_PIECE)))
        opener = await unless_stopped(context.stop, self.opener, context)
        try:
            file = await unless_stopped(
                context.stop, partial(open_random, context, self.file, version=version)
            )
        except self.damage as error:
            await self.skip(context, skipped, problem_of(error), self.opening)
            return
        share = max(_SMALLEST_SHARE, min(_SHARE, share))
        with closing(Fetching(context, self.file, file, share)) as fetcher:
            decoding = _Decoding(self, opener, fetcher)
            outputs = ahead_on_thread(decoding.outputs(limits, group, given), _PIECES_AHEAD)
            async with aclosing(outputs):
                while (
                    piece := await unless_stopped(context.stop, anext, outputs, None)
                ) is not None:
                    for part, block in piece:
                        if isinstance(part, Lost):
                            where = decoding.place(part)
                            skipped = await self.skip(context, skipped, part.problem, where)
                            continue
                        context.meter.failures_in_a_row = 0
                        first, stop = part.start, part.start + part.size
                        after = partial(
                            _state, file.version, part.group, first, stop, self.unit, skipped
                        )
                        yield self.with_version(context, file.version, Chunk(block, after))
                        context.stop.check()
                    del piece, part, block

    def converted(
        self, piece: Rows | Lost, convert: Callable[[Any], Block], step: int
    ) -> Iterator[Converted]:
        """`step` rows at a time, with their block. A value that Python cannot hold is a fault."""
        if isinstance(piece, Lost):
            yield piece, None
        else:
            yield from self._in_steps(piece, step, convert)

    def _in_steps(
        self, rows: Rows, step: int, convert: Callable[[Any], Block]
    ) -> Iterator[Converted]:
        step = max(1, step // self.unit) * self.unit
        for at in range(0, rows.size, step):
            data = rows.data if step >= rows.size else rows.data[at : at + step]
            part = Rows(rows.group, rows.start + at, data)
            try:
                block = convert(part.data)
            except self.damage as error:
                if step == self.unit:
                    yield Lost(part.group, part.start, part.size, str(error)), None
                else:
                    yield from self._in_steps(part, step // 8, convert)
            else:
                yield part, block


class _Decoding:
    """Opening and decoding are one job, so that a small file takes one thread."""

    def __init__(self, node: ReadTable, opener: Opener, fetcher: Fetcher) -> None:
        self._node, self._opener, self._fetcher = node, opener, fetcher
        self._decoder: Decoder | None = None

    def outputs(self, limits: Limits, group: int, given: int) -> Iterator[Iterable[Converted]]:
        """A piece that makes many objects is left for the loop to convert, as it gets to them."""
        return map(self._converted, self._pieces(limits, group, given))

    def _converted(self, piece: Rows | Lost) -> Iterable[Converted]:
        node = self._node
        step = 0 if isinstance(piece, Lost) else node.rows_at_once(piece.data)
        parts = node.converted(piece, node.to_block, step)
        return list(parts) if step >= piece.size else parts

    def _pieces(self, limits: Limits, group: int, given: int) -> Iterator[Rows | Lost]:
        try:
            self._decoder = self._opener(self._fetcher)
        except self._node.damage as error:
            yield Lost(0, 0, 0, problem_of(error))
        else:
            yield from self._decoder.read(self._fetcher, limits, group, given)

    def place(self, lost: Lost) -> str:
        if self._decoder is None:
            return self._node.opening
        return self._decoder.place(*locate(lost.group, lost.start))


def _state(
    version: str, group: int | Merged, start: int, stop: int, unit: int, skipped: int, index: int
) -> State:
    number, last = locate(group, min(stop, start + (index + 1) * unit) - 1)
    return _State(version, number, last + 1, skipped)
