"""JSON Lines: one value on each line."""

import json
from typing import Any

import msgspec
import numpy as np

from asyncpipe.formats.base import excerpt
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

    def many(self, data: memoryview, ends: Offsets) -> tuple[list[Any], Offsets | None] | None:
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
        items = _DECODER.decode_lines(data)
        return (items, kept) if len(items) == len(ends if kept is None else kept) else None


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
