"""Lines of text, and what every text format shares."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ArgumentError, FormatError
from asyncpipe.formats.base import Fault, Format, Parse, Position, Records, Source, sift
from asyncpipe.formats.other_kinds import why_not_text

LF, CR = b"\n\r"
BLANK = object()  # Stands for a line that holds no record.
_TINY_BYTES = 8 << 10  # Below this, calling NumPy costs more than it saves.
_NO_LINE_BREAK = re.compile(rb"[^\r\n]")

Offsets = NDArray[np.intp]

# What cannot be decoded becomes a byte that is not UTF-8, so the parser finds it on its line.
codecs.register_error("asyncpipe.mark", lambda error: ("\udcff", error.end))


def transcoder(encoding: str) -> Callable[[bytes, bool], bytes]:
    """A function of `(block, final)` that gives the same text as UTF-8."""
    decode = codecs.getincrementaldecoder(encoding)("asyncpipe.mark").decode

    def transcode(block: bytes, final: bool) -> bytes:
        try:
            return decode(block, final).encode(errors="surrogateescape")
        except UnicodeError as error:  # Such as UTF-16 with no byte-order mark.
            raise FormatError(f"this is not {encoding} text ({error})") from None

    return transcode


class Text(Format):
    def __init__(self, encoding: str) -> None:
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            raise ArgumentError(
                f"encoding must name a text encoding, such as 'cp1252', not {encoding!r}"
            ) from None
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")

    @property
    def settings(self) -> dict[str, Any]:
        return {"encoding": self.encoding}

    @property
    def undecodable(self) -> str:
        return (
            f"this is not {self.encoding} text. If the file has another encoding, name it: Windows "
            "programs often save with encoding='cp1252' or encoding='utf-16'"
        )


class Lines(Text):
    """A record for each line. A subclass says what a line means."""

    kind = "read_lines"

    def one(self, line: str) -> Any:
        """The record of a line, or BLANK; a ValueError gives the cause of a fault."""
        return line

    def many(self, data: memoryview, ends: Offsets) -> tuple[Block, Offsets | None] | None:
        """The records of whole lines and, unless all have one, which lines; None if in doubt."""
        text = str(data, "utf-8")
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        lines.pop()
        return lines, None

    def each(self, lines: list[bytes]) -> list[Any]:
        """A record for each line; a ValueError if in doubt."""
        return list(map(bytes.decode, lines))

    def why_not_alone(self, first_line: bytes, url: str) -> str | None:
        """What is wrong if the file has only this line."""
        return None

    def too_large(self, source: Source, line: int) -> str:
        return source.too_large("the line")

    def parse_tiny(self, data: bytes) -> Records | None:
        if not 0 < len(data) <= _TINY_BYTES or CR in data or data.startswith(codecs.BOM_UTF8):
            return None
        lines = data.removesuffix(b"\n").split(b"\n")
        if b"\0" in data or (len(lines) == 1 and b"[" in data):  # It may be of another kind.
            return None
        try:
            items = self.each(lines)
        except (ValueError, RecursionError):
            return None
        end = 0
        ends = [end := end + len(line) + 1 for line in lines]
        ends[-1] = len(data)
        return Records(items, ends, range(1, len(lines) + 1))

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        yield from source.resume(start)
        line = start.line
        while (yield from source.fill()):
            offset, line = source.offset, line + 1
            raw = yield from source.take_line()
            end = source.offset
            if raw is None:
                yield Fault(self.too_large(source, line), offset, line)
                yield from source.skip_line()
            elif offset == 0 and (cause := why_not_text(raw)):
                yield Fault(cause, offset, line, last=True)
                return
            elif offset == 0 and (cause := self.why_not_alone(raw, url)):
                blank_lines = yield from _skip_line_breaks(source)
                if not source.view:
                    yield Fault(cause, offset, line, last=True)
                    return
                yield from self._across_blocks(raw, offset, end, line)
                line += blank_lines
            else:
                yield from self._across_blocks(raw, offset, end, line)
            ends = np.flatnonzero(np.frombuffer(source.view, np.uint8) == LF) + 1
            if ends.size:
                yield from self._within_block(source, ends, line)
                source.advance(int(ends[-1]))
                line += ends.size

    def _across_blocks(
        self, raw: bytes, offset: int, end: int, line: int
    ) -> Iterator[Records | Fault]:
        if offset == 0:
            raw = raw.removeprefix(codecs.BOM_UTF8)
            if not raw.endswith(b"\n") and b"\r" in raw.rstrip(b"\r"):
                cause = "its lines end with CR alone, as on an old Mac. Save it with LF or CRLF"
                yield Fault(cause, offset, line, raw)
                return
        if raw and (record := self._record(raw, offset, line)) is not BLANK:
            yield record if type(record) is Fault else Records([record], [end], [line])

    def _within_block(self, source: Source, ends: Offsets, line: int) -> Iterator[Records | Fault]:
        data, base = source.view[: ends[-1]], source.offset
        try:
            parsed = self.many(data, ends)
        except (ValueError, RecursionError):
            parsed = None
        if parsed is not None:
            items, kept = parsed
            if kept is None:
                yield Records(items, ends + base, range(line + 1, line + 1 + len(items)))
            elif items:
                yield Records(items, ends[kept] + base, kept + (line + 1))
            return
        raw, stops = bytes(data), ends.tolist()
        items = [
            self._record(raw[begin:stop], base + begin, number)
            for number, (begin, stop) in enumerate(zip([0, *stops], stops, strict=False), line + 1)
        ]
        kept = np.flatnonzero([item is not BLANK for item in items])
        items = [item for item in items if item is not BLANK]
        yield from sift(items, ends[kept] + base, kept + (line + 1))

    def _record(self, raw: bytes, offset: int, line: int) -> Any:
        if raw.endswith(b"\n"):
            raw = raw[: -2 if raw.endswith(b"\r\n") else -1]
        try:
            return self.one(raw.decode())
        except UnicodeDecodeError:
            return Fault(self.undecodable, offset, line, raw)
        except ValueError as error:
            return Fault(str(error), offset, line, raw)


def _skip_line_breaks(source: Source) -> Parse[int]:
    """Gives the number of lines that they ended."""
    lines, found = 0, None
    while not found and (yield from source.fill()):
        found = _NO_LINE_BREAK.search(source.view)
        size = found.start() if found else len(source.view)
        lines += bytes(source.view[:size]).count(LF)
        source.advance(size)
    return lines
