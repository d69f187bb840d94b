"""Tidy CSV text to columns, by pyarrow, which is trusted only where it agrees with `csv_values`."""

import codecs
import re
from collections.abc import Mapping
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from asyncpipe.formats.csv_quotes import Dialect
from asyncpipe.formats.csv_values import MISSING, TRUTHS, Spelling

_TYPES = {
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    np.bool_: pa.bool_(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
}
# Parts of the spellings that pyarrow reads and we refuse: 0x10, nan(1) and the year 0.
_TOO_LENIENT = {
    int: (b"0x", b"0X"),
    float: (b"n(", b"N("),
    date: (b"0000-",),
    datetime: (b"0000-",),
}
_MISSING_PATTERN = f"^(?:{'|'.join(map(re.escape, MISSING))})$"
_LONGEST_EXPONENT = 16
_MOST_BYTES = 1 << 30  # pyarrow counts the bytes of a block in 32 bits.


class ArrowReader:
    """Reads the stretches of one file, on any number of threads.

    Rows have `width` cells. `kinds` has the type of each wanted column, by its place.
    """

    def __init__(
        self, dialect: Dialect, width: int, kinds: Mapping[int, Any], spelling: Spelling
    ) -> None:
        self._dialect, self._width, self._places = dialect, width, list(kinds)
        self._decimal = spelling.decimal or "."
        # With a hint of commas, 1.234 is in doubt, and pyarrow would just read it.
        known = _TYPES.keys() - {float} if spelling.hint_of_commas else _TYPES.keys()
        self._kinds = {place: kind for place, kind in kinds.items() if kind in known}
        # The columns that did not convert last time. This only saves an attempt that would fail.
        self._unusual: set[int] = set()

    def read(self, text: bytes) -> dict[int, pa.Array] | None:
        """The columns by place, as strings where pyarrow cannot convert every cell exactly.

        None if it cannot split the text exactly, as when a row has another width.
        """
        if not _is_safe_to_split(text) or self._dialect.delimiter == "\0":
            return None
        doubtful = {kind for kind in set(self._kinds.values()) if self._may_misread(kind, text)}
        types = {
            place: _TYPES[kind]
            for place, kind in self._kinds.items()
            if kind not in doubtful and place not in self._unusual
        }
        columns = self._parse(text, types)
        if columns is None and types:
            columns, types = self._parse(text, {}), {}
        if columns is None:
            return None
        unusual = set()
        for place in self._kinds.keys() - types.keys():
            kind = self._kinds[place]
            if (converted := self._cast(columns[place], kind)) is not None:
                columns[place] = converted
            elif _TYPES[kind] != pa.bool_():  # A cast knows fewer truth values than a parse does.
                unusual.add(place)
        self._unusual = unusual
        return columns

    def _parse(self, text: bytes, types: dict[int, pa.DataType]) -> dict[int, pa.Array] | None:
        # Arrow's own memory, since its I/O thread would need the GIL to let go of Python's, and
        # that aborts a process which is ending.
        buffer = pa.allocate_buffer(len(text))
        memoryview(buffer).cast("B")[:] = text
        reading = pa.csv.ReadOptions(
            column_names=list(map(str, range(self._width))),
            block_size=len(text) + 1,
            use_threads=False,
        )
        parsing = pa.csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            quote_char='"' if self._dialect.quoted else False,
            escape_char="\\" if self._dialect.escaped else False,
            newlines_in_values=True,
        )
        converting = pa.csv.ConvertOptions(
            include_columns=list(map(str, self._places)),
            column_types={str(place): types.get(place, pa.string()) for place in self._places},
            null_values=MISSING,
            true_values=[spelled for spelled, truth in TRUTHS.items() if truth],
            false_values=[spelled for spelled, truth in TRUTHS.items() if not truth],
            decimal_point=self._decimal,
            check_utf8=False,
        )
        try:
            table = pa.csv.read_csv(pa.BufferReader(buffer), reading, parsing, converting)
        except pa.ArrowInvalid:
            return None
        (batch,) = table.to_batches()  # One block gives one batch.
        return dict(zip(self._places, batch.columns, strict=True))

    def _cast(self, cells: pa.Array, kind: Any) -> pa.Array | None:
        characters = cells.buffers()[2].to_pybytes()
        if self._may_misread(kind, characters):
            return None
        if kind is float and self._decimal == ",":
            if b"." in characters:
                return None
            cells = pc.replace_substring(cells, ",", ".")
        cells = pc.ascii_trim(cells, " \t")
        is_missing = pc.match_substring_regex(cells, _MISSING_PATTERN)
        cells = pc.if_else(is_missing, pa.nulls(len(cells), pa.string()), cells)
        try:
            return cells.cast(_TYPES[kind])
        except pa.ArrowInvalid:
            return None

    def _may_misread(self, kind: Any, text: bytes) -> bool:
        if kind is float and self._decimal == "," and _has_endless_exponent(text):
            return True
        # The search for one byte is much quicker, and usually settles it.
        return any(part[-1] in text and part in text for part in _TOO_LENIENT.get(kind, ()))


def is_arrow(column: Any) -> bool:
    return isinstance(column, pa.Array)


def is_text(column: pa.Array) -> bool:
    return bool(column.type == pa.string())


def matching(cells: pa.Array, pattern: str) -> list[int]:
    """The rows in which a regular expression finds something."""
    rows: list[int] = pc.indices_nonzero(pc.match_substring_regex(cells, pattern)).to_pylist()
    return rows


def _is_safe_to_split(text: bytes) -> bool:
    """pyarrow drops a leading byte-order mark, and some versions miss a quote near a NUL."""
    if text.startswith(codecs.BOM_UTF8) or b"\0" in text or len(text) > _MOST_BYTES:
        return False
    if not text.isascii():
        try:
            text.decode()  # pyarrow would check only the columns that are wanted.
        except UnicodeDecodeError:
            return False
    return True


def _has_endless_exponent(text: bytes) -> bool:
    """Numbers with decimal commas are read through `Decimal`, which refuses such an exponent."""
    if b"e" not in text and b"E" not in text:
        return False
    codes = np.frombuffer(text, np.uint8)
    places = np.flatnonzero((codes == ord("e")) | (codes == ord("E"))) + 2  # Past any sign.
    for _ in range(_LONGEST_EXPONENT):
        found = codes.take(places, mode="clip")
        places = places[(found >= ord("0")) & (found <= ord("9"))] + 1
    return bool(places.size)
