"""A file that is one JSON array, with a record for each of its values.

A record ends just before the comma or bracket that follows it, so a resumed parser starts with one
of those.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from asyncpipe.core.blocks import Block
from asyncpipe.formats import other_kinds
from asyncpipe.formats.base import (
    PARSE_BYTES,
    Fault,
    Parse,
    Position,
    Records,
    Source,
    excerpt,
    sift,
)
from asyncpipe.formats.json_ends import (
    EndFinder,
    count_line_breaks,
    joint_at,
    last_joint,
    line_breaks_before,
)
from asyncpipe.formats.json_positions import positions
from asyncpipe.formats.json_table import Tabulator
from asyncpipe.formats.json_values import loads, markup_hint
from asyncpipe.formats.text import LF, Offsets, Text

_MOST_WRONG_GUESSES = 4  # In a row.
_SAMPLE = 16 << 10  # Mostly enough to see what stands between two records.
_SPACES = b" \t\r\n"
_NO_SPACE = re.compile(rb"[^ \t\r\n]")
# A bad value that is none of these may be part of a record, as after a lost quote or bracket.
_ENCLOSED = re.compile(rb'\{.*\}|\[.*\]|".*"|[^"\[\]{}]*', re.DOTALL)
_CUT = (
    "the array is not closed, so the file was cut short, or a quote or bracket is missing from "
    "this record"
)


class JsonArray(Text):
    kind = "read_json"
    most_bytes = 256 << 10  # Its objects are several times the size of their text.

    def decode(self, array: bytes) -> Block:
        """The values of a short array; a ValueError if anything is wrong with them."""
        return loads(array)

    def for_batches(self) -> "JsonArray":
        return _JsonArrayColumns(self.encoding)

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        yield from source.resume(start)
        yield from _Reader(self, source, start.line).read()


class _JsonArrayColumns(JsonArray):
    """For one file."""

    most_records, most_bytes = 8192, PARSE_BYTES

    def __init__(self, encoding: str) -> None:
        super().__init__(encoding)
        self._tabulator = Tabulator()

    def decode(self, array: bytes) -> Block:
        return self._tabulator.read(array, is_array=True) or super().decode(array)

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        return self._tabulator.tabulated(super().parse(source, start, url))


class _Reader:
    def __init__(self, form: JsonArray, source: Source, line_breaks: int) -> None:
        self._format, self._source = form, source
        self._line_breaks = line_breaks  # Before the view.
        self._start = Position()  # Of the text of the next record.
        self._held: list[bytes] = []  # That text up to the view, unless it is over the limit.
        self._joint: bytes | None = None  # Between two records, as last seen.
        self._wrong_guesses = 0

    def read(self) -> Parse[None]:
        source = self._source
        mark = yield from (self._opening() if source.offset == 0 else source.take(1))
        if mark in (b"[", b","):
            mark = yield from self._values()
        if mark == b"]" and (yield from self._skip_spaces()):
            yield self._lost(
                "more text follows the end of the array. For a file with a value on each line, "
                "use read_jsonl"
            )
        elif mark == b"}":
            yield self._lost("there is a } that closes nothing")

    def _opening(self) -> Parse[bytes]:
        """Reads the array's bracket. Gives nothing for a file that is empty, or is no array."""
        source = self._source
        if (yield from self._skip_spaces()) and source.view[0] == codecs.BOM_UTF8[0]:
            if (yield from source.take(3)) != codecs.BOM_UTF8:
                yield self._lost(self._format.undecodable)
                return b""
            yield from self._skip_spaces()
        if not source.view or source.view[0] == ord("["):
            return (yield from source.take(1))
        offset = source.offset
        head = yield from source.take(other_kinds.HEAD_SIZE)
        yield Fault(self._why_no_array(head), offset, self._line_breaks + 1, last=True)
        return b""

    def _why_no_array(self, head: bytes) -> str:
        if cause := other_kinds.why_not_text(head):
            return cause
        if b"\0" in head:
            return self._format.undecodable
        if head.startswith(b"{"):
            return (
                "the file starts with an object, and not with an array. For an object on each "
                "line use read_jsonl. If the records are under a key, take them out, as "
                "`jq .data` does for the key 'data'"
            )
        hint = markup_hint(head.decode(errors="replace")) or "The file must start with ["
        return f"{excerpt(head)} is no JSON array. {hint}"

    def _values(self) -> Parse[bytes]:
        """Reads up to the closing bracket and gives that, or nothing if the file ends early."""
        source, finder = self._source, EndFinder()
        self._start = Position(source.offset, self._line_breaks)
        most: int | None = _SAMPLE
        while not finder.is_closed and (yield from source.fill()):
            if guessed := self._by_guessing():
                yield guessed
                finder = EndFinder()
                del guessed
            data, most = bytes(source.view[:most]), None
            ends = finder.find(data)
            if finder.is_closed:
                data = data[: ends[-1]]
            size = source.offset + (int(ends[0]) if ends.size else len(data)) - self._start.offset
            if size > source.limit and self._start.offset + source.limit >= source.offset:
                what = "the record, which may have a quote or bracket that is never closed,"
                yield self._fault(source.too_large(what), self._start, None)
            if ends.size:
                lines = line_breaks_before(data, ends) + self._line_breaks
                for output in self._records(data, ends, lines, size, finder.is_closed):
                    yield output
                    if isinstance(output, Fault) and output.last:
                        return b""
                self._start = Position(source.offset + int(ends[-1]) + 1, int(lines[-1]))
                self._held = [data[ends[-1] + 1 :]]
                self._joint = joint_at(data, int(ends[len(ends) // 2])) or self._joint
            elif size <= source.limit:
                self._held.append(data)
            else:
                self._held.clear()
            self._line_breaks += count_line_breaks(data)
            source.advance(len(data))
        if finder.is_closed:
            return (yield from source.take(1))
        is_held = source.offset - self._start.offset <= source.limit
        yield self._fault(_CUT, self._start, b"".join(self._held) if is_held else None, last=True)
        return b""

    def _by_guessing(self) -> Records | None:
        """The records up to the last place in view that looks like the end of one.

        It is one if the text before it decodes as an array: else a string or a value is left open.
        """
        source, start, joint = self._source, self._start, self._joint
        if joint is None or self._wrong_guesses >= _MOST_WRONG_GUESSES:
            return None
        cut = last_joint(source.view, joint)
        if not cut or source.offset + cut - start.offset > source.limit:
            return None
        array = b"".join([b"[", *self._held, source.view[:cut], b"]"])
        try:
            items = self._format.decode(array)
        except ValueError:
            self._wrong_guesses += 1
            return None
        source.advance(cut + 1)
        self._line_breaks = start.line + count_line_breaks(array)
        self._start = Position(source.offset, self._line_breaks)
        self._held, self._wrong_guesses = [], 0
        return Records(items, *positions(array, joint, len(items), start))

    def _records(
        self, data: bytes, ends: Offsets, lines: Offsets, first_size: int, is_closed: bool
    ) -> Iterator[Records | Fault]:
        """The records that end in view. One that is over the limit has been reported already."""
        base, start, held = self._source.offset, self._start, self._held
        if first_size > self._source.limit:
            start, held = Position(base + int(ends[0]) + 1, int(lines[0])), []
            ends, lines = ends[1:], lines[1:]
        if not ends.size:
            return
        rest = memoryview(data)[max(0, start.offset - base) : ends[-1]]
        array, ends = b"".join([b"[", *held, rest, b"]"]), ends + base
        try:
            items = self._format.decode(array)
        except ValueError:
            items = []
        if len(items) == len(ends):
            yield Records(items, ends, lines)
            return
        items, origin = [], start.offset - 1
        for end, line in zip(ends.tolist(), lines.tolist(), strict=True):
            text = array[start.offset - origin : end - origin]
            # An empty array has no value before its bracket, and nor has one that ends in a comma.
            if text.strip(_SPACES) or not (is_closed and end == ends[-1]):
                items.append(self._record(text, start))
            start = Position(end + 1, line)
        yield from sift(items, ends, lines)

    def _record(self, text: bytes, start: Position) -> Any:
        try:
            return loads(text)
        except UnicodeDecodeError:
            return self._fault(self._format.undecodable, start, text)
        except json.JSONDecodeError as error:
            found = error.doc[error.pos :]
            hint = markup_hint(found)
            cause = f"{excerpt(text.strip())} is not JSON ({error.msg}, at {excerpt(found)})"
            last = not _ENCLOSED.fullmatch(text.strip(_SPACES))
            return self._fault(f"{cause}. {hint}" if hint else cause, start, text, last=last)
        except ValueError as error:
            return self._fault(str(error), start, text)

    def _skip_spaces(self) -> Parse[bool]:
        """False at the end of the file."""
        source, found = self._source, None
        while not found and (yield from source.fill()):
            found = _NO_SPACE.search(source.view)
            size = found.start() if found else len(source.view)
            self._line_breaks += bytes(source.view[:size]).count(LF)
            source.advance(size)
        return bool(found)

    def _lost(self, cause: str) -> Fault:
        return self._fault(cause, Position(self._source.offset, self._line_breaks), None, last=True)

    def _fault(self, cause: str, start: Position, text: bytes | None, last: bool = False) -> Fault:
        """Only the offset tells anything about a file that is one long line."""
        value = text and text.lstrip(_SPACES)
        spaces = text[: len(text) - len(value or b"")] if text else b""
        line = start.line + spaces.count(LF)
        return Fault(cause, start.offset + len(spaces), line + 1 if line else None, value, last)
