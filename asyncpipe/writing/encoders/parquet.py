"""Parquet. The schema comes from the rows, and widens when one needs that.

Until a row group is written, widening costs nothing. After that it begins a new part, and a new
column is an error: programs that take a folder's schema from one file would silently leave it out.
"""

import base64
import logging
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError
from asyncpipe.writing.encoders.arrow_types import column_name, columns_of, fit, sizes_of, wider
from asyncpipe.writing.encoders.arrow_values import to_arrow
from asyncpipe.writing.encoders.base import Encoder, Piece, not_a_dict
from asyncpipe.writing.encoders.row_groups import RowGroups

GROUP_BYTES = 16 << 20
_GROUP_ROWS = 1 << 20
_MOST_WIDENINGS = 1000
_MOST_PIECES = 256
_EXAMPLE = "{'id': 7, 'text': 'a row'}"
_SECONDS_A_COLUMN = 0.0002

logger = logging.getLogger("asyncpipe")


class Parquet(Encoder):
    format, suffix = "parquet", ".parquet"
    takes_columns = True

    def __init__(self, compression: str | None, rank: int | None) -> None:
        super().__init__(compression, rank)
        self._type: Any = pa.null()  # Of a row, as a struct.
        self._is_settled = False  # A row group has been written.
        self._widenings = 0
        self._groups = RowGroups(compression)
        self._has_groups = False  # The open part has.
        self._group: list[Any] = []
        self._joined = 0  # How many arrays of the group are themselves joined from small ones.
        self._group_rows = self._group_bytes = 0

    @property
    def layout(self) -> Any:
        return base64.b64encode(pa.schema(self._type).serialize()).decode()

    def restore(self, layout: Any) -> None:
        if layout is not None:
            self._adopt(pa.struct(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(layout)))))
            self._is_settled = True

    def _adopt(self, kind: Any) -> None:
        self._type = kind
        # Each column has a fixed cost, which would otherwise shrink a wide table's pieces to a row.
        self.seconds = Encoder.seconds + _SECONDS_A_COLUMN * len(columns_of(kind))

    def encode(self, block: Block, first: int) -> Piece:
        if isinstance(block, list) and not isinstance(block[0], Mapping):
            raise not_a_dict(block[0], _EXAMPLE)
        rows = to_arrow(block)
        if not pa.types.is_struct(rows.type) or rows.null_count:
            raise not_a_dict(blocks.rows(block)[0], _EXAMPLE)
        kind = wider(self._type, rows.type)
        if widens := kind != self._type:
            if len(rows) > 1:  # So that the schema changes at the same row in every run.
                raise ElementError("one of the rows needs another schema")
            self._check_widening(kind)
        rows = fit(rows, kind)
        ends = np.broadcast_to(sizes_of(rows), len(rows)).cumsum()
        return Piece(rows, ends, needs_new_part=widens and self._has_groups)

    def _check_widening(self, kind: Any) -> None:
        old, new = columns_of(self._type), columns_of(kind)
        for path in new:
            if pa.types.is_struct(new[path]):
                what = f"{column_name(path)} is" if path else "it is"
                raise ElementError(f"{what} an empty dict, which Parquet cannot hold: give None")
            # A column of nothing but None may turn out to hold dicts.
            is_known = path in old or any(path[:depth] in old for depth in range(len(path)))
            if self._is_settled and not is_known:
                raise ElementError(
                    f"{column_name(path)} is new, and the rows that are written lack it. Give "
                    "it to every row from the first, with None where it has no value"
                )
        if self._widenings == _MOST_WIDENINGS:
            raise ElementError(
                "the rows keep bringing new keys, and each is a column. Turn a dict whose keys "
                "are data into a list of {'key': ..., 'value': ...}"
            )
        if not self._has_groups:
            for rows in self._group:
                fit(rows, kind)

    def begin(self, file: IO[bytes]) -> None:
        self._groups.begin(file)

    def write(self, piece: Piece, count: int) -> None:
        rows, ends = piece.data, piece.ends
        if rows.type != self._type:
            self._widen(rows.type)
        start = 0
        while start < count:
            before = int(ends[start - 1]) if start else 0
            filling = int(ends.searchsorted(before + GROUP_BYTES - self._group_bytes)) + 1
            stop = min(count, filling, start + _GROUP_ROWS - self._group_rows)
            self._hold(rows[start:stop])
            self._group_bytes += int(ends[stop - 1]) - before
            if self._group_bytes >= GROUP_BYTES or self._group_rows == _GROUP_ROWS:
                self._write_group()
            start = stop

    def _hold(self, rows: Any) -> None:
        self._group.append(rows)
        self._group_rows += len(rows)
        if len(self._group) - self._joined > _MOST_PIECES:  # Single rows take far more than bytes.
            self._group[self._joined :] = [pa.concat_arrays(self._group[self._joined :])]
            self._joined += 1

    def _widen(self, kind: Any) -> None:
        if self._is_settled:
            old = columns_of(self._type)
            changes = [
                (path, new) for path, new in columns_of(kind).items() if new != old.get(path)
            ]
            logger.warning(
                "the Parquet parts from here on have a wider schema than those before: %s",
                ", ".join(f"{column_name(path)} is {new}" for path, new in changes),
            )
        self._group = [fit(pa.concat_arrays(self._group), kind)] if self._group else []
        self._joined = len(self._group)
        self._widenings += 1
        self._adopt(kind)

    def _write_group(self) -> None:
        self._groups.write(self._group)
        self._group, self._joined, self._group_rows, self._group_bytes = [], 0, 0, 0
        self._is_settled = self._has_groups = True

    def end(self) -> None:
        if self._group:
            self._write_group()
        self._groups.end()
        self._has_groups = False

    def close(self) -> None:
        self._groups.close()
