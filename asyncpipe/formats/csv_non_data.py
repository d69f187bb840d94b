"""Rows of a spreadsheet that fit the table but are no data: units below the header, and totals."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from asyncpipe.formats.csv_header import Layout, are_numbers, is_word

_TOTALS = frozenset(
    spelled + colon
    for word in ("total", "totals", "subtotal", "grand total")
    for spelled in (word, word.upper(), word.title(), word.capitalize())
    for colon in ("", ":")
)
TOTALS_PATTERN = f"^(?:{'|'.join(sorted(_TOTALS))})$"
_LONGEST_UNIT = 8


class NonDataRows(NamedTuple):
    """What the first rows have shown."""

    units_line: int | None
    numbered: bool  # The first column holds only numbers or dates.
    filled: list[int]  # The columns that are never empty.
    sums: list[str] | None  # The last row, if it adds up all the others.

    def find(self, rows: list[list[str]], first_line: int) -> Iterator[tuple[int, str]]:
        """Which of these rows are not data, and what they are. The first ends on `first_line`."""
        if first_line == self.units_line:
            yield 0, "units or a second header"
        for index, cells in enumerate(rows):
            if cells[0] in _TOTALS and (
                self.numbered or self._has_gaps(cells) or cells == self.sums
            ):
                yield index, "totals"

    def _has_gaps(self, cells: list[str]) -> bool:
        return not all(cells[place].strip() for place in self.filled)


def learn_non_data_rows(layout: Layout, lines_above: int) -> NonDataRows | None:
    width = len(layout.names)
    whole = [row for row in layout.body if len(row.cells) >= width]
    body = [row for row in whole if row.cells[0] not in _TOTALS]
    if width < 2 or len(body) < 2:
        return None
    first, *others = [[cell.strip() for cell in row.cells[:width]] for row in body]
    if len(others) < 2:  # Too few to tell units from data.
        first, others = [], [first, *others]
    columns = list(zip(*others, strict=True))
    numeric = list(map(are_numbers, columns))
    units = any(first) and all(
        numeric[place] and _may_be_unit(cell) for place, cell in enumerate(first) if cell
    )
    # Units stand right below the header, so no sound row of totals is above them.
    above = whole[: whole.index(body[0])]
    units = units and not any(r.flaw is None and layout.fits(r.cells) for r in above)
    filled = [place for place, column in enumerate(columns) if all(column)]
    last, every = whole[-1].cells, list(zip(*(row.cells for row in body), strict=False))
    is_sum = last[0] in _TOTALS and any(map(_is_sum, last[1:], columns[1:] if units else every[1:]))
    units_line = lines_above + body[0].last_line if units else None
    return NonDataRows(units_line, numeric[0], filled, last if is_sum else None)


def _is_sum(total: str, cells: Sequence[str]) -> bool:
    """With either decimal mark, and whatever currency or separator of thousands they have."""
    for mark in ".,":
        with suppress(ValueError):
            texts = (re.sub(rf"[^\d{mark}-]", "", cell) for cell in [total, *cells] if cell)
            whole, *parts = (float(text.replace(mark, ".")) for text in texts)
            if total and whole and len(parts) > 1 and math.isclose(whole, sum(parts)):
                return True
    return False


def _may_be_unit(cell: str) -> bool:
    plain = len(cell) <= _LONGEST_UNIT and is_word(cell)
    return plain and not any(map(str.isdecimal, cell[:2]))
