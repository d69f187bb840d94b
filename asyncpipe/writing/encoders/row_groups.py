"""Parquet's row groups, each written on a second thread while the next one's rows are converted."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

_SAMPLE = 2048
_BUFFER_BYTES = 2 << 20


class RowGroups:
    """An error in writing one is raised by the next call."""

    def __init__(self, compression: str | None) -> None:
        self._compression = compression
        self._thread = ThreadPoolExecutor(1, "asyncpipe-parquet")
        self._pending: Future[None] | None = None
        self._writer: Any = None
        self._sink: Any = None

    def begin(self, file: IO[bytes]) -> None:
        # Buffered, since each write to a Python file waits for the GIL. The file must stay open.
        borrowed = SimpleNamespace(
            write=file.write, flush=file.flush, close=file.flush, closed=False
        )
        self._sink = pa.BufferedOutputStream(pa.PythonFile(borrowed, "w"), _BUFFER_BYTES)

    def write(self, pieces: list[Any]) -> None:
        """Takes the list, which holds arrays of structs."""
        self._wait()
        self._pending = self._thread.submit(self._write, pieces)

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, pieces: list[Any]) -> None:
        rows = pa.concat_arrays(pieces)  # Or pyarrow would end its pages by where the pieces do.
        pieces.clear()
        batch = pa.RecordBatch.from_struct_array(rows)
        if self._writer is None:
            self._writer = pq.ParquetWriter(
                self._sink,
                batch.schema,
                compression=self._compression,
                use_dictionary=list(_repetitive(rows, ())),
            )
        self._writer.write_batch(batch, row_group_size=len(batch))

    def end(self) -> None:
        self._wait()
        self._writer.close()
        self._sink.close()
        self._writer = self._sink = None

    def close(self) -> None:
        """What is open would otherwise write to its file whenever it is collected."""
        self._thread.shutdown()
        for opened in self._writer, self._sink:
            with suppress(OSError, pa.ArrowException):
                if opened is not None:
                    opened.close()
        if self._writer is not None:
            self._writer.is_open = False


def _repetitive(array: Any, path: tuple[str, ...]) -> Iterator[str]:
    """The columns that are worth a dictionary. pyarrow would build one for each, which is slow."""
    if pa.types.is_struct(array.type):
        for field, column in zip(array.type, array.flatten(), strict=True):
            yield from _repetitive(column, (*path, field.name))
    elif pa.types.is_list(array.type):
        yield from _repetitive(array.flatten(), (*path, "list", "element"))
    elif array.null_count < len(array) and array.type != pa.float16():
        sample = array[:_SAMPLE].drop_null()
        repeats = len(sample) - len(sample.unique())
        # n draws from k values have about n * n / 2k repeats. So: does each value come twice?
        if len(sample) ** 2 <= repeats * len(array):
            yield ".".join(path)
