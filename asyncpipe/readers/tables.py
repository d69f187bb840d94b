"""The readers of formats that describe themselves, and are read by ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.faults import OnError
from asyncpipe.formats.base import MAX_RECORD_SIZE
from asyncpipe.formats.rows import column_names
from asyncpipe.pipeline import Pipeline
from asyncpipe.readers.files import IndexOption, read_files
from asyncpipe.sources.files import Files
from asyncpipe.sources.partitioned import FileSet
from asyncpipe.storage.config import Storage

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def read_parquet(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    columns: Sequence[str] | None = None,
    batch_size: int | None = None,
    shard: tuple[int, int] | None = None,
    partition_types: Mapping[str, type] | None = None,
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[dict[str, Any]]:
    """A dict for each row of Parquet files.

        ap.read_parquet("s3://corpus/*.parquet", columns=["text"], index=True).shuffle(seed=0)

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        columns: the columns to read; no others are downloaded.
        batch_size: give dicts of columns instead, with this many rows or what is left of a row
            group. Numbers are NumPy arrays.
        shard: `(num_shards, index)`, to download and read only every n-th row group. With an
            index, use the method `Pipeline.shard` instead.
        partition_types: `str`, `int` or `float` for columns in folder names such as `month=01`.
        max_record_size: the most bytes in a decoded row.

    Raises:
        FormatError: the run meets a row that is too large, or a file that is damaged or is not
            Parquet.
        StorageError: a file cannot be listed or read.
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
        if index is not False:
            raise ArgumentError("with index=, use the method .shard(num_shards, index), not shard=")
    columns, given = column_names("columns", columns), _file_set(files, storage, partition_types)
    limit, on_error = checks.integer("max_record_size", max_record_size), checks.on_error(on_error)
    read = partial(ReadParquet, given, columns, batch_size, shard, limit, on_error)
    return read_files(given.files, storage, index, read)


def read_arrow(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    columns: Sequence[str] | None = None,
    partition_types: Mapping[str, type] | None = None,
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[dict[str, Any]]:
    """A dict for each row of Arrow IPC files and streams, such as Feather and Hugging Face's.

        ap.read_arrow("saved/train/*.arrow", columns=["text"])

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        columns: the columns to give.
        partition_types: `str`, `int` or `float` for columns in folder names such as `month=01`.
        max_record_size: the most bytes in a decoded row.

    Raises:
        FormatError: the run meets a row that is too large, or a file that is damaged or is not
            Arrow.
        StorageError: a file cannot be listed or read.
    """
    from asyncpipe.sources.arrow import ReadArrow

    given = _file_set(files, storage, partition_types)
    limit, on_error = checks.integer("max_record_size", max_record_size), checks.on_error(on_error)
    read = partial(ReadArrow, given, column_names("columns", columns), limit, on_error)
    return read_files(given.files, storage, index, read)


def read_arrays(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    dtype: DTypeLike | None = None,
    length: int | None = None,
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[Any]:
    """The rows of .npy files or, with `dtype`, of files that hold nothing but numbers.

        ap.read_arrays("tokens/*.bin", dtype=np.uint16, length=1024, index=True).shuffle(seed=0)

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        dtype: the type of the values in a raw file.
        length: cut each file's values into rows of this many. Those at a file's end that fill no
            row are left out with a warning, but a file with no whole row is an error.
        max_record_size: the most bytes in a row.

    Raises:
        FormatError: the run meets a file that is damaged, holds pickled objects, or does not fit
            `dtype` or `length`.
        StorageError: a file cannot be listed or read.
    """
    from asyncpipe.sources.npy import ReadArrays

    dtype = None if dtype is None else _plain_dtype(dtype)
    length = None if length is None else checks.integer("length", length)
    limit, on_error = checks.integer("max_record_size", max_record_size), checks.on_error(on_error)
    return read_files(files, storage, index, partial(ReadArrays, dtype, length, limit, on_error))


def _plain_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"dtype must be a NumPy type, as np.uint16 is, not {given!r}"
        ) from None
    if dtype.hasobject or dtype.shape or not dtype.itemsize:
        raise ArgumentError(f"dtype must be that of one value of a fixed size, not {dtype}")
    return dtype


def _file_set(files: Files, storage: Storage | None, types: Mapping[str, type] | None) -> FileSet:
    types = {} if types is None else types
    if not isinstance(types, Mapping) or not all(
        isinstance(key, str) and kind in (str, int, float) for key, kind in types.items()
    ):
        raise ArgumentTypeError(
            f"partition_types must give str, int or float by a column's name, not {types!r}"
        )
    return FileSet(files, storage, dict(types))
