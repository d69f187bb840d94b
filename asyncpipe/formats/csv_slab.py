"""Where the rows of CSV text end, which resuming needs and no CSV library reports.

The libraries split the cells. They do not agree on blank rows, spaces around quotes or a quote
that is never closed, so they are given a tidied text that has none of these.
"""

import csv
import enum
import re
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncpipe.formats.text import CR, LF, Offsets

Codes = NDArray[np.uint8]

_QUOTE, _SPACE = b'" '
_QUOTED = re.compile(rb'[^"]*+(?:""[^"]*+)*')
_SPACES = re.compile(rb" *")
_NONE = np.empty(0, np.intp)
_field_limit_lock = threading.Lock()


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    padded: bool = False  # Spaces after a delimiter belong to it.


class Flaw(enum.Enum):
    MISQUOTED = enum.auto()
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
    misquoted: frozenset[int]

    def cells(self, rows: range) -> tuple[list[list[str]], dict[int, Flaw]]:
        """The cells of some rows, by the `csv` module, and the flaws by row."""
        bounds = self.bounds[rows.start : rows.stop + 1].tolist()
        texts, flaws = [], {}
        for row, start, stop in zip(rows, bounds, bounds[1:], strict=False):
            if row in self.misquoted:
                flaws[row] = Flaw.MISQUOTED
            try:
                texts.append(self.text[start:stop].decode())
            except UnicodeDecodeError:
                texts.append(self.text[start:stop].decode(errors="replace"))
                flaws[row] = Flaw.UNDECODABLE
        return _split(texts, self.dialect), flaws


class _Quoting(NamedTuple):
    edges: Offsets = _NONE  # A place is in a quoted cell if an odd number of these are before it.
    spaces: Offsets = _NONE  # Around quoted cells.
    unclosed: Offsets = _NONE  # Quotes that open a cell and are not closed at its end.

    def outside(self, places: Offsets) -> NDArray[np.bool_]:
        is_outside: NDArray[np.bool_] = self.edges.searchsorted(places) % 2 == 0
        return is_outside


def find_rows(data: bytes, dialect: Dialect, final: bool) -> Slab:
    """The rows of `data`, which starts at a row. Unless it is `final`, the last may be left."""
    size, delimiter = len(data), ord(dialect.delimiter)
    if final and data[-1:] not in (b"", b"\n", b"\r"):
        data += b"\n"
    # A CR at the very end may be half of a CRLF.
    newline = data.rfind(b"\n")
    length = max(newline, data.rfind(b"\r", newline + 1, len(data) - (not final))) + 1
    codes = np.frombuffer(data, np.uint8, length)
    ends, quoting = _line_ends(data, codes), _Quoting()
    lines = np.arange(1, len(ends) + 1)
    if dialect.quoted and data.find(b'"', 0, length) >= 0:
        quoting = _find_quoting(data, codes, delimiter, final)
        outside = quoting.outside(ends)
        ends, lines = ends[outside], lines[outside]
    bounds = np.concatenate(((0,), ends))
    starts, used, line_count = bounds[:-1], int(bounds[-1]), int(lines[-1]) if lines.size else 0
    blank = _blank_rows(data, codes, bounds, delimiter)
    if blank or dialect.padded or quoting.spaces.size or quoting.unclosed.size:
        filled = np.ones(len(ends), bool)
        filled[blank] = False
        data, bounds = _tidy(codes, bounds, filled, quoting, dialect)
        starts, ends, lines = starts[filled], ends[filled], lines[filled]
    if used > size:  # The last line break was added above.
        used, ends = size, np.minimum(ends, size)
    misquoted = frozenset(ends.searchsorted(quoting.unclosed, "right").tolist())
    return Slab(dialect, used, line_count, starts, ends, lines, data, bounds, misquoted)


def first_line(row: bytes, last_line: int) -> int:
    return last_line - len(row.splitlines()) + 1


def _line_ends(data: bytes, codes: Codes) -> Offsets:
    is_last = codes == LF
    if CR in data:
        returns = np.flatnonzero(codes == CR)
        is_last[returns[codes.take(returns + 1, mode="clip") != LF]] = True
    return np.flatnonzero(is_last) + 1


def _find_quoting(data: bytes, codes: Codes, delimiter: int, final: bool) -> _Quoting:
    quotes = np.flatnonzero(codes == _QUOTE)
    may_adjoin = np.zeros(256, bool)
    may_adjoin[[delimiter, LF, CR, _QUOTE]] = True
    # Offset -1 is a line break, so the first cell needs no case of its own.
    neighbours = codes.take(np.concatenate((quotes[::2] - 1, quotes[1::2] + 1)))
    if may_adjoin.take(neighbours).all() and not (final and len(quotes) % 2):
        return _Quoting(quotes)
    return _find_untidy_quoting(data[: len(codes)], delimiter, final)


def _find_untidy_quoting(data: bytes, delimiter: int, final: bool) -> _Quoting:
    """For text in which not every quote stands where RFC 4180 puts it."""
    cell_ends = (delimiter, LF, CR)
    edges: list[int] = []
    spaces: list[int] = []
    unclosed = []
    at = 0
    while (opening := data.find(b'"', at)) >= 0:
        begin, at = opening, opening + 1
        while data[begin - 1] == _SPACE != delimiter:
            begin -= 1
        if data[begin - 1] not in cell_ends:  # Inside a cell, as in 5" disk, it is plain text.
            continue
        closed = _end(_QUOTED, data, at) + 1
        if closed > len(data) and not final:
            edges.append(opening)
            break
        stop = closed if delimiter == _SPACE else _end(_SPACES, data, closed)
        if closed > len(data) or data[stop] not in cell_ends:
            unclosed.append(opening)
        else:
            edges += opening, closed - 1
            spaces += *range(begin, opening), *range(closed, stop)
            at = stop
    return _Quoting(*(np.array(places, np.intp) for places in (edges, spaces, unclosed)))


def _end(pattern: re.Pattern[bytes], data: bytes, at: int) -> int:
    found = pattern.match(data, at)
    return found.end() if found else at


def _blank_rows(data: bytes, codes: Codes, bounds: Offsets, delimiter: int) -> list[int]:
    first = codes.take(bounds[:-1])
    rows = np.flatnonzero((first <= _SPACE) | (first == delimiter))
    nothing = b" \t\r\n" + bytes([delimiter])
    spans = zip(rows.tolist(), bounds[rows].tolist(), bounds[rows + 1].tolist(), strict=True)
    return [row for row, start, stop in spans if not data[start:stop].strip(nothing)]


def _tidy(
    codes: Codes, bounds: Offsets, filled: NDArray[np.bool_], quoting: _Quoting, dialect: Dialect
) -> tuple[bytes, Offsets]:
    """The text of the `filled` rows without the spaces that are no data, and their bounds in it."""
    kept = np.zeros(len(codes), bool)
    kept[: bounds[-1]] = filled.repeat(np.diff(bounds))
    kept[quoting.spaces] = False
    if dialect.padded:
        delimiters = np.flatnonzero(codes == ord(dialect.delimiter))
        gaps = delimiters[quoting.outside(delimiters)] + 1
        while (gaps := gaps[codes.take(gaps) == _SPACE]).size:
            kept[gaps] = False
            gaps = gaps + 1
    # Such a quote would swallow the cells after it. Its row is a fault, so no value has the star.
    codes = codes.copy()
    codes[quoting.unclosed] = ord("~" if dialect.delimiter == "*" else "*")
    bounds = np.concatenate(((0,), bounds[1:][filled]))
    return codes[kept].tobytes(), bounds - np.flatnonzero(~kept).searchsorted(bounds)


def _split(rows: list[str], dialect: Dialect) -> list[list[str]]:
    def read() -> list[list[str]]:
        if dialect.quoted:
            return list(csv.reader(rows, delimiter=dialect.delimiter))
        return list(csv.reader(rows, delimiter=dialect.delimiter, quoting=csv.QUOTE_NONE))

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
