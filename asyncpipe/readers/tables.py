"""The readers of formats that describe themselves, and are read by ranges."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.faults import OnError
from asyncpipe.formats.rows import column_names
from asyncpipe.pipeline import Pipeline
from asyncpipe.readers.files import IndexOption, read_files
from asyncpipe.sources.files import Files
from asyncpipe.storage.config import Storage


def read_parquet(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    columns: Sequence[str] | None = None,
    batch_size: int | None = None,
    shard: tuple[int, int] | None = None,
) -> Pipeline[dict[str, Any]]:
    """A dict for each row.

        ap.read_parquet("s3://corpus/*.parquet", columns=["text"], shard=(world_size, rank))

    Args:
        columns: the columns to read; no others are downloaded.
        batch_size: give dicts of columns instead, with this many rows or what is left of a row
            group. Numbers are NumPy arrays.
        shard: `(num_shards, index)`, to download and read only every n-th row group.
    """
    from asyncpipe.sources.parquet import ReadParquet

    if batch_size is not None:
        batch_size = checks.integer("batch_size", batch_size)
    if shard is not None:
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise ArgumentTypeError(f"shard must be a pair (num_shards, index), not {shard!r}")
        shard = checks.integer("num_shards", shard[0]), checks.integer("index", shard[1], 0)
        if shard[1] >= shard[0]:
            raise ArgumentError(f"in shard=(num_shards, index), {shard} needs a lower index")
    columns, on_error = column_names("columns", columns), checks.on_error(on_error)
    return read_files(
        files, storage, index, partial(ReadParquet, columns, batch_size, shard, on_error)
    )


def read_arrow(files: Files) -> Pipeline[dict[str, Any]]:
    raise NotImplementedError


def read_arrays(files: Files) -> Pipeline[Any]:
    raise NotImplementedError
