"""Where the messages of an Arrow IPC file or stream lie, and how large each is.

pyarrow decodes them. But it tells neither their places, nor their rows and sizes before it has
inflated them, so those few fields are read here. Their numbers are in Arrow's Message.fbs and
File.fbs.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncpipe.core.errors import FormatError
from asyncpipe.formats.ranges import Range

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
CONTINUATION = b"\xff\xff\xff\xff"  # Before each message, since Arrow 0.15.
_LARGEST_HEADER = 64 << 20
_MOST_FIELDS = 4  # No later field of any table is needed.


class _Table:
    """A FlatBuffers table: it points to a list of where each of its fields is."""

    def __init__(self, data: Any, pointer: int = 0) -> None:
        self._data = data
        self.at = pointer + self._number("<I", pointer)
        fields = self.at - self._number("<i", self.at)
        count = min(_MOST_FIELDS, max(0, self._number("<H", fields) // 2 - 2))
        self._offsets = self._numbers(f"<{count}H", fields + 4)

    def _numbers(self, form: str, at: int) -> tuple[int, ...]:
        try:
            if at >= 0:
                return struct.unpack_from(form, self._data, at)
        except struct.error:
            pass
        raise FormatError("the description of the data is damaged")

    def _number(self, form: str, at: int) -> int:
        return self._numbers(form, at)[0]

    def _place(self, field: int) -> int:
        """0 if the field is left out."""
        offset = self._offsets[field] if field < len(self._offsets) else 0
        return offset and self.at + offset

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def number(self, field: int, form: str = "<q") -> int:
        return (place := self._place(field)) and self._number(form, place)

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._place(field) or -1)

    def first_numbers(self, field: int, size: int) -> list[tuple[int, int]]:
        """The first two 64-bit numbers of each struct in a list, where each has `size` bytes."""
        if not (place := self._place(field)):
            return []
        start = place + self._number("<I", place) + 4
        stop = start + size * self._number("<I", start - 4)
        self._number("<B", stop - 1)
        return list(struct.iter_unpack(f"<qq{size - 16}x", self._data[start:stop]))


class Message(NamedTuple):
    kind: int
    start: int
    body: int  # Where that starts.
    stop: int
    rows: int = 0
    values: int = 0  # In all columns, at any depth. Counted only if it is compressed.
    compressed: list[tuple[int, int]] | None = None  # The offset and size of each such buffer.
    dictionary: int = 0  # Which one it sets, or extends.
    extends: bool = False

    def inflated_size(self, body: Any) -> int:
        """A compressed buffer starts with its size, or with -1 if it was left as it is."""
        assert self.compressed is not None
        return sum(
            max(size, int.from_bytes(body[offset : offset + 8], "little", signed=True))
            for offset, size in self.compressed
            if size >= 8
        )


def message_at(read: Callable[[int, int], Any], start: int) -> Message | int:
    """The message that starts there or, for the end marker, the offset past that."""
    at = start + 4
    if (word := bytes(read(start, at))) == CONTINUATION:
        word, at = bytes(read(at, at + 4)), at + 4
    size = int.from_bytes(word, "little")
    if not size:
        return at
    if size > _LARGEST_HEADER:
        raise FormatError("the description of the data is damaged")
    table, body = _Table(read(at, at + size)), at + size
    message = Message(table.number(1, "<B"), start, body, body + table.number(3))
    if message.kind in (BATCH, DICTIONARY):
        batch = table.table(2)
        if message.kind == DICTIONARY:
            extends = bool(batch.number(2, "<B"))
            message = message._replace(dictionary=batch.number(0), extends=extends)
            batch = batch.table(1)
        message = message._replace(rows=batch.number(0))
        if batch.has(3):
            values = sum(length for length, _ in batch.first_numbers(1, 16))
            message = message._replace(values=values, compressed=batch.first_numbers(2, 16))
    if message.stop < body or message.rows < 0:
        raise FormatError("the description of the data is damaged")
    return message


class Footer(NamedTuple):
    schema: bytes  # As the first message of a stream.
    dictionaries: list[Range]  # Of each message, up to its body.
    batches: list[Range]


def parse_footer(data: bytes) -> Footer:
    footer = _Table(data)
    dictionaries, batches = (
        [(start, start + (size & 0xFFFFFFFF)) for start, size in footer.first_numbers(field, 24)]
        for field in (2, 3)
    )
    return Footer(_schema_message(data, footer), dictionaries, batches)


def _schema_message(data: bytes, footer: _Table) -> bytes:
    """A message that points into the footer, so that a file's batches are read as a stream's are.

    Some writers leave out the one at the start of the file, and one that pyarrow wrote anew could
    number the dictionaries otherwise.
    """
    fields = struct.pack("<5H2x", 10, 12, 8, 10, 4)  # Where the version, kind and header are.
    to_schema = 12 + footer.table(1).at
    table = struct.pack("<iIhBx", len(fields), to_schema, footer.number(0, "<h"), SCHEMA)
    message = struct.pack("<I", 4 + len(fields)) + fields + table + bytes(4) + data
    message += bytes(-len(message) % 8)
    return CONTINUATION + struct.pack("<I", len(message)) + message
