"""JSON Lines: one value on each line."""

import json
import re
from typing import Any

import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.formats.base import PARSE_BYTES, Parse, Position, Source, excerpt
from asyncpipe.formats.json_table import Tabulator
from asyncpipe.formats.json_values import DECODER, loads, markup_hint
from asyncpipe.formats.text import BLANK, CR, LF, Lines, Offsets

_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\[\s*+(?P<object>\{)?")
_CAN_OPEN = np.isin(np.arange(256), list(b'{["-0123456789tfn'))
_CAN_CLOSE = np.isin(np.arange(256), list(b'}]"0123456789el'))


class JsonLines(Lines):
    kind = "read_jsonl"
    most_bytes = 160 << 10  # Its objects are several times the size of their text.

    def one(self, line: str) -> Any:
        try:
            return loads(line)
        except json.JSONDecodeError as error:
            # Joined files keep their byte-order marks.
            if not (line := line.removeprefix("\ufeff")).strip():
                return BLANK
            raise ValueError(
                f"{excerpt(line)} is not JSON ({error.msg}, column {error.colno}). {_hint(line)}"
            ) from None

    def why_not_alone(self, first_line: bytes, url: str) -> str | None:
        """A lone list may be the one record of a short file, so its name and its end count too."""
        if not (array := _ARRAY.match(first_line)):
            return None
        suffixes = url.lower().rpartition("/")[2].split(".")[1:]
        says_lines = first_line.endswith(b"\n") and not {"jsonl", "ndjson"}.isdisjoint(suffixes)
        if says_lines or not (array["object"] or "json" in suffixes):
            return None
        return (
            "the whole file is one JSON array. Read its records with read_json. If the array is "
            "itself one record, name the file .jsonl and end it with a line break"
        )

    def too_large(self, source: Source, line: int) -> str:
        hint = ", or read a file that is one JSON array with read_json" if line == 1 else ""
        return super().too_large(source, line) + hint

    def each(self, lines: list[bytes]) -> list[Any]:
        return list(map(DECODER.decode, lines))

    def many(self, data: memoryview, ends: Offsets) -> tuple[Block, Offsets | None] | None:
        codes = np.frombuffer(data, np.uint8)
        starts = np.concatenate(((0,), ends[:-1]))
        last = ends - 2
        last -= codes.take(last, mode="clip") == CR
        first = codes.take(starts)
        # decode_lines takes any white space for a separator. But where one line ends as a value
        # does and the next begins as one, no value goes on, so the count settles the rest.
        whole = _CAN_OPEN.take(first) & _CAN_CLOSE.take(codes.take(last, mode="clip"))
        kept = None
        if not whole.all():
            blank = (first == LF) | ((first == CR) & (ends - starts == 2))
            if not (whole | blank).all():
                return None
            kept = np.flatnonzero(whole)
        items = self._decode_lines(data)
        return (items, kept) if len(items) == len(ends if kept is None else kept) else None

    def _decode_lines(self, data: memoryview) -> Block:
        return DECODER.decode_lines(data)

    def for_batches(self) -> "JsonLines":
        return _JsonColumns(self.encoding)


class _JsonColumns(JsonLines):
    """For one file."""

    most_records, most_bytes = 8192, PARSE_BYTES

    def __init__(self, encoding: str) -> None:
        super().__init__(encoding)
        self._tabulator = Tabulator()

    def _decode_lines(self, data: memoryview) -> Block:
        return self._tabulator.read(data) or super()._decode_lines(data)

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        return self._tabulator.tabulated(super().parse(source, start, url))


def _hint(line: str) -> str:
    text = line.strip()
    if hint := markup_hint(text):
        return hint
    if text.startswith("[") or text == "{" or text.endswith(","):
        return (
            "The file looks like one JSON array or document, but JSON Lines has one whole value "
            "on each line and no comma after it. Read an array with read_json"
        )
    return "Each line must hold one whole value"
