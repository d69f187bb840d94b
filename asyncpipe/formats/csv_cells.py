"""CSV text to cells, a block at a time.

NumPy finds the separators that lie outside quotes and marks them, and then one `split` makes every
cell. That also gives the offset of each row, which resuming needs and no CSV library reports.
"""

import enum
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncpipe.formats.text import CR, LF, Offsets

Mask = NDArray[np.bool_]

_QUOTE, _SPACE = b'" '
_QUOTED = re.compile(rb'[^"]*+(?:""[^"]*+)*')
_SPACES = re.compile(rb" *")
_NONE = np.empty(0, np.intp)
# The marks. UTF-8 has no bytes from 0xFD up, and the unit separator is rare in text.
_CUT, _SAFE_CUT, _DROP = b"\x1f", b"\xfe", b"\xff"
_WITHOUT_MARKS = bytes.maketrans(_SAFE_CUT + _DROP, b"\xfd\xfd")


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    padded: bool = False  # Spaces after a delimiter belong to it.


class Flaw(enum.Enum):
    BLANK = enum.auto()
    MISQUOTED = enum.auto()
    UNDECODABLE = enum.auto()


class Table(NamedTuple):
    """Whole rows. `ends` and `lines` count the bytes and lines up to the end of each."""

    cells: list[str]
    widths: Offsets
    ends: Offsets
    lines: Offsets
    flaws: dict[int, Flaw]

    def rows(self) -> list[list[str]]:
        stops = self.widths.cumsum().tolist()
        return [self.cells[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def split(data: bytes, dialect: Dialect, final: bool) -> Table:
    """The rows of `data`, which starts at a row. Unless it is `final`, the last may be left."""
    size = len(data)
    if final and data[-1:] not in (b"", b"\n", b"\r"):
        data += b"\n"
    # A CR at the very end may be half of a CRLF.
    newline = data.rfind(b"\n")
    length = max(newline, data.rfind(b"\r", newline + 1, len(data) - (not final))) + 1
    codes, delimiter = np.frombuffer(data, np.uint8, length), ord(dialect.delimiter)
    # One scan finds every byte that matters, and the rest works on those alone.
    matters = (codes == delimiter) | (codes == LF)
    for byte in (CR, _QUOTE) if dialect.quoted else (CR,):
        if byte in data:
            matters |= codes == byte
    places = np.flatnonzero(matters)
    found = codes.take(places)
    is_break, is_return = _line_breaks(codes, places, found)
    is_separator, is_quote = found == delimiter, found == _QUOTE
    lines, drops, misquoted = np.arange(1, np.count_nonzero(is_break) + 1), [], _NONE
    if is_quote.any():
        quotes = places.compress(is_quote)  # Several times quicker than places[is_quote].
        quotes, spaces, misquoted = _quotes(data, codes, quotes, delimiter, final)
        if len(quotes) < np.count_nonzero(is_quote):
            is_quote = np.isin(places, quotes)
        outside = ~np.logical_xor.accumulate(is_quote)
        lines = lines.compress(outside.compress(is_break))
        for mask in (is_break, is_return, is_separator):
            mask &= outside
        opening = quotes[::2]
        drops = [quotes[1::2], opening.compress(codes.take(opening - 1) != _QUOTE), spaces]
    breaks, separators = places.compress(is_break), places.compress(is_separator)
    drops.append(places.compress(is_return))
    if not breaks.size:
        return Table([], _NONE, _NONE, _NONE, {})
    gaps = separators + 1 if dialect.padded else _NONE
    while (gaps := gaps[codes.take(gaps) == _SPACE]).size:
        drops.append(gaps)
        gaps = gaps + 1
    ends, before = breaks + 1, separators.searchsorted(breaks)
    widths = before - np.concatenate(((0,), before[:-1])) + 1
    cells, undecodable = _cells(data, [separators[: before[-1]], breaks], drops, int(ends[-1]))
    flaws = dict.fromkeys(_blank_rows(data, codes, ends, delimiter), Flaw.BLANK)
    if misquoted.size or undecodable:
        rows = breaks.searchsorted(misquoted[misquoted < breaks[-1]])
        flaws |= dict.fromkeys(rows.tolist(), Flaw.MISQUOTED)
        rows = widths.cumsum().searchsorted(undecodable, "right")
        flaws |= dict.fromkeys(rows.tolist(), Flaw.UNDECODABLE)
    return Table(cells, widths, np.minimum(ends, size), lines, flaws)


def _line_breaks(
    codes: NDArray[np.uint8], places: Offsets, found: NDArray[np.uint8]
) -> tuple[Mask, Mask]:
    """Which of the places are the last byte of a line, and which the CR of a CRLF."""
    is_return = found == CR
    paired = is_return & (codes.take(places + 1, mode="clip") == LF)
    return (found == LF) | (is_return ^ paired), paired


def _quotes(
    data: bytes, codes: NDArray[np.uint8], quotes: Offsets, delimiter: int, final: bool
) -> tuple[Offsets, Offsets, Offsets]:
    """The quotes of quoted cells, the spaces around those cells, and quotes that open badly."""
    bounds = (delimiter, LF, CR)
    may_adjoin = np.zeros(256, bool)
    may_adjoin[[*bounds, _QUOTE]] = True
    # Offset -1 is a line break, so the first cell needs no case of its own.
    neighbours = codes.take(np.concatenate((quotes[::2] - 1, quotes[1::2] + 1)))
    if may_adjoin.take(neighbours).all() and not (final and len(quotes) % 2):
        return quotes, _NONE, _NONE
    data = data[: len(codes)]
    edges: list[int] = []
    spaces: list[int] = []
    misquoted = []
    at = 0
    while (opening := data.find(b'"', at)) >= 0:
        begin, at = opening, opening + 1
        while data[begin - 1] == _SPACE != delimiter:
            begin -= 1
        if data[begin - 1] not in bounds:  # Inside a cell, as in 5" disk, it is plain text.
            continue
        closed = _end(_QUOTED, data, at) + 1
        if closed > len(data) and not final:
            edges.append(opening)
            break
        stop = closed if delimiter == _SPACE else _end(_SPACES, data, closed)
        if closed > len(data) or data[stop] not in bounds:
            misquoted.append(opening)
        else:
            edges += opening, closed
            spaces += *range(begin, opening), *range(closed, stop)
            at = stop
    within = np.searchsorted(edges, quotes, "right") & 1 == 1
    return quotes[within], np.array(spaces, np.intp), np.array(misquoted, np.intp)


def _end(pattern: re.Pattern[bytes], data: bytes, at: int) -> int:
    found = pattern.match(data, at)
    return found.end() if found else at


def _cells(
    data: bytes, cuts: list[Offsets], drops: list[Offsets], stop: int
) -> tuple[list[str], list[int]]:
    """The cells before `stop`, and which of them are not UTF-8."""

    def marked(source: bytes, cut: bytes) -> bytearray:
        copy = bytearray(source)
        codes = np.frombuffer(copy, np.uint8)
        for offsets in cuts:
            codes[offsets] = cut[0]
        for offsets in drops:
            codes[offsets] = _DROP[0]
        del codes, copy[stop - 1 :]
        return copy.replace(_DROP, b"") if any(map(len, drops)) else copy

    if _CUT not in data and _DROP not in data:
        try:
            return marked(data, _CUT).decode().split(_CUT.decode()), []
        except UnicodeDecodeError:
            pass
    cells, undecodable = [], []
    for index, cell in enumerate(
        marked(data.translate(_WITHOUT_MARKS), _SAFE_CUT).split(_SAFE_CUT)
    ):
        try:
            cells.append(cell.decode())
        except UnicodeDecodeError:
            cells.append(cell.decode(errors="replace"))
            undecodable.append(index)
    return cells, undecodable


def _blank_rows(data: bytes, codes: NDArray[np.uint8], ends: Offsets, delimiter: int) -> list[int]:
    starts = np.concatenate(((0,), ends[:-1]))
    first = codes.take(starts)
    rows = np.flatnonzero((first <= _SPACE) | (first == delimiter))
    nothing = b" \t\r\n" + bytes([delimiter])
    spans = zip(rows.tolist(), starts[rows].tolist(), ends[rows].tolist(), strict=True)
    return [row for row, start, stop in spans if not data[start:stop].strip(nothing)]
