"""CSV: a dict for each row, keyed by the header."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.formats.base import Fault, Parse, Position, Source
from asyncpipe.formats.csv_body import Column, Plan
from asyncpipe.formats.csv_cutting import SLAB_BYTES, read_slabs
from asyncpipe.formats.csv_header import DELIMITERS, Layout, find_layout
from asyncpipe.formats.csv_non_data import learn_non_data_rows
from asyncpipe.formats.csv_quotes import Dialect
from asyncpipe.formats.csv_sample import Sample, Unclear
from asyncpipe.formats.csv_slab import Flaw
from asyncpipe.formats.csv_values import DATES, KNOWN, NUMBERS, Spelling
from asyncpipe.formats.other_kinds import why_not_text
from asyncpipe.formats.rows import column_names
from asyncpipe.formats.text import Text

_SAMPLE_LINES = 64
_SAMPLE_BYTES = 256 << 10
_MOST_SAMPLE_LINES = 4096  # While it grows in search of a closing quote.
_SLAB_ROWS = 1 << 16  # Each has several offsets, which outweigh the text of a short one.
_SPACED_HEADER = re.compile(rb'"[^"\r\n]*"(?: "[^"\r\n]*")+[\r\n]')  # From R's write.table.
_JSON = re.compile(
    rb'\s*(?:\[\s*)?\{\s*"[^"\r\n]*"\s*:'  # An object, or an array of them.
    rb'|\s*\[ *["\[\d-][^\r\n]*+\s*\Z'  # One array on one line.
    rb'|\s*\[ *["\d-][^\[\]\r\n]*+\]\r?\n\['  # An array on each line.
)
_LINE_BREAK = re.compile(rb"\r\n|\r(?!\Z)|\n")
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"\x80-\xff])"?(?:\r\n?|\n)', re.IGNORECASE)  # Excel's.
_MISQUOTED = (
    "a cell opens with a quote that is not closed at its end. A quote inside a quoted cell is "
    'written twice (""); if quotes are plain text in this file, pass quoted=False, and if they '
    'are written \\", escaped=True'
)
_MERGED = (
    "a cell opens with a quote and takes in the next lines, which look like rows of their own. If "
    "quotes are plain text in this file, pass quoted=False, and if it is one cell, quoted=True"
)
_IS_JSON = "this is JSON. Read an array with read_json, and a value on each line with read_jsonl"


class Csv(Text):
    kind = "read_csv"

    def __init__(
        self,
        *,
        types: Mapping[str, Callable[[str], Any]] | None,
        columns: Sequence[str] | None,
        names: Sequence[str] | None,
        delimiter: str | None,
        quoted: bool | None,
        escaped: bool | None,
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
        self._quoted = quoted if quoted is None else checks.flag("quoted", quoted)
        self._escaped = escaped if escaped is None else checks.flag("escaped", escaped)
        if escaped and self._delimiter == "\\":
            raise ArgumentError("with escaped=True, the delimiter cannot be a backslash")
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
            self.parses_off_loop, self.most_records, self.most_bytes = True, _SLAB_ROWS, SLAB_BYTES
        if self._quoted:  # For caches and indexes, since stored checkpoints spell None alike.
            self.content += ("quoted",)

    @property
    def settings(self) -> dict[str, Any]:
        types = {k: "function" if f in self.content else f.__name__ for k, f in self._types.items()}
        return super().settings | {
            "types": types,
            "columns": self._columns,
            "names": self._names,
            "delimiter": self._delimiter,
            "quoted": self._quoted is not False,
            "skip_lines": self._skip,
            "decimal": self._spelling.decimal,
            "day_first": self._spelling.day_first,
            **({} if self._escaped is None else {"escaped": self._escaped}),
        }

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        head = bytearray()
        above = Position()
        try:
            above, delimiters, sample = yield from self._first_rows(source, head)
            layout = find_layout(
                sample, delimiters,
                quoted=self._quoted, escaped=self._escaped, names=self._names,
                titled=self._skip is None, wanted=[*self._types, *(self._columns or ())],
            )  # fmt: skip
            if layout is None and sample.final:
                return
            if layout is None:
                is_open = b'"' in sample.text and len(sample.text) <= source.limit
                raise Unclear(1, Flaw.MISQUOTED if is_open else source.too_large("the header"))
            plan = self._plan(layout, above.line)
        except Unclear as unclear:
            cause = self._explain(unclear.cause)
            yield Fault(cause, above.offset, above.line + unclear.line, last=True)
            return
        if layout.header is not None:
            above = Position(above.offset + layout.header.end, above.line + layout.header.last_line)
        start = max(start, above)
        yield from source.resume(start)
        rest = bytes(head[start.offset :])
        del head, sample
        yield from read_slabs(source, plan, rest, start)

    def _first_rows(self, source: Source, head: bytearray) -> Parse[tuple[Position, str, Sample]]:
        """What `_preamble` finds, and the text after that. What is read is added to `head`."""
        lines, size = _SAMPLE_LINES, _SAMPLE_BYTES
        while True:
            most = min(size, source.limit + 2)
            text, final = yield from _sample(source, head, lines + (self._skip or 0), most)
            above, delimiters = self._preamble(text)
            sample = Sample(text[above.offset :], final)
            if cause := why_not_text(head):
                raise Unclear(1, cause)
            if self._names is None and self._skip is None and _JSON.match(sample.text):
                raise Unclear(1, _IS_JSON)
            if final or len(text) > source.limit + 2:
                return above, delimiters, sample
            count = len(sample.rows(Dialect(delimiters[0], self._quoted is not False)))
            is_long = len(sample.text) > 4 * _SAMPLE_BYTES
            # So many lines and so few rows mean a long cell or a stray quote, which is left open.
            is_open = lines >= _MOST_SAMPLE_LINES and b'"' in sample.text
            if is_open or count >= (2 if is_long else 8):
                return above, delimiters, sample
            lines, size = 4 * lines, 4 * size

    def _preamble(self, sample: bytes) -> tuple[Position, str]:
        """Where the lines that are no CSV end, and which delimiters may follow."""
        offset, line = 3 * sample.startswith(codecs.BOM_UTF8), 0
        for found in islice(re.finditer(rb"\r\n?|\n|\Z", sample), self._skip or 0):
            offset, line = found.end(), line + 1
        if stated := _SEP_LINE.match(sample, offset):
            return Position(stated.end(), line + 1), self._delimiter or stated[1].decode()
        usual = " " if _SPACED_HEADER.match(sample, offset) else DELIMITERS
        return Position(offset, line), self._delimiter or usual

    def _plan(self, layout: Layout, lines_above: int) -> Plan:
        names, line = layout.names, layout.header.line if layout.header else 1
        places = {name: [place] for place, name in enumerate(names)}

        def place_of(name: str) -> int:
            folded = name.strip().casefold()
            found = places.get(name) or [i for i, n in enumerate(names) if n.casefold() == folded]
            if not found:
                raise Unclear(line, f"there is no column {name!r}, only {names[:50]}")
            if len(found) > 1:
                spellings = [names[place] for place in found]
                raise Unclear(line, f"{name!r} may be any of {spellings}: spell it as one of those")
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
        others = zip_longest(*(row.cells for row in layout.body if numeric), fillvalue="")
        spelling = self._spelling.learn(
            cells(NUMBERS), cells(DATES), others, layout.dialect.delimiter
        )
        return Plan(layout, columns, spelling, non_data, self._explain)

    def _explain(self, cause: str | Flaw) -> str:
        if isinstance(cause, str):
            return cause
        return {Flaw.MISQUOTED: _MISQUOTED, Flaw.MERGED: _MERGED}.get(cause, self.undecodable)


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
