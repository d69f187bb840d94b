"""`read_arrow`, and what it shares with `read_parquet`."""

from functools import partial
from typing import Any

from asyncpipe.core.blocks import Block
from asyncpipe.core.context import Context
from asyncpipe.core.faults import OnError
from asyncpipe.formats import arrow
from asyncpipe.formats.arrow_columns import DAMAGE
from asyncpipe.formats.arrow_ipc import open_arrow
from asyncpipe.formats.arrow_rows import late_rows_at_once, to_late_rows
from asyncpipe.sources.partitioned import FileSet
from asyncpipe.sources.tables import Opener, ReadTable
from asyncpipe.storage.config import File


class ReadRecordBatches(ReadTable):
    """A format whose decoder gives Arrow's record batches."""

    damage = DAMAGE

    def __init__(
        self, kind: str, files: FileSet, file: File, on_error: OnError, limit: int, **settings: Any
    ) -> None:
        if files.types:
            settings["partition_types"] = {k: v.__name__ for k, v in sorted(files.types.items())}
        super().__init__(kind, file, on_error, limit, **settings)
        self._files = files

    def to_block(self, data: Any) -> Block:
        if self.needs.columns:
            return arrow.to_block(data, by_rows=self.needs.scattered)
        return to_late_rows(data)

    def to_lasting_block(self, data: Any, texts: dict[Any, Any], *, is_swollen: bool) -> Block:
        return arrow.to_lasting_block(data, texts, is_swollen=is_swollen)

    def rows_at_once(self, data: Any) -> int:
        if self.needs.columns:
            return arrow.rows_at_once(len(data), data.columns)
        return late_rows_at_once(data)


class ReadArrow(ReadRecordBatches):
    def __init__(
        self,
        files: FileSet,
        columns: list[str] | None,
        limit: int,
        on_error: OnError,
        file: File,
        number: int = 0,
    ) -> None:
        super().__init__("read_arrow", files, file, on_error, limit, columns=columns)
        self._columns = columns

    async def opener(self, context: Context) -> Opener:
        partitions = await self._files.partitions_of(context, self.file)
        return partial(open_arrow, columns=self._columns, partitions=partitions)
