"""Reading blocks by number, through a bounded set of open files."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable

from asyncpipe.core.context import Context
from asyncpipe.core.scope import Scope
from asyncpipe.index.catalog import Catalog
from asyncpipe.index.layout import FileBlocks, Parts

_MOST_FILES = 256


class _OpenFile:
    def __init__(self, context: Context, make: Callable[[Context], FileBlocks]) -> None:
        self.scope = Scope()
        self.blocks = make(context.replace(scope=self.scope))
        self.units: dict[int, _Unit] = {}
        self.users = 0

    async def close(self) -> None:
        try:
            for unit in self.units.values():
                await unit.close()
        finally:
            await self.scope.close()


class _Unit:
    """Blocks that are read in order. Those who want one take turns, in the order that they came."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.blocks: AsyncGenerator[Parts, None] | None = None
        self.next = 0
        self.users = 0

    async def close(self) -> None:
        blocks, self.blocks = self.blocks, None
        if blocks is not None:
            await blocks.aclose()


class BlockReader:
    def __init__(
        self, context: Context, catalog: Catalog, open_file: Callable[[int, Context], FileBlocks]
    ) -> None:
        self._context, self._catalog, self._open_file = context, catalog, open_file
        self._files: OrderedDict[int, _OpenFile] = OrderedDict()
        context.scope.defer(self._close)

    async def read(self, block: int) -> Parts:
        number, within = self._catalog.place(block)
        if number not in self._files:
            self._files[number] = _OpenFile(self._context, lambda c: self._open_file(number, c))
        self._files.move_to_end(number)
        file, units = self._files[number], self._catalog.blocks.units
        key = int(units[block])
        unit = file.units.setdefault(key, _Unit())
        file.users += 1
        unit.users += 1
        try:
            async with unit.turn:
                try:
                    parts = await self._advance(file, unit, number, within)
                except BaseException:
                    await unit.close()
                    raise
                if block + 1 == len(units) or units[block + 1] != key:
                    await unit.close()
            await self._close_unused()
            return parts
        finally:
            file.users -= 1
            unit.users -= 1
            if not unit.users and unit.blocks is None:
                del file.units[key]

    async def _advance(self, file: _OpenFile, unit: _Unit, number: int, wanted: int) -> Parts:
        if unit.blocks is None or unit.next > wanted:
            await unit.close()
            unit.blocks, unit.next = file.blocks.read(self._catalog.layouts[number], wanted), wanted
        while True:
            parts = await anext(unit.blocks)
            unit.next += 1
            if unit.next > wanted:
                return parts

    async def _close_unused(self) -> None:
        if len(self._files) > _MOST_FILES:
            # A file in the midst of a unit is the last to go, since it would be read again.
            idle = [(bool(file.units), n) for n, file in self._files.items() if not file.users]
            if idle:
                await self._files.pop(min(idle, key=lambda each: each[0])[1]).close()

    async def _close(self) -> None:
        while self._files:
            await self._files.popitem()[1].close()
