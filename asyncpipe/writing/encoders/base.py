"""What a format implements in order to be written."""

from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError
from asyncpipe.index.cutting import Cutter
from asyncpipe.index.written import sidecar
from asyncpipe.writing.encoders.compression import SUFFIXES, Deflater


class Piece(NamedTuple):
    """Some rows, encoded."""

    data: Any
    ends: NDArray[np.int64]  # For each row, the bytes up to its end, before compression.
    needs_new_part: bool = False


class Encoder:
    """Writes one part after another: `begin`, any number of `write`, and `end`."""

    format: str
    suffix: str
    takes_columns = False  # It takes any block. Otherwise it is given lists.
    seconds = 0.002  # How long a call of `encode` should take.

    def __init__(self, compression: str | None, rank: int | None) -> None:
        self.compression, self.rank = compression, rank

    @property
    def layout(self) -> Any:
        """As JSON, what later parts must keep to."""
        return None

    def restore(self, layout: Any) -> None:
        """Go on from the `layout` of an earlier run, or start afresh with None."""

    def encode(self, block: Block, first: int) -> Piece:
        """Rows from number `first` on. It may be called again for them, so it changes nothing.

        After any error it is given fewer rows at a time. The error for a single row is final.
        """
        raise NotImplementedError

    def begin(self, file: IO[bytes]) -> None:
        raise NotImplementedError

    def write(self, piece: Piece, count: int) -> None:
        """Add the first `count` rows of a piece."""
        raise NotImplementedError

    def end(self) -> bytes | None:
        """Gives the part's index, unless the format describes itself."""
        raise NotImplementedError

    def close(self) -> None:
        """Nothing more will be written, and any open part is given up."""


class StreamEncoder(Encoder):
    """For a format that is its rows' bytes, one after another."""

    trailer = b""
    has_lines = False

    def __init__(self, compression: str | None, rank: int | None) -> None:
        super().__init__(compression, rank)
        self.suffix += SUFFIXES[compression] if compression else ""

    def begin(self, file: IO[bytes]) -> None:
        self._out = Deflater(file, self.compression) if self.compression else file
        self._file, self._blocks = file, Cutter()
        self._rows = self._size = 0

    def write(self, piece: Piece, count: int) -> None:
        ends = piece.ends[:count]
        self._out.write(memoryview(piece.data)[: ends[-1]])
        lines = range(self._rows + 1, self._rows + count + 1) if self.has_lines else None
        self._blocks.add(self._size + ends, lines)
        self._rows, self._size = self._rows + count, self._size + int(ends[-1])

    def end(self) -> bytes:
        self._out.write(self.trailer)
        self._out.flush()
        reader, size = f"read_{self.format}", self._size + len(self.trailer)
        is_compressed = self.compression is not None
        return sidecar(reader, self._blocks, size, self._file.tell(), compressed=is_compressed)


def joined(rows: list[bytes]) -> Piece:
    return Piece(b"".join(rows), np.fromiter(map(len, rows), np.int64, len(rows)).cumsum())


def not_a_dict(row: Any, example: str) -> ElementError:
    return ElementError(f"it must be a dict, such as {example}, not {type(row).__name__}")


def unmasked(value: Any) -> NDArray[Any]:
    """An array, a tensor or a list as an array."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise ElementError("a masked array would lose its mask: write x.data and x.mask")
    return np.asarray(value)
