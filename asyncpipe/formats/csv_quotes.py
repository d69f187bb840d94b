"""Which parts of CSV text lie in quotes or behind a backslash."""

import re
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from asyncpipe.formats.text import CR, LF, Offsets

Codes = NDArray[np.uint8]
Bytes = TypeVar("Bytes", bytes, bytearray)

_QUOTE, _SPACE, _BACKSLASH = b'" \\'
_QUOTED = re.compile(rb'[^"]*+(?:""[^"]*+)*+')
_SPACES = re.compile(rb" *")
_NONE = np.empty(0, np.intp)


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    padded: bool = False  # Spaces after a delimiter belong to it.
    escaped: bool = False  # A backslash makes text of a quote, a delimiter or a backslash.
    # For a file that has not shown whether its quotes are text:
    is_lenient: bool = False  # They are in a row that cannot be read otherwise.
    is_wary: bool = False  # A row is refused if they would make it several sound rows.


class Quoting(NamedTuple):
    edges: Offsets = _NONE  # A place is in a quoted cell if an odd number of these are before it.
    spaces: Offsets = _NONE  # Around quoted cells.
    unclosed: Offsets = _NONE  # Quotes that open a cell and are not closed at its end.

    def outside(self, places: Offsets) -> NDArray[np.bool_]:
        is_outside: NDArray[np.bool_] = self.edges.searchsorted(places) % 2 == 0
        return is_outside


def first_row_end(data: Bytes, dialect: Dialect, final: bool) -> int | None:
    """Where the first row ends, or None if that is still open.

    Unlike `find_rows`, it spends little on the lines that a stray quote makes it look past.
    """
    data, delimiter = mask_escapes(data, dialect), ord(dialect.delimiter)
    at = 0
    while (line_end := _line_end(data, at)) is not None:
        while (opening := data.find(b'"', at, line_end) if dialect.quoted else -1) >= 0:
            cell = _quoted_cell(data, opening, delimiter, final)
            if cell is _UNDECIDED:
                return None
            at = opening + 1 if cell is None or cell is _UNCLOSED else cell.stop
        if at < line_end:
            return line_end
    return len(data) if final else None


def _line_end(data: Bytes, at: int) -> int | None:
    """A CR at the very end may be half of a CRLF."""
    feed = data.find(b"\n", at)
    lone = data.find(b"\r", at, len(data) - 1 if feed < 0 else max(at, feed - 1))
    return lone + 1 or feed + 1 or None


def find_quoting(data: bytes, codes: Codes, delimiter: int, final: bool) -> Quoting:
    quotes = np.flatnonzero(codes == _QUOTE)
    may_adjoin = np.zeros(256, bool)
    may_adjoin[[delimiter, LF, CR, _QUOTE]] = True
    # Offset -1 is a line break, so the first cell needs no case of its own.
    neighbours = codes.take(np.concatenate((quotes[::2] - 1, quotes[1::2] + 1)))
    if may_adjoin.take(neighbours).all() and not (final and len(quotes) % 2):
        return Quoting(quotes)
    return _find_untidy_quoting(data[: len(codes)], delimiter, final)


def _find_untidy_quoting(data: bytes, delimiter: int, final: bool) -> Quoting:
    """For text in which not every quote stands where RFC 4180 puts it."""
    edges: list[int] = []
    spaces: list[int] = []
    unclosed = []
    at = 0
    while (opening := data.find(b'"', at)) >= 0:
        cell, at = _quoted_cell(data, opening, delimiter, final), opening + 1
        if cell is _UNDECIDED:
            edges.append(opening)
            break
        if cell is _UNCLOSED:
            unclosed.append(opening)
        elif cell is not None:
            edges += opening, cell.closed - 1
            spaces += *range(cell.begin, opening), *range(cell.closed, cell.stop)
            at = cell.stop
    return Quoting(*(np.array(places, np.intp) for places in (edges, spaces, unclosed)))


class _Cell(NamedTuple):
    begin: int  # With the spaces around its quotes, like `stop`.
    closed: int  # Just past its closing quote.
    stop: int


_UNDECIDED, _UNCLOSED = _Cell(-1, -1, -1), _Cell(-2, -2, -2)


def _quoted_cell(data: Bytes, opening: int, delimiter: int, final: bool) -> _Cell | None:
    """The cell that a quote opens. None if the quote is inside a cell, as in 5" disk."""
    cell_ends, begin = (delimiter, LF, CR), opening
    while begin and data[begin - 1] == _SPACE != delimiter:
        begin -= 1
    if begin and data[begin - 1] not in cell_ends:
        return None
    if (following := data.find(b'"', opening + 1)) < 0:  # Many times quicker than the pattern.
        following = len(data)
    closed = _end(_QUOTED, data, following) + 1
    stop = closed if delimiter == _SPACE else _end(_SPACES, data, closed)
    if max(closed, stop) >= len(data) and not final:
        return _UNDECIDED
    if closed > len(data) or (stop < len(data) and data[stop] not in cell_ends):
        return _UNCLOSED
    return _Cell(begin, closed, stop)


def _end(pattern: re.Pattern[bytes], data: Bytes, at: int) -> int:
    found = pattern.match(data, at)
    return found.end() if found else at


def mask_escapes(data: Bytes, dialect: Dialect) -> Bytes:
    """Text of the same length, with letters in place of each escape."""
    if not dialect.escaped or _BACKSLASH not in data:
        return data
    for escaped in b"\\", b'"', dialect.delimiter.encode():
        data = data.replace(b"\\" + escaped, b"xx")
    return data


def double_lone_backslashes(
    data: bytes, bounds: Offsets, dialect: Dialect
) -> tuple[bytes, Offsets]:
    """The libraries would drop the backslash of C:\\data, which R does not escape."""
    lone = np.flatnonzero(np.frombuffer(mask_escapes(data, dialect), np.uint8) == _BACKSLASH)
    if not lone.size:
        return data, bounds
    doubled = np.insert(np.frombuffer(data, np.uint8), lone, _BACKSLASH)
    return doubled.tobytes(), bounds + lone.searchsorted(bounds)


def merged_rows(
    data: bytes, codes: Codes, bounds: Offsets, quoting: Quoting, delimiter: int
) -> Offsets:
    """The starts of the rows that have delimiters in quotes, and as many on each of their lines."""
    if not quoting.edges.size:
        return _NONE
    delimiters = np.flatnonzero(codes[: bounds[-1]] == delimiter)
    merged = []
    for row in np.unique(bounds.searchsorted(delimiters[~quoting.outside(delimiters)], "right")):
        lines = list(filter(None, data[bounds[row - 1] : bounds[row]].splitlines()))
        if len(lines) > 1 and len({line.count(delimiter) for line in lines}) == 1:
            merged.append(bounds[row - 1])
    return np.array(merged, np.intp)
