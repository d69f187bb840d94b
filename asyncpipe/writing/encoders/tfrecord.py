"""TFRecord: bytes as they are, and dicts as `tf.train.Example`."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError
from asyncpipe.formats.example import schema
from asyncpipe.formats.tfrecord import masked
from asyncpipe.writing.encoders.base import Piece, StreamEncoder, joined, not_a_dict, unmasked

_LENGTH, _CRC = struct.Struct("<Q").pack, struct.Struct("<I").pack
_TEXT = (bytes, str, bytearray, memoryview)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_ALL_WHOLE = 2**24  # A 32-bit float holds every whole number up to this.


def _framed(record: bytes) -> bytes:
    length = _LENGTH(len(record))
    return b"".join((length, _CRC(masked(crc32c(length))), record, _CRC(masked(crc32c(record)))))


def _as_bytes(value: Any) -> bytes:
    if not isinstance(value, _TEXT):
        raise ElementError(f"it has {type(value).__name__} among its text")
    return value.encode() if isinstance(value, str) else bytes(value)


def _fill(feature: Any, value: Any) -> None:
    if type(value) is int:
        feature.int64_list.value.append(value)
    elif type(value) is float and abs(value) <= _ALL_WHOLE:
        feature.float_list.value.append(value)
    elif isinstance(value, _TEXT):
        feature.bytes_list.value.append(_as_bytes(value))
    elif isinstance(value, list | tuple) and not value:
        feature.SetInParent()  # An empty list has no type, and fits any.
    elif isinstance(value, list | tuple) and isinstance(value[0], _TEXT):
        feature.bytes_list.value.extend(map(_as_bytes, value))
    elif isinstance(value, list | tuple) and set(map(type, value)) == {int}:
        feature.int64_list.value.extend(value)
    else:
        _fill_from_array(feature, value)


def _fill_from_array(feature: Any, value: Any) -> None:
    array = unmasked(value).ravel()
    kind = array.dtype.kind
    if kind in "iub":
        feature.int64_list.value.extend((array.view(np.uint8) if kind == "b" else array).tolist())
    elif kind == "f":
        if array.itemsize > 4 and (abs(array) > _ALL_WHOLE).any():
            _check_rounding(array[np.isfinite(array)])
        feature.float_list.value.extend(array.tolist())
    elif kind in "SUT" and isinstance(value, np.ndarray):
        feature.bytes_list.value.extend(map(_as_bytes, array.tolist()))
    else:
        raise ElementError(
            f"an Example holds numbers, text, bytes and lists of one of these, not {value!r:.60}"
        )


def _check_rounding(array: Any) -> None:
    """Losing decimals is what the format is known for, but an id or a time must not move."""
    if (abs(array) > _LARGEST_FLOAT).any():
        raise ElementError("a number is too large for the 32-bit floats of an Example")
    array = array[abs(array) < 2.0**64]
    if (moved := array[abs(array.astype(np.float32) - array) >= 1]).size:
        raise ElementError(
            f"the 32-bit floats of an Example would turn {moved[0]} into "
            f"{np.float32(moved[0]).item()}. Give an integer, or np.float32(x) to have it rounded"
        )


class TFRecord(StreamEncoder):
    format, suffix = "tfrecord", ".tfrecord"

    def encode(self, block: Block, first: int) -> Piece:
        return joined([_framed(row if type(row) is bytes else _record(row)) for row in block])


def _record(row: Any) -> bytes:
    if type(row) is not dict:
        if isinstance(row, bytes | bytearray | memoryview):
            return bytes(row)
        if not isinstance(row, Mapping):
            raise not_a_dict(row, "{'label': 3}, or a record's bytes")
    example = schema()[0]()
    features = example.context.entry
    for name, value in row.items():
        try:
            if not isinstance(name, str):
                raise ElementError("its name must be text")
            if value is not None:  # A missing feature is how an Example says so.
                _fill(features[name], value)
        except (TypeError, ValueError) as error:
            raise ElementError(f"feature {name!r}: {error}") from None
    record: bytes = example.SerializeToString(deterministic=True)
    return record
