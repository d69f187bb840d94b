"""Where the rows of CSV text end, which resuming needs and no CSV library reports.

The libraries split the cells. They do not agree on blank rows, spaces around quotes or a quote
that is never closed, so they are given a tidied text that has none of these.
"""

import csv
import enum
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncpipe.formats.csv_quotes import (
    Codes,
    Dialect,
    Quoting,
    double_lone_backslashes,
    find_quoting,
    mask_escapes,
    merged_rows,
)
from asyncpipe.formats.text import CR, LF, Offsets

_SPACE = ord(" ")
_field_limit_lock = threading.Lock()


class Flaw(enum.Enum):
    MISQUOTED = enum.auto()
    MERGED = enum.auto()
    UNDECODABLE = enum.auto()


class Slab(NamedTuple):
    """The whole rows at the start of some bytes, without the blank ones."""

    dialect: Dialect
    size: int  # The bytes and lines that they take up, blank rows included.
    line_count: int
    starts: Offsets
    ends: Offsets
    lines: Offsets  # The last of each row, counted from 1.
    text: bytes  # Tidied. Row i lies between `bounds[i]` and `bounds[i + 1]`.
    bounds: Offsets
    flaws: dict[int, Flaw]  # Of quoting, by row.
    plain: dict[int, bytes]  # The text of the rows whose quotes are text, unlike the others'.

    def is_regular(self, rows: range) -> bool:
        """Whether `text` has these rows, as a library can read them."""
        return all(odd.keys().isdisjoint(rows) for odd in (self.flaws, self.plain) if odd)

    def cells(self, rows: range) -> tuple[list[list[str]], dict[int, Flaw]]:
        """The cells of some rows, by the `csv` module, and the flaws by row."""
        bounds = self.bounds[rows.start : rows.stop + 1].tolist()
        texts, flaws = [], {}
        for row, start, stop in zip(rows, bounds, bounds[1:], strict=False):
            if row in self.flaws:
                flaws[row] = self.flaws[row]
            try:
                texts.append(self.text[start:stop].decode())
            except UnicodeDecodeError:
                texts.append(self.text[start:stop].decode(errors="replace"))
                flaws[row] = Flaw.UNDECODABLE
        table = _split(texts, self.dialect)
        for row in filter(self.plain.__contains__, rows if self.plain else ()):
            text = self.plain[row].decode(errors="replace")
            table[row - rows.start] = _split([text], self.dialect._replace(quoted=False))[0]
        return table, flaws


def find_rows(data: bytes, dialect: Dialect, final: bool) -> Slab:
    """The rows of `data`, which starts at a row. Unless it is `final`, the last may be left."""
    raw, size, delimiter = data, len(data), ord(dialect.delimiter)
    if final and data[-1:] not in (b"", b"\n", b"\r"):
        data += b"\n"
    # A CR at the very end may be half of a CRLF.
    newline = data.rfind(b"\n")
    length = max(newline, data.rfind(b"\r", newline + 1, len(data) - (not final))) + 1
    codes = np.frombuffer(data, np.uint8, length)
    ends, quoting = _line_ends(data, codes), Quoting()
    lines = np.arange(1, len(ends) + 1)
    if dialect.quoted and data.find(b'"', 0, length) >= 0:
        masked = mask_escapes(data, dialect)
        quoting = find_quoting(masked, np.frombuffer(masked, np.uint8, length), delimiter, final)
        outside = quoting.outside(ends)
        ends, lines = ends[outside], lines[outside]
    bounds = np.concatenate(((0,), ends))
    starts, used, line_count = bounds[:-1], int(bounds[-1]), int(lines[-1]) if lines.size else 0
    blank = _blank_rows(data, codes, bounds, delimiter)
    merged = merged_rows(data, codes, bounds, quoting, delimiter) if dialect.is_wary else ends[:0]
    if blank or dialect.padded or quoting.spaces.size or quoting.unclosed.size:
        filled = np.ones(len(ends), bool)
        filled[blank] = False
        data, bounds = _tidy(codes, bounds, filled, quoting, dialect)
        starts, ends, lines = starts[filled], ends[filled], lines[filled]
    if dialect.escaped:
        data, bounds = double_lone_backslashes(data, bounds, dialect)
    if used > size:  # The last line break was added above.
        used, ends = size, np.minimum(ends, size)
    flaws = dict.fromkeys(ends.searchsorted(merged, "right").tolist(), Flaw.MERGED)
    plain = {}
    for row in ends.searchsorted(quoting.unclosed[quoting.unclosed < used], "right").tolist():
        text = raw[starts[row] : ends[row]] if dialect.is_lenient else b""
        if len(text.splitlines()) == 1:
            plain[row] = text
        else:
            flaws[row] = Flaw.MISQUOTED
    return Slab(dialect, used, line_count, starts, ends, lines, data, bounds, flaws, plain)


def first_line(row: bytes, last_line: int) -> int:
    return last_line - len(row.splitlines()) + 1


def _line_ends(data: bytes, codes: Codes) -> Offsets:
    is_last = codes == LF
    if CR in data:
        returns = np.flatnonzero(codes == CR)
        is_last[returns[codes.take(returns + 1, mode="clip") != LF]] = True
    return np.flatnonzero(is_last) + 1


def _blank_rows(data: bytes, codes: Codes, bounds: Offsets, delimiter: int) -> list[int]:
    first = codes.take(bounds[:-1])
    rows = np.flatnonzero((first <= _SPACE) | (first == delimiter))
    nothing = b" \t\r\n" + bytes([delimiter])
    spans = zip(rows.tolist(), bounds[rows].tolist(), bounds[rows + 1].tolist(), strict=True)
    return [row for row, start, stop in spans if not data[start:stop].strip(nothing)]


def _tidy(
    codes: Codes, bounds: Offsets, filled: NDArray[np.bool_], quoting: Quoting, dialect: Dialect
) -> tuple[bytes, Offsets]:
    """The text of the `filled` rows without the spaces that are no data, and their bounds in it."""
    kept = np.zeros(len(codes), bool)
    kept[: bounds[-1]] = filled.repeat(np.diff(bounds))
    kept[quoting.spaces] = False
    if dialect.padded:
        masked = np.frombuffer(mask_escapes(codes.tobytes(), dialect), np.uint8)
        delimiters = np.flatnonzero(masked == ord(dialect.delimiter))
        gaps = delimiters[quoting.outside(delimiters)] + 1
        while (gaps := gaps[codes.take(gaps) == _SPACE]).size:
            kept[gaps] = False
            gaps = gaps + 1
    # Such a quote would swallow the cells after it. Its row is read otherwise, or not at all.
    codes = codes.copy()
    codes[quoting.unclosed] = ord("~" if dialect.delimiter == "*" else "*")
    bounds = np.concatenate(((0,), bounds[1:][filled]))
    return codes[kept].tobytes(), bounds - np.flatnonzero(~kept).searchsorted(bounds)


def _split(rows: list[str], dialect: Dialect) -> list[list[str]]:
    def read() -> list[list[str]]:
        reader = csv.reader(
            rows,
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
            escapechar="\\" if dialect.escaped else None,
        )
        return list(reader)

    try:
        return read()
    except csv.Error:
        # A cell is over the module's limit. That is the whole program's, so it is put back.
        with _field_limit_lock:
            limit = csv.field_size_limit(max(csv.field_size_limit(), *map(len, rows)))
            try:
                return read()
            finally:
                csv.field_size_limit(limit)
