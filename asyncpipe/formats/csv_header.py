"""Where the table starts in a CSV file, what separates its cells, and what its columns are called.

Only what the first lines make plain is assumed. A doubt is an error that names the option.
"""

import re
from collections.abc import Iterable
from statistics import mode
from typing import NamedTuple

from asyncpipe.formats.base import excerpt
from asyncpipe.formats.csv_names import distinct, has_row_names, looks_like_data
from asyncpipe.formats.csv_quotes import Dialect
from asyncpipe.formats.csv_sample import Row, Sample, Unclear
from asyncpipe.formats.csv_values import is_missing

DELIMITERS = ",;\t|"
_MOST_TITLES = 8  # More lines of one cell are more likely a table of one column.

_NUMBER = re.compile(r"\s*[-+]?\d[\d\s.,:/eE+-]*")
_NO_WORDS = frozenset({"nan", "inf", "-inf", "-", "."})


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


def find_layout(
    sample: Sample,
    delimiters: str,
    *,
    quoted: bool | None,
    escaped: bool | None,
    names: list[str] | None,
    titled: bool,
    wanted: Iterable[str],
) -> Layout | None:
    """None if there is no row.

    `titled` allows lines above the header, and `names` means that there is no header. `wanted` are
    the columns that the user has asked for by name.
    """
    present = [d for d in delimiters if d.encode() in sample.text] or [delimiters[0]]
    dialects = {d: sample.dialect(d, quoted, escaped) for d in {delimiters[0], *present}}
    tables = {d: sample.rows(dialect) for d, dialect in dialects.items()}
    if names is not None:
        best = max(present, key=lambda d: _share(tables[d], len(names)))
        best = best if _share(tables[best], len(names)) else delimiters[0]
        return Layout(dialects[best], names, len(names), None, tables[best])
    delimiter, first = _choose({d: tables[d] for d in present}, titled) or (delimiters[0], 0)
    if not tables[delimiter]:
        return None
    titles, (header, *body) = tables[delimiter][:first], tables[delimiter][first:]
    if header.flaw is not None:
        raise Unclear(header.line, header.flaw)
    if titles and not _is_plainly_header(header, body, titles):
        raise _title_or_header(titles[0], header)
    is_named = not {name.strip().casefold() for name in wanted}.isdisjoint(
        cell.strip().casefold() for cell in header.cells
    )
    if (
        not is_named
        and delimiter != delimiters[0]
        and _may_be_lists(titles, body, tables, delimiter)
    ):
        raise _title_or_header(titles[0], header)
    if titled and _may_be_title(header, body):
        raise _title_or_header(header, body[0])
    if titled and not is_named and looks_like_data(header, body):
        raise Unclear(
            header.line,
            f"{excerpt(delimiter.join(header.cells))} looks like the rows below it, and not like "
            "a header. If the file has no header, name its columns with names=; if this is its "
            "header, pass skip_lines= with the number of lines above it, which may be 0",
        )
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
    lines = sample.text[: body[-1].end if body else header.end].splitlines()
    if has_row_names(header, body, lines, delimiter):
        found, width = ["", *found], width + 1
    elif all(len(row.cells) == width for row in body):  # The last columns may have no names.
        found += [""] * (max((row.filled for row in body), default=0) - len(found))
    if body and all(row.filled <= len(found) for row in body):  # A delimiter may end every row.
        width = max(width, min(len(row.cells) for row in body))
    # Split without regard to quotes, since a space before one is gone from the cells.
    raw = lines[header.line - 1].split(delimiter.encode())[1:]
    padded = bool(raw) and raw[0][:1] == b" " and all(cell[:1] in b" " for cell in raw)
    return Layout(dialects[delimiter]._replace(padded=padded), distinct(found), width, header, body)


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


def _may_be_lists(
    titles: list[Row], body: list[Row], tables: dict[str, list[Row]], delimiter: str
) -> bool:
    """Whether a title and its table may be one column whose cells are lists, such as red;big."""
    if len(titles) != 1 or delimiter not in ";|":
        return False
    (title,) = titles
    if len(title.cells) > 1 or title.set_apart or _is_comment(title):
        return False
    columns = zip(*(row.cells for row in body), strict=False)
    is_plausible = len(title.cells[0].split()) == 1 or all(map(are_numbers, columns))
    return is_plausible and all(len(row.cells) == 1 for row in tables[","])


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
    return not is_missing(cell) and cell.strip().lower() not in _NO_WORDS


def are_numbers(cells: Iterable[str]) -> bool:
    """Whether those that are not missing are, and there are any."""
    values = [cell for cell in cells if not is_missing(cell)]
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
