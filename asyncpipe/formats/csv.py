"""CSV: a dict for each row, keyed by the header."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.formats.base import Fault, Parse, Position, Records, Source, excerpt, sift
from asyncpipe.formats.csv_cells import Dialect, Flaw, Table, split
from asyncpipe.formats.csv_header import DELIMITERS, Layout, Unclear, find_layout, sample_rows
from asyncpipe.formats.csv_non_data import NonDataRows, learn_non_data_rows
from asyncpipe.formats.csv_values import DATES, KNOWN, NUMBERS, Spelling, convert
from asyncpipe.formats.rows import as_rows, column_names
from asyncpipe.formats.text import Text

_SAMPLE_LINES = 64
_SAMPLE_BYTES = 256 << 10
_LINE_BREAK = re.compile(rb"\r\n|\r(?!\Z)|\n")
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"\x80-\xff])"?(?:\r\n?|\n)', re.IGNORECASE)  # Excel's.
_MISQUOTED = (
    "a cell opens with a quote that is not closed at its end. A quote inside a quoted cell is "
    'written twice (""); if quotes are plain text in this file, pass quoted=False'
)


class _Column(NamedTuple):
    key: str
    place: int
    kind: Callable[[str], Any]


class _Plan(NamedTuple):
    """How to read the rows of one file."""

    layout: Layout
    columns: list[_Column]
    spelling: Spelling
    non_data: NonDataRows | None
    verbatim: bool  # The columns are the file's first, in order, as text.


class Csv(Text):
    kind = "read_csv"
    most_records = 1024  # Its scans make several copies of a block.

    def __init__(
        self,
        *,
        types: Mapping[str, Callable[[str], Any]] | None,
        columns: Sequence[str] | None,
        names: Sequence[str] | None,
        delimiter: str | None,
        quoted: bool,
        skip_lines: int | None,
        decimal: str | None,
        day_first: bool | None,
        encoding: str,
    ) -> None:
        super().__init__(encoding)
        if types is not None and not isinstance(types, Mapping):
            raise ArgumentTypeError(f"types must be a dict such as {{'id': int}}, not {types!r}")
        if delimiter is not None and not re.fullmatch(r'[^\r\n"\x80-\U0010ffff]', str(delimiter)):
            raise ArgumentError(
                f"delimiter must be one ASCII character like ';', not {delimiter!r}"
            )
        self._types = {k: checks.function(f"types[{k!r}]", v) for k, v in (types or {}).items()}
        if self._types:
            column_names("the keys of types", list(self._types))
        self._columns = column_names("columns", columns)
        self._names = column_names("names", names)
        self._delimiter = delimiter and str(delimiter)
        self._quoted = checks.flag("quoted", quoted)
        self._skip = None if skip_lines is None else checks.integer("skip_lines", skip_lines, 0)
        self._spelling = Spelling(
            checks.choice("decimal", decimal, None, ".", ","),
            checks.choice("day_first", day_first, None, True, False),
        )
        self.content = tuple(f for f in self._types.values() if f not in (str, *KNOWN))

    @property
    def settings(self) -> dict[str, Any]:
        types = {k: "function" if f in self.content else f.__name__ for k, f in self._types.items()}
        return super().settings | {
            "types": types,
            "columns": self._columns,
            "names": self._names,
            "delimiter": self._delimiter,
            "quoted": self._quoted,
            "skip_lines": self._skip,
            "decimal": self._spelling.decimal,
            "day_first": self._spelling.day_first,
        }

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        head = bytearray()
        above = Position()
        try:
            lines, size, settled = _SAMPLE_LINES + (self._skip or 0), _SAMPLE_BYTES, False
            while not settled:
                sample, final = yield from _sample(source, head, lines, min(size, source.limit + 2))
                above, delimiters = self._preamble(sample)
                sample = sample[above.offset :]
                rows = sample_rows(sample, Dialect(delimiters[0], self._quoted), final)
                enough = len(rows) >= (8 if len(sample) <= 4 * _SAMPLE_BYTES else 2)
                settled = final or enough or above.offset + len(sample) > source.limit + 2
                lines, size = 4 * lines, 4 * size
            layout = find_layout(
                sample, final, delimiters,
                quoted=self._quoted, names=self._names, titled=self._skip is None,
            )  # fmt: skip
            if layout is None:
                if not final:
                    raise Unclear(1, source.too_large("the header"))
                return
            plan = self._plan(layout, above.line)
        except Unclear as unclear:
            cause = self._explain(unclear.cause)
            yield Fault(cause, above.offset, above.line + unclear.line, last=True)
            return
        if layout.header is not None:
            above = Position(above.offset + layout.header.end, above.line + layout.header.last_line)
        start = max(start, above)
        yield from source.resume(start)
        yield from self._body(source, plan, bytes(head[start.offset :]), start)

    def _preamble(self, sample: bytes) -> tuple[Position, str]:
        """Where the lines that are no CSV end, and which delimiters may follow."""
        offset, line = 3 * sample.startswith(codecs.BOM_UTF8), 0
        for found in islice(re.finditer(rb"\r\n?|\n|\Z", sample), self._skip or 0):
            offset, line = found.end(), line + 1
        if stated := _SEP_LINE.match(sample, offset):
            return Position(stated.end(), line + 1), self._delimiter or stated[1].decode()
        return Position(offset, line), self._delimiter or DELIMITERS

    def _plan(self, layout: Layout, lines_above: int) -> _Plan:
        names, line = layout.names, layout.header.line if layout.header else 1
        places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            places.setdefault(name, []).append(place)

        def place_of(name: str) -> int:
            folded = name.strip().casefold()
            found = places.get(name) or [i for i, n in enumerate(names) if n.casefold() == folded]
            if not found:
                raise Unclear(line, f"there is no column {name!r}, only {names[:50]}")
            if len(found) > 1:
                raise Unclear(
                    line,
                    f"{len(found)} columns have the duplicate name {name!r}. Choose others with "
                    "columns=, or name all with names= and pass over the header with skip_lines=",
                )
            return found[0]

        # A column is called as the user spelled it, so files may differ in letter case.
        typed = {place_of(name): (name, kind) for name, kind in self._types.items()}
        columns = []
        for name in self._columns or names:
            key, kind = typed.get(place := place_of(name), (name, str))
            columns.append(_Column(name if self._columns else key, place, kind))

        def cells(kinds: Iterable[Any]) -> Iterator[str]:
            chosen = [column.place for column in columns if column.kind in kinds]
            rows = (row.cells for row in layout.body if len(row.cells) >= len(names))
            return (row[place] for row in rows for place in chosen)

        all_data = 0 in typed and typed[0][1] is str
        non_data = None if all_data else learn_non_data_rows(layout, lines_above)
        numeric = any(column.kind in NUMBERS for column in columns)
        others = chain.from_iterable(row.cells for row in layout.body if numeric)
        spelling = self._spelling.learn(
            cells(NUMBERS), cells(DATES), others, layout.dialect.delimiter
        )
        verbatim = all(column[1:] == (place, str) for place, column in enumerate(columns))
        return _Plan(layout, columns, spelling, non_data, verbatim)

    def _body(self, source: Source, plan: _Plan, data: bytes, start: Position) -> Parse[None]:
        (offset, line), most = start, source.limit + len(b"\r\n")
        while True:
            # No row sees further than the limit, so none depends on how much has arrived.
            final = source.ended and len(data) <= most
            table = split(data[:most], plan.layout.dialect, final)
            if table.cells:
                yield from self._records(table, plan, data, Position(offset, line))
                used = int(table.ends[-1])
                data, offset, line = data[used:], offset + used, line + int(table.lines[-1])
            elif len(data) > most:
                cause = source.too_large("the row, which may have a quote that is never closed,")
                yield Fault(cause, offset, line + 1, last=True)
                return
            if final:
                return
            if len(data) > most:
                continue
            # A row that spans blocks is scanned again only each time that it has doubled.
            parts: list[bytes | memoryview] = [data]
            goal = source.offset + (1 if table.cells else min(len(data), most + 1 - len(data)))
            while (len(parts) == 1 or source.offset < goal) and (yield from source.fill()):
                parts.append(source.view)
                source.advance(len(source.view))
            data = b"".join(parts)

    def _records(
        self, table: Table, plan: _Plan, data: bytes, start: Position
    ) -> Iterator[Records | Fault]:
        def fault(row: int, cause: str, error: Exception | None = None) -> Fault:
            begin, line = (int(table.ends[row - 1]), int(table.lines[row - 1])) if row else (0, 0)
            raw = data[begin : table.ends[row]]
            return Fault(cause, start.offset + begin, start.line + line + 1, raw, error=error)

        cells, width, good, causes = self._even_out(table, plan.layout)
        if plan.non_data is not None and cells:
            for index, what in plan.non_data.find(cells, width, start.line + table.lines[good[0]]):
                causes[int(good[index])] = (
                    f"this looks like a row of {what}, and not like data. Remove it, or pass "
                    "skip_lines= or on_error='skip'; to keep it, pass "
                    f"types={{{plan.layout.names[0]!r}: str}}"
                )
        faults = {row: fault(row, cause) for row, cause in causes.items()}
        columns: list[Iterable[Any]] = []
        if plan.verbatim and len(plan.columns) == width:
            columns = [iter(cells)] * width  # Dealt from the cells, with no list for each column.
        else:
            for key, place, kind in plan.columns:
                values = texts = cells[place::width]
                if kind is not str:
                    values, errors = convert(texts, kind, plan.spelling)
                    for index, error in errors.items():
                        row, cause = int(good[index]), f"{excerpt(texts[index])} in column {key!r}"
                        own = kind not in KNOWN
                        faults.setdefault(
                            row, fault(row, cause, error) if own else fault(row, f"{cause} {error}")
                        )
                columns.append(values)
        items: list[Any] = as_rows([column.key for column in plan.columns], columns)
        if faults:
            outcomes = dict(zip(good.tolist(), items, strict=True)) | faults
            good = np.array(sorted(outcomes))
            items = [outcomes[row] for row in good.tolist()]
        ends, lines = table.ends[good] + start.offset, table.lines[good] + start.line
        if faults:
            yield from sift(items, ends, lines)
        elif items:
            yield Records(items, ends, lines)

    def _even_out(self, table: Table, layout: Layout) -> tuple[list[str], int, Any, dict[int, str]]:
        """The cells of the sound rows and their one width, those rows, and what ails the others."""
        named, width, cells = len(layout.names), layout.width, table.cells
        if (
            not table.flaws
            and (table.widths == width).all()
            and not any(any(cells[place::width]) for place in range(named, width))
        ):
            return cells, width, np.arange(len(table.widths)), {}
        rows, good, causes = table.rows(), [], {}
        for index, row in enumerate(rows):
            if flaw := table.flaws.get(index):
                if flaw is not Flaw.BLANK:
                    causes[index] = self._explain(flaw)
            elif len(row) == named or (
                named < len(row) <= width and not "".join(row[named:]).strip()
            ):
                good.append(index)
            else:
                causes[index] = _wrong_width(row, layout)
        cells = list(chain.from_iterable(rows[index][:named] for index in good))
        return cells, named, np.array(good, np.intp), causes

    def _explain(self, cause: str | Flaw) -> str:
        if isinstance(cause, str):
            return cause
        return _MISQUOTED if cause is Flaw.MISQUOTED else self.undecodable


def _sample(source: Source, head: bytearray, lines: int, size: int) -> Parse[tuple[bytes, bool]]:
    """The first `lines` lines or `size` bytes of the file, and whether that is all of it."""
    stop = searched = 0
    while lines and searched <= size:
        if found := _LINE_BREAK.search(head, searched, size + 1):
            stop = searched = found.end()
            lines -= 1
        elif len(head) > size:
            break
        else:
            searched = max(searched, len(head) - 1)
            if not (yield from source.fill()):
                return bytes(head), True
            head += source.view
            source.advance(len(source.view))
    return bytes(head[: size + 1 if lines else stop]), False


def _wrong_width(row: list[str], layout: Layout) -> str:
    delimiter = layout.dialect.delimiter
    if row[0].startswith("```"):
        return "this is a Markdown code fence: remove it"
    expected = "the header" if layout.header else "names="
    return (
        f"{excerpt(delimiter.join(row))} has the wrong number of cells: {len(row)}, where "
        f"{expected} has {len(layout.names)}. A cell that holds {delimiter!r} needs quotes; for "
        "another separator pass delimiter=, and for lines above the header, skip_lines="
    )
