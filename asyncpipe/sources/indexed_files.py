"""A reader with `index=`: the records of all its files, as one indexed source."""

import os
from collections.abc import Callable
from functools import partial

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.engine import Engine
from asyncpipe.core.errors import FormatError, StateError, StorageError
from asyncpipe.core.indexed import Indexed
from asyncpipe.core.lineage import Lineage
from asyncpipe.core.locations import digest, identity, is_local, shown
from asyncpipe.core.node import Node, describe
from asyncpipe.core.order import Order
from asyncpipe.core.taking import Index
from asyncpipe.core.threads import off_loop
from asyncpipe.index.catalog import Catalog
from asyncpipe.index.layout import Damage, Parts
from asyncpipe.index.reading import BlockReader
from asyncpipe.index.store import Layouts, Store
from asyncpipe.index.window import Window
from asyncpipe.sources.files import ListFiles
from asyncpipe.sources.indexing import Indexing
from asyncpipe.sources.records import FileNode
from asyncpipe.sources.waiting import unless_stopped
from asyncpipe.storage.config import File

_BYTES_AHEAD = 16 << 20  # When the records are read in the order of the files.
_BYTES_AT_ONCE = 4 << 20  # Gathering costs something for each block, so it takes many records.
_MOST_AT_ONCE = 1 << 15
# Blocks in progress. A remote one mostly waits, while local ones would only compete for the GIL.
_LOCAL_READS, _REMOTE_READS = 4, 64


class IndexedFiles(Indexed):
    def __init__(
        self, files: ListFiles, read: Callable[[File, int], FileNode], place: File | None
    ) -> None:
        model = read(File(""), 0)
        self.kind = model.kind
        settings = {key: value for key, value in model.settings.items() if key != "file"}
        super().__init__(files, **settings, index=True)
        self._files, self._read, self._place = files, read, place
        self.name, self.content = f"{model.kind}(index)", model.content
        self.declare(lossy=model.traits.lossy, has_gaps=bool(model.traits.lossy), in_blocks=True)
        options = [each for each in model.content if isinstance(each, str)]  # Beyond `settings`.
        self._settings = digest(describe(model.kind, settings), model.record_limit, *options)[:8]
        self._known = _Known()

    def measure(self) -> float | None:
        return self._known.length

    def find_length(self) -> None:
        Engine(_Measuring(self), None, Lineage(), lambda node, needs: node).pull_blocking()

    async def catalog(self, context: Context) -> "_Kept":
        """Every round of a repeat sees the same files."""
        kept = context.run_scope.keep(self._known, _Kept)
        if kept.catalog is None:
            await unless_stopped(context.stop, self._load, context, kept)
        assert kept.catalog is not None
        if context.files_read is not None:
            await self._files.files(context)
            for file, layout in zip(kept.catalog.files, kept.catalog.layouts, strict=True):
                context.files_read[file] = layout.version
        return kept

    async def _load(self, context: Context, kept: "_Kept") -> None:
        files = await self._files.files(context)
        # Lists of files from one folder share an index, so a part of one needs no new scan.
        folder = os.path.dirname(
            os.path.abspath(files[0]) if is_local(files[0]) else shown(files[0])
        )
        name = self.kind if self._place else f"{self.kind}-{digest(identity(folder))}"
        store = await off_loop(Store, self._place, name)
        kept.indexing = Indexing(store, self._settings, self._node_of, self._known.scanned)
        layouts = await kept.indexing.layouts(context, files)
        for file, layout in zip(files, layouts, strict=True):
            # It would end the run sooner or later, or else it has no position to be reported at.
            if layout.damage and not (self.traits.lossy and layout.table):
                where, _, cause = layout.damage.partition(": ")
                await self._node_of(file).skip(context, 0, cause, where)
        kept.catalog = await off_loop(Catalog, files, layouts)
        self._known.length = kept.catalog.length

    def _node_of(self, file: File) -> FileNode:
        return self._read(file, 0)

    async def index(self, context: Context) -> Index:
        kept = await self.catalog(context)
        catalog = kept.catalog
        assert catalog is not None

        def nodes(number: int) -> FileNode:
            return self._node_of(catalog.files[number])

        reader = BlockReader(context, catalog, lambda number, own: nodes(number).blocks(own))

        async def report(block: int, damage: Damage) -> None:
            await nodes(catalog.place(block)[0]).skip(context, 0, *damage[1:])

        read = partial(self._read_block, context, kept, reader)
        reads = _LOCAL_READS if is_local(catalog.files[0]) else _REMOTE_READS
        window = Window(context, catalog.blocks, read, report, reads)
        record_bytes = int(catalog.blocks.weights.sum()) // (catalog.length or 1) + 1
        reach = min(catalog.length, _BYTES_AHEAD // record_bytes) + 1
        order = Order(catalog.length, catalog.tag, reach=reach).with_blocks(catalog.blocks)
        least = max(1, min(_MOST_AT_ONCE, _BYTES_AT_ONCE // record_bytes))
        least = 1 << least.bit_length() - 1  # As most batches are, so that none spans two takes.
        return Index(order, window.take, record_bytes, least, window.expect)

    async def _read_block(
        self, context: Context, kept: "_Kept", reader: BlockReader, block: int
    ) -> Parts:
        assert kept.catalog is not None
        number, within = kept.catalog.place(block)
        file = kept.catalog.files[number]
        try:
            return await reader.read(block)
        except StorageError as error:
            records = kept.catalog.layouts[number].entry(within).records
            return [Damage(records, error, f"block {within}")]
        except StateError:
            await kept.indexing.forget(context, file)
            raise FormatError(
                f"{shown(file)} has changed since it was indexed. Start the epoch again, which "
                "brings the index up to date"
            ) from None


class _Known:
    """What the runs of one reader have learned. Its copies that run share this."""

    def __init__(self) -> None:
        self.scanned: Layouts = {}
        self.length: int | None = None


class _Kept:
    """For one run."""

    catalog: Catalog | None = None
    indexing: Indexing

    def close(self) -> None:
        self.catalog = None


class _Measuring(Node):
    """A run that only learns the reader's length."""

    kind = "index"

    def __init__(self, reader: IndexedFiles) -> None:
        super().__init__()
        self._reader, self.name = reader, reader.name

    async def run(self, context: Context, state: State) -> Stream:
        await self._reader.catalog(context)
        return
        yield
