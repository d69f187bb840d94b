""".npy files whose rows are the elements. The first element settles their shape and type."""

import shutil
import tempfile
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block, Path, Stacking
from asyncpipe.core.errors import ElementError
from asyncpipe.elements.columnar import Slices
from asyncpipe.writing.encoders.base import Encoder, Piece, unmasked

_NUMBERS = "biufc"


def _as_array(row: Any) -> NDArray[Any]:
    array = unmasked(row)
    if array.dtype.kind not in _NUMBERS:
        raise ElementError(
            f"it must be a number, or an array or list of numbers, not {row!r:.60}. Map it to "
            "its array first, or write Parquet"
        )
    # NumPy rounds a large integer that shares a list with a float.
    is_suspect = array.dtype == float and isinstance(row, list | tuple)
    if is_suspect and (abs(array) >= 2**53).any():
        given = np.array(row, object)
        if ((given != array) & (array == array)).any():
            raise ElementError("no one type holds all its numbers exactly")
    return array


def _of_rows(rows: list[Any], path: Path) -> NDArray[Any]:
    if set(map(type, rows)) != {np.ndarray}:
        rows = list(map(_as_array, rows))
    if len({row.dtype for row in rows}) > 1:
        raise ElementError("the rows differ in type")  # They are then converted apart.
    return np.array(rows)


class Arrays(Encoder):
    format, suffix = "arrays", ".npy"
    takes_columns = True
    _row: tuple[np.dtype[Any], tuple[int, ...]] | None = None
    _archive: IO[bytes] | None = None

    def __init__(self, compression: str | None, rank: int | None) -> None:
        super().__init__(compression, rank)
        self.suffix += ".zip" if compression else ""

    @property
    def layout(self) -> Any:
        return self._row and [self._row[0].str, self._row[1]]

    def restore(self, layout: Any) -> None:
        self._row = layout and (np.dtype(layout[0]), tuple(layout[1]))

    def encode(self, block: Block, first: int) -> Piece:
        is_array = type(block) is Slices  # Stacking would copy it.
        array = block.array if is_array else blocks.stack(block, Stacking(np.empty, _of_rows))
        if not isinstance(array, np.ndarray) or array.dtype.kind not in _NUMBERS:
            array = _of_rows(list(map(_as_array, blocks.rows(block))), ())
        dtype, shape = self._row or (array.dtype, array.shape[1:])
        if array.shape[1:] != shape:
            raise ElementError(
                f"it has shape {array.shape[1:]}, and the rows before it {shape}. Give them one "
                "length with pack(), or write Parquet"
            )
        if array.dtype != dtype:
            array = _exactly(array, dtype)
        return Piece(array, np.arange(1, len(array) + 1) * array[0].nbytes)

    def begin(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        if self.compression:  # The header has the count of rows, so nothing can be deflated yet.
            self._archive, self._file = file, tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, piece: Piece, count: int) -> None:
        array = np.ascontiguousarray(piece.data[:count])
        if not self._count:
            self._row = array.dtype, array.shape[1:]
            self._write_header()
        self._file.write(array.reshape(-1).view(np.uint8).data)
        self._count += count

    def end(self) -> None:
        self._file.seek(0)
        self._write_header()  # NumPy leaves room in a header for the first axis to grow.
        if self._archive is not None:
            self._deflate(self._archive)
            self.close()

    def _deflate(self, file: IO[bytes]) -> None:
        """As `np.savez_compressed` does, which is the one compressed form that NumPy loads."""
        member = zipfile.ZipInfo("rows.npy")  # With a fixed time, so the bytes are always the same.
        member.compress_type = zipfile.ZIP_DEFLATED
        self._file.seek(0)
        with (
            zipfile.ZipFile(file, "w") as archive,
            archive.open(member, "w", force_zip64=True) as out,
        ):
            shutil.copyfileobj(self._file, out)

    def close(self) -> None:
        if self._archive is not None:
            self._archive = None
            self._file.close()

    def _write_header(self) -> None:
        assert self._row is not None
        dtype, shape = self._row
        header = {"descr": dtype.str, "fortran_order": False, "shape": (self._count, *shape)}
        npy.write_array_header_1_0(self._file, header)


def _exactly(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype.kind != "c" or dtype.kind == "c":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
            # Both ways, since a comparison of two types may round, and a cast back may wrap around.
            back = (cast if array.dtype.kind == "c" else cast.real).astype(array.dtype)
        if all(np.array_equal(each, array, equal_nan=True) for each in (cast, back)):
            return cast
    raise ElementError(
        f"the rows before it are {dtype}, which cannot hold its {array.dtype} values unchanged. "
        "Give all rows one type, as np.asarray(row, np.float32) does"
    )
