"""The rows below the header, to blocks of columns and faults.

pyarrow reads a whole slab if it can. If not, the slab is divided until the trouble lies in a short
stretch, and that is read row by row. The two ways must give the same values.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from asyncpipe.formats.arrow import to_column
from asyncpipe.formats.base import Fault, Position, Records, excerpt
from asyncpipe.formats.csv_arrow import ArrowReader, is_arrow, is_text, matching
from asyncpipe.formats.csv_header import Layout
from asyncpipe.formats.csv_non_data import TOTALS_PATTERN, NonDataRows
from asyncpipe.formats.csv_slab import Flaw, Slab, first_line
from asyncpipe.formats.csv_values import KNOWN, Spelling, convert, packed
from asyncpipe.formats.rows import as_block

# Shorter stretches do not repay the cost of calling pyarrow.
_BULK_BYTES = 4 << 10
_BULK_BYTES_A_COLUMN = 128
_PARTS = 8  # Into which a stretch that pyarrow cannot read is divided.
_MOST_OBJECTS = 1 << 15  # In one block, so that making them does not hold the loop.


class Column(NamedTuple):
    key: str
    place: int
    kind: Callable[[str], Any]


class Plan:
    """How to read the rows of one file."""

    def __init__(
        self,
        layout: Layout,
        columns: list[Column],
        spelling: Spelling,
        non_data: NonDataRows | None,
        explain: Callable[[Flaw], str],
    ) -> None:
        self.layout, self.columns, self.spelling = layout, columns, spelling
        self.non_data, self.explain = non_data, explain
        # pyarrow wants one width, and the rows may or may not end in a delimiter.
        named = len(layout.names)
        self.width = next((len(row.cells) for row in layout.body if layout.fits(row.cells)), named)
        self.unnamed = range(named, self.width)

    @cached_property
    def arrow(self) -> ArrowReader:
        kinds: dict[int, Any] = dict.fromkeys(self.unnamed, str)
        if self.non_data is not None:
            kinds[0] = str  # It holds the label of a row of totals.
        kinds |= {column.place: column.kind for column in self.columns}
        return ArrowReader(self.layout.dialect, self.width, kinds, self.spelling)


class _Stretch(NamedTuple):
    """`columns` have a value for each of `rows`, even for those that turned out to be faults."""

    rows: Sequence[int]
    columns: list[Any]  # Lists, NumPy arrays or Arrow arrays.
    faults: dict[int, Fault]


class SlabReader:
    """`slab` has the rows of `data`, which begins at `start` in the file."""

    def __init__(self, plan: Plan, slab: Slab, data: bytes, start: Position) -> None:
        self._plan, self._slab, self._data, self._start = plan, slab, data, start

    def read(self) -> Iterator[Records | Fault]:
        """Parses at once, but makes Python objects only as the blocks are taken."""
        stretches = list(self._stretches(range(len(self._slab.ends))))
        outputs = chain.from_iterable(map(self._outputs, stretches))
        has_objects = any(_holds_objects(column) for each in stretches for column in each.columns)
        return outputs if has_objects else iter(list(outputs))

    def _stretches(self, rows: range) -> Iterator[_Stretch]:
        start, stop = self._slab.bounds[rows.start], self._slab.bounds[rows.stop]
        fewest = max(_BULK_BYTES, _BULK_BYTES_A_COLUMN * self._plan.width)
        if stop - start < fewest or len(rows) == 1:
            yield self._read_carefully(rows)
        elif stretch := self._read_in_bulk(rows, self._slab.text[start:stop]):
            yield stretch
        else:
            step = -(-len(rows) // min(_PARTS, 1 + int(stop - start) // fewest))
            for first in range(0, len(rows), step):
                yield from self._stretches(rows[first : first + step])

    def _read_in_bulk(self, rows: range, text: bytes) -> _Stretch | None:
        plan = self._plan
        if not self._slab.is_regular(rows):
            return None
        if plan.non_data is not None and self._line(rows[0]) == plan.non_data.units_line:
            return None
        arrays = plan.arrow.read(text)
        if arrays is None or any(matching(arrays[place], "[^ ]") for place in plan.unnamed):
            return None
        faults: dict[int, Fault] = {}
        # Only a row with text in its first column can be one of totals.
        if plan.non_data is not None and is_text(arrays[0]):
            for index in matching(arrays[0], TOTALS_PATTERN):
                row = rows[index : index + 1]
                faults |= self._non_data(row, self._slab.cells(row)[0])
        columns = []
        for column in plan.columns:
            values = arrays[column.place]
            if column.kind is not str and is_text(values):
                values = self._convert(column, values.to_pylist(), rows, faults)
            columns.append(values)
        return _Stretch(rows, columns, faults)

    def _read_carefully(self, rows: range) -> _Stretch:
        plan, layout = self._plan, self._plan.layout
        table, flaws = self._slab.cells(rows)
        sound, fitting, faults = [], [], {}
        for row, cells in zip(rows, table, strict=True):
            if row in flaws:
                faults[row] = self._fault(row, plan.explain(flaws[row]))
            elif layout.fits(cells):
                sound.append(row)
                fitting.append(cells)
            else:
                faults[row] = self._fault(row, _wrong_width(cells, layout))
        if not sound:
            return _Stretch([], [], faults)
        faults |= self._non_data(sound, fitting)
        texts = list(zip(*fitting, strict=False))
        columns = [self._convert(c, list(texts[c.place]), sound, faults) for c in plan.columns]
        return _Stretch(sound, columns, faults)

    def _non_data(self, rows: Sequence[int], table: list[list[str]]) -> dict[int, Fault]:
        """The faults of those of these rows that fit the table but are no data."""
        plan = self._plan
        if plan.non_data is None:
            return {}
        return {
            rows[index]: self._fault(
                rows[index],
                f"this looks like a row of {what}, and not like data. Remove it, or pass "
                "skip_lines= or on_error='skip'; to keep it, pass "
                f"types={{{plan.layout.names[0]!r}: str}}",
            )
            for index, what in plan.non_data.find(table, self._line(rows[0]))
        }

    def _convert(
        self, column: Column, cells: list[str], rows: Sequence[int], faults: dict[int, Fault]
    ) -> Any:
        """A column's values. It adds to `faults`, where the first of each row counts."""
        if column.kind is str:
            return cells
        values, errors = convert(cells, column.kind, self._plan.spelling)
        for index, error in errors.items():
            row, cause = rows[index], f"{excerpt(cells[index])} in column {column.key!r}"
            if row in faults:
                continue
            if column.kind in KNOWN:
                faults[row] = self._fault(row, f"{cause} {error}")
            else:
                faults[row] = self._fault(row, cause, error)
        return packed(values, column.kind, errors)

    def _line(self, row: int) -> int:
        return self._start.line + int(self._slab.lines[row])

    def _fault(self, row: int, cause: str, error: Exception | None = None) -> Fault:
        begin = int(self._slab.starts[row])
        raw = self._data[begin : self._slab.ends[row]]
        line = first_line(raw, self._line(row))
        return Fault(cause, self._start.offset + begin, line, raw, error=error)

    def _outputs(self, stretch: _Stretch) -> Iterator[Records | Fault]:
        rows, first = stretch.rows, 0
        for row in sorted(stretch.faults):
            yield from self._records(stretch, first, bisect_left(rows, row))
            yield stretch.faults[row]
            first = bisect_left(rows, row + 1)
        yield from self._records(stretch, first, len(rows))

    def _records(self, stretch: _Stretch, first: int, stop: int) -> Iterator[Records]:
        keys, slab = [column.key for column in self._plan.columns], self._slab
        objects = sum(map(_holds_objects, stretch.columns))
        step = max(1, _MOST_OBJECTS // objects if objects else stop - first)
        for begin in range(first, stop, step):
            end = min(stop, begin + step)
            parts = stretch.columns
            if end - begin < len(stretch.rows):
                parts = [column[begin:end] for column in parts]
            columns = [to_column(part) if is_arrow(part) else part for part in parts]
            # Faults stand only between blocks, so these rows are neighbours.
            rows = slice(stretch.rows[begin], stretch.rows[end - 1] + 1)
            ends, lines = slab.ends[rows] + self._start.offset, slab.lines[rows] + self._start.line
            yield Records(as_block(keys, columns), ends, lines)


def _holds_objects(column: Any) -> bool:
    if is_arrow(column):
        return is_text(column) or column.null_count > 0
    return isinstance(column, list)


def _wrong_width(row: list[str], layout: Layout) -> str:
    delimiter = layout.dialect.delimiter
    if row[0].startswith("```"):
        return "this is a Markdown code fence: remove it"
    expected = "the header" if layout.header else "names="
    hint = ""
    if any(cell.endswith("\\") for cell in row) and not layout.dialect.escaped:
        hint = ". If a backslash escapes a separator or a quote in this file, pass escaped=True"
    elif any("\n" in cell or delimiter in cell for cell in row) and delimiter == "\t":
        hint = ". If quotes are plain text in this file, pass quoted=False"
    elif len(row) == len(layout.names) + 1 and layout.header:
        hint = ". If each row starts with a name of its own, name all columns with names="
    return (
        f"{excerpt(delimiter.join(row))} has the wrong number of cells: {len(row)}, where "
        f"{expected} has {len(layout.names)}. A cell that holds {delimiter!r} needs quotes; for "
        f"another separator pass delimiter=, and for lines above the header, skip_lines={hint}"
    )
