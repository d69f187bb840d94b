"""The first rows of a CSV file, and what they show of how it uses quotes and backslashes."""

import re
from statistics import mode
from typing import NamedTuple

from asyncpipe.formats.csv_quotes import Dialect
from asyncpipe.formats.csv_slab import Flaw, find_rows, first_line

_MOST_ROWS = 256  # A sample has more only if it grew in search of a closing quote.
_WELL_QUOTED = re.compile(rb' *"(?:[^"]|"")*" *')


class Unclear(Exception):
    """`line` counts from the first line of the sample."""

    def __init__(self, line: int, cause: str | Flaw) -> None:
        self.line = line
        self.cause = cause


class Row(NamedTuple):
    cells: list[str]
    line: int  # Its first.
    end: int
    last_line: int
    flaw: Flaw | None
    set_apart: bool  # An empty row follows.

    @property
    def filled(self) -> int:
        """Its width without the empty cells at its end."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


class Sample(NamedTuple):
    text: bytes
    final: bool  # The file ends with it.

    def rows(self, dialect: Dialect) -> list[Row]:
        slab = find_rows(self.text, dialect, self.final)
        count = min(len(slab.ends), _MOST_ROWS)
        table, flaws = slab.cells(range(count))
        starts, ends, lines = (
            each[: count + 1].tolist() for each in (slab.starts, slab.ends, slab.lines)
        )
        following = [*starts[1:], slab.size]
        rows = []
        for i, cells in enumerate(table):
            line = first_line(self.text[starts[i] : ends[i]], lines[i])
            rows.append(Row(cells, line, ends[i], lines[i], flaws.get(i), following[i] > ends[i]))
        return rows

    def dialect(self, delimiter: str, quoted: bool | None, escaped: bool | None) -> Dialect:
        """How to read it with this delimiter. The rows settle the options that are None."""
        dialect = Dialect(delimiter, quoted is not False, escaped=bool(escaped))
        if escaped is None and any(b"\\" + c in self.text for c in (b'"', delimiter.encode())):
            other = dialect._replace(escaped=True)
            dialect = other if self._is_sounder(other, dialect) else dialect
        return self._for_tabs(dialect) if quoted is None and delimiter == "\t" else dialect

    def _is_sounder(self, dialect: Dialect, other: Dialect) -> bool:
        ours, theirs = self.rows(dialect), self.rows(other)
        width = mode(len(row.cells) for row in ours) if ours else 0
        sound, other_sound = (
            sum(row.flaw is None and len(row.cells) == width for row in rows)
            for rows in (ours, theirs)
        )
        # It must also suit the header, or the rows that have escapes would vouch for themselves.
        return sound > other_sound and _all_fit(ours)

    def _for_tabs(self, dialect: Dialect) -> Dialect:
        """Tab-separated files often have no quoting at all, and sentences with quotes in them."""
        if b'"' not in self.text:
            return dialect._replace(is_lenient=True, is_wary=True)
        lines = self.text.splitlines()[:_MOST_ROWS]
        first = next((line for line in lines if b"\t" in line), b"")
        marked = [cell for line in lines for cell in line.split(b"\t") if b'"' in cell]
        has_doubled = any(_WELL_QUOTED.fullmatch(c) and b'""' in c.strip()[1:-1] for c in marked)
        if has_doubled or dialect.escaped or any(map(_WELL_QUOTED.fullmatch, first.split(b"\t"))):
            return dialect
        rows, plain = self.rows(dialect), dialect._replace(quoted=False)
        is_misquoted = any(row.flaw is Flaw.MISQUOTED for row in rows) or not _all_fit(rows)
        # A program that quotes cells would have quoted one that has a quote inside it.
        has_bare = any(b'"' in cell.strip()[1:-1] and not _opens(cell) for cell in marked)
        if (is_misquoted or has_bare) and _all_fit(self.rows(plain)):
            return plain
        whole = re.split(rb"[\t\r\n]", self.text[: rows[-1].end if rows else 0])
        return dialect._replace(is_wary=True, is_lenient=not any(map(_opens, whole)))


def _opens(cell: bytes) -> bool:
    return cell.lstrip().startswith(b'"')


def _all_fit(rows: list[Row]) -> bool:
    """Whether the rows below any titles have one width. Their header may be one cell short."""
    widths = [len(row.cells) for row in rows]
    while widths and widths[0] == 1:
        del widths[0]
    if len(widths) > 2 and widths[0] == widths[1] - 1:
        del widths[0]
    return len(set(widths)) <= 1
