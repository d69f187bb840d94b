"""`index=` for the files that describe themselves.

A block's `start` and `stop` are its extent's groups, and its `mark` is the rows of the extent that
lie before it. A large extent is several blocks, each of which follows the one before.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from asyncpipe.core.context import Context
from asyncpipe.core.errors import StorageError
from asyncpipe.core.threads import off_loop
from asyncpipe.formats.ranges import Fetcher
from asyncpipe.formats.tables import Decoder, Extent, Limits, Lost, Rows, locate, without_first
from asyncpipe.index.layout import BlockEntry, Damage, FileBlocks, Layout, Parts, block_bytes
from asyncpipe.sources.fetching import Fetching
from asyncpipe.storage.reader import RandomFile, open_random

if TYPE_CHECKING:
    from asyncpipe.sources.tables import ReadTable

_SHARE = 8 << 20
_PIECE = 2 << 20
_COLUMNS_A_BLOCK = 8
_MOST_BLOCKS = 1 << 16  # Of one extent, whatever a damaged footer claims.
_SWOLLEN = 4  # Rows that take this many times their weight must be repeating long texts.


class TableBlocks(FileBlocks):
    def __init__(self, context: Context, node: ReadTable) -> None:
        self._context, self._node = context, node
        self._opening = asyncio.Lock()
        self._opened: tuple[RandomFile, Decoder] | None = None

    async def _open(self, version: str | None) -> tuple[RandomFile, Decoder | str]:
        """The file, and its decoder or why it has none."""
        context, node = self._context, self._node
        async with self._opening:
            if self._opened is None or version not in (None, self._opened[0].version):
                opener = await node.opener(context)
                file = await open_random(context, node.file, version=version)
                try:
                    with closing(Fetching(context, node.file, file, _SHARE)) as fetcher:
                        self._opened = file, await off_loop(opener, fetcher)
                except StorageError:
                    raise
                except node.damage as error:
                    return file, str(error)
            return self._opened

    async def layout(self) -> Layout:
        file, decoder = await self._open(None)
        if isinstance(decoder, str):
            return Layout.of(file.version, [], f"{self._node.opening}: {decoder}")
        with closing(Fetching(self._context, self._node.file, file, _SHARE)) as fetcher:
            return await off_loop(self._lay_out, file.version, decoder, fetcher)

    def _lay_out(self, version: str, decoder: Decoder, fetcher: Fetcher) -> Layout:
        extents: list[Extent] = []
        damage = ""

        def wanted(weight: int) -> int:
            """Each column of a block costs the same however short it is, so wide ones are large."""
            return block_bytes(weight * -(-decoder.width // _COLUMNS_A_BLOCK))

        try:
            for extent in decoder.extents(fetcher, wanted):
                extents.append(extent)
        except StorageError:
            raise
        except self._node.damage as error:
            damage = f"{decoder.place(extents[-1].stop if extents else 0, 0)}: {error}"
        size, unit = wanted(sum(extent.weight for extent in extents)), self._node.unit
        return Layout.of(version, (e for x in extents for e in _entries(x, size, unit)), damage)

    async def read(self, layout: Layout, first: int) -> AsyncGenerator[Parts, None]:
        entries = [layout.entry(first)]
        while (n := first + len(entries)) < layout.blocks and (entry := layout.entry(n)).follows:
            entries.append(entry)
        file, decoder = await self._open(layout.version)
        if isinstance(decoder, str):  # As when a reader's library has changed.
            for entry in entries:
                yield [Damage(entry.records, decoder, self._node.opening)]
            return
        with closing(Fetching(self._context, self._node.file, file, _SHARE)) as fetcher:
            blocks = self._blocks(decoder, fetcher, entries)
            for _ in entries:
                yield await off_loop(next, blocks)

    def _blocks(
        self, decoder: Decoder, fetcher: Fetcher, entries: list[BlockEntry]
    ) -> Iterator[Parts]:
        node, first = self._node, entries[0]
        limits = Limits(node.limit, _PIECE, first.records * node.unit)
        outputs = decoder.read(fetcher, limits, first.start, first.mark, first.stop)
        rest: Rows | Lost | None = None  # What reaches into the next block.
        for entry in entries:
            parts: Parts = []
            left, texts = entry.records, dict[Any, Any]()
            while left:
                piece = rest or next(outputs, None)
                piece = piece or Lost(entry.start, entry.mark, 0, "it has fewer rows than it said")
                if isinstance(piece, Lost) and isinstance(piece.problem, Exception):
                    raise piece.problem
                piece, rest = _split(piece, left * node.unit)
                is_swollen = isinstance(piece, Rows) and (
                    piece.data.nbytes / piece.size * node.unit
                    > _SWOLLEN * entry.weight / entry.records
                )
                convert = partial(node.to_lasting_block, texts=texts, is_swollen=is_swollen)
                for part, block in node.converted(piece, convert, piece.size):
                    records = -(-part.size // node.unit)
                    left -= records
                    if isinstance(part, Lost):
                        where = decoder.place(*locate(part.group, part.start))
                        block = Damage(records, part.problem, where)
                    parts.append(block)
            del piece, part, block
            yield parts


def _split(piece: Rows | Lost, rows: int) -> tuple[Rows | Lost, Rows | Lost | None]:
    """At most so many rows, and the rest. A loss of unknown size goes on to the end."""
    if isinstance(piece, Lost) and not piece.size:
        return piece._replace(size=rows), piece
    if piece.size <= rows:
        return piece, None
    [rest] = without_first(rows, [piece])
    if isinstance(piece, Lost):
        return piece._replace(size=rows), rest
    return piece._replace(data=piece.data[:rows]), rest


def _entries(extent: Extent, size: int, unit: int) -> Iterator[BlockEntry]:
    """Blocks of about `size` bytes, all but the last of one length."""
    records = -(-extent.rows // unit)
    count = min(records, max(1, extent.weight // size), _MOST_BLOCKS)
    step = -(-records // (count or 1))
    for start in range(0, records, step or 1):
        stop = min(records, start + step)
        weight = max(1, extent.weight * (stop - start) // records)
        yield BlockEntry(
            stop - start, weight, int(start > 0), extent.group, extent.stop, start * unit
        )
