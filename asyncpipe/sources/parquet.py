"""`read_parquet`, with its column batches and its shares of row groups."""

from contextlib import closing
from functools import partial
from typing import Any

from asyncpipe.core.blocks import Block
from asyncpipe.core.context import Context
from asyncpipe.core.errors import PipelineError
from asyncpipe.core.faults import OnError
from asyncpipe.core.node import ENDLESS
from asyncpipe.core.threads import off_loop
from asyncpipe.formats import arrow
from asyncpipe.formats.parquet import Parquet, row_counts
from asyncpipe.sources.arrow import ReadRecordBatches
from asyncpipe.sources.fetching import Fetching
from asyncpipe.sources.partitioned import FileSet
from asyncpipe.sources.tables import Opener
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import open_random

_MOST_ARRAYS = 1 << 9  # Made in one pass of the loop.


class _Checked:
    already = False  # In an earlier round.


class ReadParquet(ReadRecordBatches):
    """`number` is the file's place in its list, so that the ranks take turns to start a file."""

    opening = "footer"

    def __init__(
        self,
        files: FileSet,
        columns: list[str] | None,
        batch_size: int | None,
        shard: tuple[int, int] | None,
        limit: int,
        on_error: OnError,
        file: File,
        number: int = 0,
    ) -> None:
        settings = {"columns": columns, "batch_size": batch_size, "shard": shard}
        super().__init__("read_parquet", files, file, on_error, limit, **settings)
        self._columns, self._in_batches, self.unit = columns, bool(batch_size), batch_size or 1
        self._ranks, self._rank = shard or (1, 0)
        self._number = number
        if shard:
            self.declare(shards=(shard,))

    async def opener(self, context: Context) -> Opener:
        if self._ranks > 1 and not self._number and context.lineage.rounds == ENDLESS:
            if not (checked := context.learned(_Checked)).already:
                await self._check_enough(context)
            checked.already = True
        return partial(
            Parquet,
            columns=self._columns,
            partitions=await self._files.partitions_of(context, self.file),
            unit=self.unit,
            share=slice((self._rank - self._number) % self._ranks, None, self._ranks),
        )

    async def _check_enough(self, context: Context) -> None:
        """Fail on every rank at once, where an endless repeat would end on some of them."""
        if self._files.is_one_of_many:
            return
        if len(files := await self._files.listed(context)) >= self._ranks:
            return
        served = set()
        for number, name in enumerate(files):
            try:
                file = await open_random(context, name)
                with closing(Fetching(context, name, file, 0)) as fetcher:
                    counts = await off_loop(row_counts, fetcher)
                await file.aclose()
            except self.damage:  # Its own reader reports that.
                return
            served |= {(number + n) % self._ranks for n, rows in enumerate(counts) if rows}
        if 0 < len(served) < self._ranks:
            raise PipelineError(
                f"there are {self._ranks} shards, but the row groups reach only {len(served)} of "
                "them, so some ranks would get nothing. Shard the rows rather than the row "
                "groups: read_parquet(files, index=True).shard(num_shards, index)"
            )

    def to_block(self, data: Any) -> Block:
        if not self._in_batches:
            return super().to_block(data)
        return [arrow.to_arrays(data.slice(at, self.unit)) for at in range(0, len(data), self.unit)]

    def to_lasting_block(self, data: Any, texts: dict[Any, Any], *, is_swollen: bool) -> Block:
        if self._in_batches:
            return self.to_block(data)
        return super().to_lasting_block(data, texts, is_swollen=is_swollen)

    def rows_at_once(self, data: Any) -> int:
        if not self._in_batches:
            return super().rows_at_once(data)
        fitting = arrow.rows_at_once(len(data), data.columns)
        return min(self.unit * _MOST_ARRAYS // int(data.num_columns), fitting)
