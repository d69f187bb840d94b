"""What the cells of a header say about the columns, if they are a header at all."""

import re
from collections import Counter

from asyncpipe.formats.csv_sample import Row
from asyncpipe.formats.csv_values import is_missing

_KINDS = re.compile(
    r"(?P<date>\d{1,4}([-/.])\d\d?\2\d{1,4}(?:[T ][\d:.Z+-]+)?)"
    r"|(?P<number>[-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?)"
)
_YEAR = re.compile(r"(?:18|19|20)\d\d")


def distinct(names: list[str]) -> list[str]:
    """A name that comes again is numbered, as pandas does: a, a.1, a.2."""
    taken, repeats, result = set(names), Counter[str](), []
    for name in names:
        numbered = name
        while repeats[name] and (numbered := f"{name}.{repeats[name]}") in taken:
            repeats[name] += 1
        repeats[name] += 1
        taken.add(numbered)
        result.append(numbered)
    return result


def has_row_names(header: Row, body: list[Row], lines: list[bytes], delimiter: str) -> bool:
    """Whether each row starts with a name for which the header has no cell, as R writes them.

    A delimiter that should have been in quotes, such as a decimal comma, widens a row too. So with
    any but a tab, the names must be in quotes, as R's are by default.
    """
    width = len(header.cells) + 1
    if not body or any(len(row.cells) != width for row in body):
        return False
    is_quoted = all(lines[row.line - 1].startswith(b'"') for row in [header, *body])
    are_distinct = len({row.cells[0] for row in body}) == len(body)
    is_filled = header.filled == width - 1 and any(row.filled == width for row in body)
    return are_distinct and is_filled and (is_quoted or delimiter == "\t")


def looks_like_data(header: Row, body: list[Row]) -> bool:
    """Whether each column of numbers or dates has one more of them where its name should be."""
    if not header.cells[0].strip():  # The place of an index, above which pandas may count 0, 1, 2.
        return False
    tops, years_below, are_whole = [], False, True
    for top, *below in zip(header.cells, *(row.cells for row in body), strict=False):
        values = [cell.strip() for cell in below if not is_missing(cell)]
        kinds = set(map(_kind, values)) if body else {_kind(top.strip())}
        if len(kinds) != 1 or None in kinds or is_missing(top):
            continue
        if kinds != {_kind(top.strip())}:
            return False
        tops.append(top.strip())
        years_below |= bool(values) and all(map(_YEAR.fullmatch, values))
        are_whole &= all(map(str.isdecimal, values))
    # pandas numbers columns that have no names, but a list of edges may well start with 0,1.
    fewest = 4 if are_whole else min(3, len(header.cells))
    counts = tops == list(map(str, range(len(tops)))) and len(tops) >= fewest
    are_years = all(map(_YEAR.fullmatch, tops)) and not years_below
    return bool(tops) and not counts and not are_years and (bool(body) or _has_decimals(tops))


def _has_decimals(cells: list[str]) -> bool:
    return any(_kind(cell) == "number" and "." in cell for cell in cells)


def _kind(cell: str) -> str | None:
    found = _KINDS.fullmatch(cell)
    return found and ("date" if found["date"] else "number")
