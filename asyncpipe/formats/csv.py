"""CSV: a dict for each row, keyed by the header."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.formats.base import Fault, Job, Parse, Position, Source
from asyncpipe.formats.csv_body import Column, Plan, SlabReader
from asyncpipe.formats.csv_header import DELIMITERS, Layout, Unclear, find_layout, sample_rows
from asyncpipe.formats.csv_non_data import learn_non_data_rows
from asyncpipe.formats.csv_slab import Dialect, Flaw, find_rows
from asyncpipe.formats.csv_values import DATES, KNOWN, NUMBERS, Spelling
from asyncpipe.formats.rows import column_names
from asyncpipe.formats.text import Text

_SAMPLE_LINES = 64
_SAMPLE_BYTES = 256 << 10
_SLAB_BYTES = 1 << 20
_SLAB_ROWS = 1 << 16  # Each has several offsets, which outweigh the text of a short one.
_LINE_BREAK = re.compile(rb"\r\n|\r(?!\Z)|\n")
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"\x80-\xff])"?(?:\r\n?|\n)', re.IGNORECASE)  # Excel's.
_MISQUOTED = (
    "a cell opens with a quote that is not closed at its end. A quote inside a quoted cell is "
    'written twice (""); if quotes are plain text in this file, pass quoted=False'
)


class Csv(Text):
    kind = "read_csv"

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
        # A function of the user's may be slow or keep a state, so it gets few rows, and in order.
        if self.content:
            self.most_records = 1024
        else:
            self.parses_off_loop, self.most_records, self.most_bytes = True, _SLAB_ROWS, _SLAB_BYTES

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

    def _plan(self, layout: Layout, lines_above: int) -> Plan:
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
            columns.append(Column(name if self._columns else key, place, kind))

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
        return Plan(layout, columns, spelling, non_data, self._explain)

    def _body(self, source: Source, plan: Plan, data: bytes, start: Position) -> Parse[None]:
        (offset, line), most = start, source.limit + len(b"\r\n")
        while True:
            # No row sees further than the limit, so none depends on how much has arrived.
            final = source.ended and len(data) <= most
            slab = find_rows(data[:most], plan.layout.dialect, final)
            if slab.ends.size:
                reader = SlabReader(plan, slab, data, Position(offset, line))
                yield Job(reader.read, slab.ends.size, slab.size)
            if slab.size:
                data, offset, line = data[slab.size :], offset + slab.size, line + slab.line_count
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
            goal = source.offset + (1 if slab.size else min(len(data), most + 1 - len(data)))
            while (len(parts) == 1 or source.offset < goal) and (yield from source.fill()):
                parts.append(source.view)
                source.advance(len(source.view))
            data = b"".join(parts)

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
