"""The readers of formats that are parsed from front to back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, overload

from asyncpipe.core import checks
from asyncpipe.core.faults import OnError
from asyncpipe.formats.base import MAX_RECORD_SIZE, Format
from asyncpipe.formats.features import Features
from asyncpipe.formats.text import Lines
from asyncpipe.pipeline import Pipeline
from asyncpipe.readers.files import IndexOption, read_files
from asyncpipe.sources.files import Files
from asyncpipe.sources.reading import ReadStream
from asyncpipe.storage.config import Storage


def read_lines(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    encoding: str = "utf-8",
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[str]:
    """Each line of text as it stands, without its LF or CRLF. Blank lines are kept.

        ap.read_lines("logs/*.txt.gz").filter(str.strip)

    The files may be compressed with gzip, zstd, bz2 or xz.

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        encoding: that of the text, if it is not UTF-8.
        max_record_size: the most bytes in a line.

    Raises:
        FormatError: the run meets a line that is too long or is not in the encoding.
        StorageError: a file cannot be listed or read.
    """
    return _stream(files, storage, on_error, index, max_record_size, Lines(encoding))


def read_jsonl(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    encoding: str = "utf-8",
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[Any]:
    """The JSON value on each line. Blank lines are passed over.

        ap.read_jsonl("s3://corpus/web/*.jsonl.zst", on_error="skip")

    The files may be compressed with gzip, zstd, bz2 or xz.

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        encoding: that of the text, if it is not UTF-8.
        max_record_size: the most bytes in a line.

    Raises:
        FormatError: the run meets a line that is no JSON or is too long, or a file that is one
            array, which is for `read_json`.
        StorageError: a file cannot be listed or read.
    """
    from asyncpipe.formats.jsonl import JsonLines

    return _stream(files, storage, on_error, index, max_record_size, JsonLines(encoding))


def read_json(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    encoding: str = "utf-8",
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[Any]:
    """The values of the JSON array that each file holds, read a few at a time.

        ap.read_json("instructions.json").map(lambda record: record["output"])

    The files may be compressed with gzip, zstd, bz2 or xz.

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        encoding: that of the text, if it is not UTF-8.
        max_record_size: the most bytes of one value. The array may have any size.

    Raises:
        FormatError: the run meets a bad value, or a file that is no array or is cut short.
        StorageError: a file cannot be listed or read.
    """
    from asyncpipe.formats.json_array import JsonArray

    return _stream(files, storage, on_error, index, max_record_size, JsonArray(encoding))


def read_csv(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    types: Mapping[str, Callable[[str], Any]] | None = None,
    columns: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    quoted: bool | None = None,
    escaped: bool | None = None,
    skip_lines: int | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    encoding: str = "utf-8",
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[dict[str, Any]]:
    """A dict for each row, keyed by the header. Values are strings unless `types` says otherwise.

        ap.read_csv("sales.csv", types={"price": float, "day": datetime.date})

    The files may be compressed with gzip, zstd, bz2 or xz.

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        types: for some columns `int`, `float`, `Decimal`, `bool`, `date` or `datetime`, which
            read an empty cell, NA or NULL as None, or any function of the cell's text.
        columns: the columns to keep. Here and in `types`, letter case need not match the file's.
        names: the names of all columns, for a file with no header.
        delimiter: by default a comma, semicolon, tab or bar, whichever the first rows show.
        quoted: False if quotes are plain text, and True if they enclose cells. By default they
            enclose cells, except where the rows of a tab-separated file show otherwise.
        escaped: whether a backslash makes text of a quote, a delimiter or a backslash. By
            default it does if the first rows can only be read that way.
        skip_lines: how many lines stand above the table. By default a plain title is recognised.
        decimal: the decimal mark, if the first rows leave it open.
        day_first: whether 01/02/2024 is in February, if the first rows leave it open.
        encoding: that of the text, if it is not UTF-8.
        max_record_size: the most bytes in a row.

    Raises:
        FormatError: the run meets a row that does not fit, or a file that has two readings.
            The message names the line, and the option that decides.
        StorageError: a file cannot be listed or read.
    """
    from asyncpipe.formats.csv import Csv

    form = Csv(
        types=types, columns=columns, names=names, delimiter=delimiter, quoted=quoted,
        escaped=escaped, skip_lines=skip_lines, decimal=decimal, day_first=day_first,
        encoding=encoding,
    )  # fmt: skip
    return _stream(files, storage, on_error, index, max_record_size, form)


@overload
def read_tfrecord(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    features: None = None,
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[bytes]: ...


@overload
def read_tfrecord(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    features: Features,
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[dict[str, Any]]: ...


def read_tfrecord(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    features: Features | None = None,
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[Any]:
    """The bytes of each record or, with `features`, a dict from each `tf.train.Example`.

        ap.read_tfrecord(files, features={"label": int, "v": ap.Feature(np.float32, shape=(3,))})

    The files may be compressed with gzip, zlib, zstd, bz2 or xz.

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        features: a type or a `Feature` for each name. A block of records is then parsed at once,
            which is much faster than mapping `parse_example`.
        max_record_size: the most bytes in a record.

    Raises:
        FormatError: the run meets a wrong checksum, a file that is cut short, or a record that
            does not fit `features`.
        StorageError: a file cannot be listed or read.
    """
    from asyncpipe.formats.tfrecord import TFRecord

    return _stream(files, storage, on_error, index, max_record_size, TFRecord(features))


def read_webdataset(
    files: Files,
    *,
    storage: Storage | None = None,
    on_error: OnError = "raise",
    index: IndexOption = False,
    decode: bool = False,
    max_record_size: int = MAX_RECORD_SIZE,
) -> Pipeline[dict[str, Any]]:
    """The samples in tar shards: `__key__`, `__url__`, and each member's bytes under its suffix.

        ap.read_webdataset("train-{000..127}.tar", decode=True).map(lambda s: (s["jpg"], s["cls"]))

    The files may be compressed with gzip, zstd, bz2 or xz.

    Args:
        files: a path, URL, folder or pattern, or a list of them, as for `list_files`.
        storage: the credentials, retries and cache with which they are reached.
        on_error: "raise", "skip", or a function `(error, record)` that returns to skip.
        index: True, or the path or URL at which to keep the index. The reader then has a length,
            and `shuffle()` needs no buffer.
        decode: whether members that end in `cls`, `txt`, `json` and `npy` become an int, a str,
            a JSON value and an array. All others stay bytes, and no pickle is ever loaded.
        max_record_size: the most bytes in a sample.

    Raises:
        FormatError: the run meets a damaged archive, a member that is a link or cannot be
            decoded, or a sample whose members are not next to each other.
        StorageError: a file cannot be listed or read.
    """
    from asyncpipe.formats.webdataset import WebDataset

    form = WebDataset(checks.flag("decode", decode))
    return _stream(files, storage, on_error, index, max_record_size, form)


def _stream(
    files: Files,
    storage: Storage | None,
    on_error: OnError,
    index: IndexOption,
    limit: int,
    form: Format,
) -> Pipeline[Any]:
    limit = checks.integer("max_record_size", limit)
    return read_files(
        files, storage, index, partial(ReadStream, form, limit, checks.on_error(on_error))
    )
