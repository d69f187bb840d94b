"""Where the table starts in a CSV file, what separates its cells, and what its columns are called.

Only what the first lines make plain is assumed. A doubt is an error that names the option.
"""

import re
from collections.abc import Iterable
from statistics import mode
from typing import NamedTuple

from asyncpipe.formats.base import excerpt
from asyncpipe.formats.csv_slab import Dialect, Flaw, find_rows, first_line

DELIMITERS = ",;\t|"
_MOST_TITLES = 8  # More lines of one cell are more likely a table of one column.

_NUMBER = re.compile(r"\s*[-+]?\d[\d\s.,:/eE+-]*")
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "-", "?", "."})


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


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]
    width: int  # Rows may have up to this many cells, if those beyond the names are empty.
    header: Row | None
    body: list[Row]

    def fits(self, cells: list[str]) -> bool:
        named = len(self.names)
        if len(cells) == named:
            return True
        return named < len(cells) <= self.width and not "".join(cells[named:]).strip()


def sample_rows(sample: bytes, dialect: Dialect, final: bool) -> list[Row]:
    slab = find_rows(sample, dialect, final)
    table, flaws = slab.cells(range(len(slab.ends)))
    starts, ends, lines = slab.starts.tolist(), slab.ends.tolist(), slab.lines.tolist()
    following = [*starts[1:], slab.size]
    rows = []
    for i, cells in enumerate(table):
        line = first_line(sample[starts[i] : ends[i]], lines[i])
        rows.append(Row(cells, line, ends[i], lines[i], flaws.get(i), following[i] > ends[i]))
    return rows


def find_layout(
    sample: bytes,
    final: bool,
    delimiters: str,
    *,
    quoted: bool,
    names: list[str] | None,
    titled: bool,
) -> Layout | None:
    """None if there is no row. `titled` allows lines above the header; `names` means no header."""
    present = [d for d in delimiters if d.encode() in sample] or [delimiters[0]]
    tables = {d: sample_rows(sample, Dialect(d, quoted), final) for d in {delimiters[0], *present}}
    if names is not None:
        best = max(present, key=lambda d: _share(tables[d], len(names)))
        best = best if _share(tables[best], len(names)) else delimiters[0]
        return Layout(Dialect(best, quoted), names, len(names), None, tables[best])
    delimiter, first = _choose({d: tables[d] for d in present}, titled) or (delimiters[0], 0)
    if not tables[delimiter]:
        return None
    titles, (header, *body) = tables[delimiter][:first], tables[delimiter][first:]
    if header.flaw is not None:
        raise Unclear(header.line, header.flaw)
    if titles and not _is_plainly_header(header, body, titles):
        raise _title_or_header(titles[0], header)
    if titled and _may_be_title(header, body):
        raise _title_or_header(header, body[0])
    found = [cell.strip() for cell in header.cells[: header.filled]]
    if not found:
        raise Unclear(header.line, "the header names no column. Pass names= and skip_lines=")
    if titled and _is_group_row(header, body):
        raise Unclear(
            header.line,
            "this row leaves columns unnamed and the next looks like a header. Pass skip_lines= "
            "with the number of lines above the header, which may be 0",
        )
    width = len(header.cells)
    if body and all(row.filled <= len(found) for row in body):  # A delimiter may end every row.
        width = max(width, min(len(row.cells) for row in body))
    # Split without regard to quotes, since a space before one is gone from the cells.
    raw = sample[: header.end].splitlines()[header.line - 1].split(delimiter.encode())[1:]
    padded = bool(raw) and raw[0][:1] == b" " and all(cell[:1] in b" " for cell in raw)
    return Layout(Dialect(delimiter, quoted, padded), found, width, header, body)


def _title_or_header(upper: Row, lower: Row) -> Unclear:
    return Unclear(
        upper.line,
        f"{excerpt(upper.cells[0])} may be a title above the header on line {lower.line}, or the "
        "header itself. Pass skip_lines= with the number of lines above the header, which may be 0",
    )


def _share(rows: list[Row], width: int) -> float:
    """How many of the rows fit a header of this width."""
    fitting = sum(row.filled <= width <= len(row.cells) <= width + 1 for row in rows)
    return fitting / len(rows) if rows else 0.0


def _choose(tables: dict[str, list[Row]], titled: bool) -> tuple[str, int] | None:
    """The delimiter under which most rows fit the header, and the index of that header."""
    options = []
    for delimiter, rows in tables.items():
        first = _count_titles(rows) if titled else 0
        if first < len(rows) and len(rows[first].cells) > 1:
            share = _share(rows[first + 1 :], len(rows[first].cells))
            if not first or share >= 0.5:
                options.append(((share, not first, rows[first].flaw is None), delimiter, first))
    options.sort(key=lambda option: option[0], reverse=True)
    if len(options) > 1 and options[0][0] == options[1][0]:
        (_, one, first), (_, other, _) = options[:2]
        raise Unclear(
            tables[one][first].line,
            f"the cells may be separated by {one!r} or by {other!r}. Say which with delimiter=",
        )
    return options[0][1:] if options else None


def _count_titles(rows: list[Row]) -> int:
    usual = mode(len(row.cells) for row in reversed(rows)) if rows else 0
    filled = max((row.filled for row in rows if len(row.cells) == usual), default=0)
    for index, row in enumerate(rows):
        # The rows may end in a delimiter that the header lacks.
        odd = row.filled < filled or len(row.cells) not in (usual - 1, usual)
        brief = index < _MOST_TITLES and (row.filled <= 1 or (odd and row.set_apart))
        remark = _is_comment(row) and (odd or row.filled <= 1)
        remark = remark or (_is_prose_comment(row) and _heads_numbers(rows[index + 1 :]))
        if row.flaw is not None or not (brief or remark):
            return index
    return len(rows)


def _may_be_title(header: Row, body: list[Row]) -> bool:
    """For a line that is marked off as titles are, but is as wide as the table."""
    if len(body) < 2 or _has_number(body[0]) or body[0].filled < body[1].filled:
        return False
    set_apart = header.set_apart and not body[0].set_apart
    return _is_prose_comment(header) or (
        set_apart and (_has_number(header) or _heads_numbers(body))
    )


def _heads_numbers(rows: list[Row]) -> bool:
    """Whether the first row has no number, and a word above a column of them."""
    if len(rows) < 2 or _has_number(rows[0]):
        return False
    columns = zip(*(row.cells for row in rows), strict=False)
    return any(is_word(top) and are_numbers(below) for top, *below in columns)


def is_word(cell: str) -> bool:
    return cell.strip().lower() not in _MISSING


def are_numbers(cells: Iterable[str]) -> bool:
    """Whether those that are not empty are, and there are any."""
    values = [cell for cell in cells if cell.strip()]
    return bool(values) and all(map(_NUMBER.fullmatch, values))


def _is_prose_comment(row: Row) -> bool:
    return row.cells[0].startswith("# ")


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith(("#", "```"))


def _has_number(row: Row) -> bool:
    return any(map(_NUMBER.fullmatch, row.cells))


def _is_plainly_header(header: Row, body: list[Row], above: list[Row]) -> bool:
    if _has_number(header) or not all(cell.strip() for cell in header.cells[1 : header.filled]):
        return False
    set_apart = above[-1].set_apart and not header.set_apart  # Some files are double-spaced.
    return all(map(_is_comment, above)) or set_apart or _has_number_column(body)


def _has_number_column(body: list[Row]) -> bool:
    return any(map(are_numbers, zip(*(row.cells for row in body), strict=False)))


def _is_group_row(header: Row, body: list[Row]) -> bool:
    """Whether `header` looks like the upper row of a header of two."""
    if len(body) < 2:
        return False
    pairs = zip(header.cells, body[0].cells, strict=False)
    gaps = any(below.strip() and not above.strip() for above, below in pairs)
    complete = all(cell.strip() for cell in body[0].cells[: body[1].filled])
    return gaps and complete and not _has_number(body[0]) and _has_number_column(body[1:])
