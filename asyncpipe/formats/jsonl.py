"""JSON Lines: one value on each line."""

import json
from typing import Any

import msgspec
import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.elements.tabulating import as_table
from asyncpipe.formats.base import PARSE_BYTES, Parse, Position, Records, Source, excerpt
from asyncpipe.formats.json_table import read_table
from asyncpipe.formats.text import BLANK, CR, LF, Lines, Offsets

_DECODER = msgspec.json.Decoder()
_CAN_OPEN = np.isin(np.arange(256), list(b'{["-0123456789tfn'))
_CAN_CLOSE = np.isin(np.arange(256), list(b'}]"0123456789el'))


class JsonLines(Lines):
    kind = "read_jsonl"
    most_bytes = 160 << 10  # Its objects are several times the size of their text.

    def one(self, line: str) -> Any:
        try:
            return _DECODER.decode(line)
        except (ValueError, RecursionError):
            # Joined files keep their byte-order marks.
            line = line.removeprefix("\ufeff")
        if not line.strip():
            return BLANK
        try:
            return json.loads(line)  # It also reads the NaN and Infinity that Python writes.
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{excerpt(line)} is not JSON ({error.msg}, column {error.colno}). {_hint(line)}"
            ) from None

    def each(self, lines: list[bytes]) -> list[Any]:
        return list(map(_DECODER.decode, lines))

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
        return _DECODER.decode_lines(data)

    def for_batches(self) -> "JsonLines":
        return _JsonColumns(self.encoding)


class _JsonColumns(JsonLines):
    """Gives columns until the objects of its one file turn out to be unlike."""

    most_records, most_bytes = 8192, PARSE_BYTES

    def __init__(self, encoding: str) -> None:
        super().__init__(encoding)
        self._model: Any = None  # The last line that was read on its own.
        self._are_alike = True

    def one(self, line: str) -> Any:
        self._model = super().one(line)
        return self._model

    def _decode_lines(self, data: memoryview) -> Block:
        table = read_table(data, self._model) if self._are_alike else None
        return super()._decode_lines(data) if table is None else table

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        for output in super().parse(source, start, url):
            if self._are_alike and type(output) is Records and isinstance(output.items, list):
                output = output._replace(items=as_table(output.items))
                self._are_alike = not isinstance(output.items, list)
            yield output


def _hint(line: str) -> str:
    text = line.strip()
    if text.startswith("```"):
        return "Remove the Markdown code fence"
    if text.startswith(("//", "#", "/*")):
        return "JSON has no comments: remove the line"
    if text in ("[", "{") or text.endswith(","):
        return (
            "The file looks like one JSON array or document, but JSON Lines has one whole value "
            "on each line and no comma after it: `jq -c '.[]'` converts an array"
        )
    return "Each line must hold one whole value"
