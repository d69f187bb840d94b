"""TFRecord framing: a length, its checksum, the record, and the record's checksum."""

import struct
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from google_crc32c import extend
from google_crc32c import value as crc32c

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import FormatError
from asyncpipe.formats import example_bulk
from asyncpipe.formats.base import BULK_BELOW, Fault, Format, Parse, Position, Records, Source, sift
from asyncpipe.formats.example import parse_checked, schema
from asyncpipe.formats.features import Features, check_features

C = TypeVar("C", int, np.ndarray[Any, Any])

_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_FRAME = 16
_FEWEST_IN_BULK = 32
_CUT = "the file stops inside a record, so it was cut short"
_DAMAGED = "the record's checksum is wrong"

# A CRC is affine, so that of a length is put together from those of its three low bytes.
_LENGTH_CRCS = np.array(
    [[crc32c(_LENGTH.pack(byte << shift)) for byte in range(256)] for shift in (0, 8, 16)],
    np.uint32,
)


_ONES, _MASK_DELTA = 0xFFFFFFFF, 0xA282EAD8
_TO_INITIAL = 0x641F6454  # Fed this word, a CRC-32C register of zero becomes all ones.


def masked(crc: C) -> C:
    value: C = (((crc >> 15) | (crc << 17)) + _MASK_DELTA) & _ONES
    return value


def _length(header: bytes) -> int | None:
    """The length that a header states, if its checksum agrees."""
    length, crc = _HEADER.unpack(header)
    return length if crc == masked(crc32c(header[:8])) else None


class TFRecord(Format):
    kind = "read_tfrecord"

    def __init__(self, features: Features | None) -> None:
        self._features = None if features is None else check_features(features)
        if features is not None:
            schema()  # Loads protobuf now, and not on the loop.

    @property
    def settings(self) -> dict[str, Any]:
        return {"features": repr(self._features)}

    def codec(self, head: bytes) -> str | None:
        # A length can look like any magic number.
        if len(head) == _HEADER.size and _length(head) is not None:
            return None
        is_zlib = head[:1] == b"x" and int.from_bytes(head[:2]) % 31 == 0
        return "zlib" if is_zlib else super().codec(head)

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        yield from source.resume(start)
        while header := (yield from source.take(_HEADER.size)):
            offset = source.offset - len(header)
            length = _length(header) if len(header) == _HEADER.size else 0
            if length is None:
                cause = "a length's checksum is wrong: this is damaged, or not a TFRecord file"
                yield Fault(cause, offset, last=True)
                return
            end = offset + _FRAME + length
            if length > source.limit:
                yield Fault(source.too_large(f"a record of {length:,} bytes"), offset)
                yield from source.skip_to(end)
                record = None
            else:
                record = yield from source.take(length)
                crc = int.from_bytes((yield from source.take(4)), "little")
            if source.offset < end:
                yield Fault(_CUT, offset, last=True)
                return
            if record is not None:
                item = self._item(record, offset, crc == masked(crc32c(record)))
                yield item if type(item) is Fault else self._records([item], [end], length)
            if length < BULK_BELOW:
                yield from self._within_block(source)

    def _item(self, record: bytes, offset: int, sound: bool) -> Any:
        if not sound:
            return Fault(_DAMAGED, offset, record=record)
        try:
            return record if self._features is None else parse_checked(record, self._features)
        except FormatError as error:
            return Fault(str(error), offset, record=record)

    def _within_block(self, source: Source) -> Iterator[Records | Fault]:
        """The records that lie whole in view, up to the first with a bad length."""
        edges = _edges(source.view)
        if len(edges) < 4:
            return
        data, base = bytes(source.view), source.offset
        words = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))  # One at every byte.
        bounds = np.array(edges)
        lengths = np.diff(bounds) - _FRAME
        low, middle, high = _LENGTH_CRCS
        crcs = low[lengths & 255] ^ middle[lengths >> 8 & 255] ^ high[lengths >> 16 & 255]
        framed = masked(crcs) == words[bounds[:-1] + 8]
        if not framed.all():
            bounds = bounds[: framed.argmin() + 1]
        starts, stops, ends = bounds[:-1] + _HEADER.size, bounds[1:] - 4, bounds[1:] + base
        source.advance(int(bounds[-1]))
        features, sound = self._features, _all_sound(data, starts, stops)
        items: Block = None
        if sound and features is not None and len(starts) >= _FEWEST_IN_BULK:
            items = example_bulk.parse(data, starts, stops, features)
        elif sound and features is None:
            items = example_bulk.slices(data, starts, stops)
        if items:
            yield Records(items, ends)
            return
        records = example_bulk.slices(data, starts, stops)
        each = masked(np.fromiter(map(crc32c, records), np.uint32, len(records))) == words[stops]
        items = list(map(self._item, records, (bounds + base).tolist(), each.tolist()))
        for run in sift(items, ends):
            yield (
                run
                if isinstance(run, Fault)
                else self._records(run.items, run.ends, len(data) // len(items))
            )

    def _records(self, items: list[Any], ends: Any, size: int) -> Records:
        """Small examples are always columns, since one list among them would make rows of all."""
        if self._features is None or size >= BULK_BELOW:
            return Records(items, ends)
        return Records(example_bulk.of_rows(items, self._features), ends)


def _all_sound(data: bytes, starts: Any, stops: Any) -> bool:
    """Checks every record's CRC in one call, several times quicker than a call for each.

    A CRC register returns to zero when it is fed its own value. So in a copy, each footer becomes
    that value and each header the bytes that lead from zero to the initial one.
    """
    if not len(stops):
        return False
    copy = np.frombuffer(data, np.uint8, int(stops[-1]) + 4).copy()
    words = np.ndarray(len(copy) - 3, "<u4", copy, strides=(1,))
    rotated = words[stops] - np.uint32(_MASK_DELTA)
    words[stops] = ~((rotated << 15) | (rotated >> 17))
    words[starts - 12], words[starts - 8], words[starts - 4] = 0, 0, _TO_INITIAL
    return bool(extend(_ONES, copy.tobytes()) == _ONES)


def _edges(view: memoryview) -> list[int]:
    """Where the whole records in view begin and end, if their lengths are to be believed."""
    edges, at, size, unpack = [], 0, len(view), _LENGTH.unpack_from
    last = size - _FRAME
    while at <= last:
        edges.append(at)
        at += unpack(view, at)[0] + _FRAME
    if at <= size:
        edges.append(at)
    return edges
