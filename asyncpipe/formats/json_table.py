"""JSON records that are all flat objects with the same keys, to columns without a dict for each."""

import functools
from typing import Any

import msgspec
import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.elements.fields import Fields
from asyncpipe.elements.tabulating import as_column, as_table
from asyncpipe.formats.base import Parse, Records

_QUOTE, _COLON, _BACKSLASH = b'":\\'
_MOST_KEYS = 1024
_TAIL = 8  # Bytes at the end of a key, which are compared as one number.


class Tabulator:
    """Gives the records of one file as columns, until they turn out to be unlike."""

    def __init__(self) -> None:
        self._model: Any = None  # The last record that was decoded as an object.
        self._are_alike = True

    def read(self, text: Any, *, is_array: bool = False) -> Block | None:
        """None if the text has to be decoded as objects."""
        if not self._are_alike:
            return None
        try:
            return read_table(memoryview(text), self._model, is_array=is_array)
        except (ValueError, RecursionError):
            return None

    def tabulated(self, outputs: Parse[None]) -> Parse[None]:
        """A parser's outputs, with columns also for the records that `read` could not give."""
        for output in outputs:
            if self._are_alike and type(output) is Records and isinstance(output.items, list):
                self._model = output.items[-1]
                output = output._replace(items=as_table(output.items))
                self._are_alike = not isinstance(output.items, list)
            yield output


def read_table(data: memoryview, model: Any, *, is_array: bool = False) -> Block | None:
    """The objects in `data`, or None unless each has the keys of `model`, in the same order.

    `data` has one on each line, unless it `is_array`.
    """
    is_flat = type(model) is dict and dict not in map(type, model.values())
    if not (is_flat and 0 < len(model) <= _MOST_KEYS and len(data) >= _TAIL):
        return None
    reader = _reader(tuple(model), tuple(type(value) is int for value in model.values()))
    return reader and reader.read(data, is_array)


@functools.lru_cache(32)
def _reader(keys: tuple[str, ...], are_integers: tuple[bool, ...]) -> "_Reader | None":
    tails = [msgspec.json.encode(key)[-_TAIL:] for key in keys]
    is_plain = all(key.isprintable() and not set(key) & set('"\\') for key in keys)
    return _Reader(keys, are_integers, tails) if is_plain and len(set(tails)) == len(keys) else None


class _Reader:
    def __init__(self, keys: tuple[str, ...], are_integers: tuple[bool, ...], tails: list[bytes]):
        # Only integers are asked for by type: for a float, msgspec would convert an integer.
        self._keys, self._kinds = keys, [int if is_integer else None for is_integer in are_integers]
        names = [f"f{place}" for place in range(len(keys))]
        fields = [(name, kind or Any) for name, kind in zip(names, self._kinds, strict=True)]
        record = msgspec.defstruct(
            "Record", fields, rename=dict(zip(names, keys, strict=True)),
            forbid_unknown_fields=True, gc=False,
        )  # fmt: skip
        self._decode_lines = msgspec.json.Decoder(record).decode_lines
        self._decode_array = msgspec.json.Decoder(list[record]).decode  # type: ignore[valid-type]
        # Twice as fast as attrgetter. Only our own names go into the source.
        columns = "".join(f"[record.{name} for record in records], " for name in names)
        self._columns = eval(f"lambda records: ({columns})")
        self._tails = np.array([int.from_bytes(tail) for tail in tails], np.uint64)
        self._masks = np.array([256 ** len(tail) - 1 for tail in tails], np.uint64)

    def read(self, data: memoryview, is_array: bool) -> Block | None:
        try:
            records = self._decode_array(data) if is_array else self._decode_lines(data)
        except msgspec.ValidationError:
            return None
        if not records or not self._are_keys_in_order(data, len(records)):
            return None
        columns = map(as_column, self._columns(records), self._kinds)
        return Fields.table(self._keys, list(columns))

    def _are_keys_in_order(self, data: memoryview, count: int) -> bool:
        """msgspec does not tell, and a dict would show it."""
        codes = np.frombuffer(data, np.uint8)
        colons = np.flatnonzero(codes == _COLON)
        colons = colons[codes.take(colons - 1) == _QUOTE]
        if len(colons) != count * len(self._keys):  # Some text has a quote before a colon.
            colons = colons[codes.take(colons - 2) != _BACKSLASH]
        if len(colons) != count * len(self._keys):
            return False
        words = np.ndarray(len(data) - _TAIL + 1, ">u8", data, strides=(1,))  # One at every byte.
        tails = words[np.maximum(colons - _TAIL, 0)].astype(np.uint64)
        for early in np.flatnonzero(colons[:_TAIL] < _TAIL):
            tails[early] = int.from_bytes(data[: colons[early]])
        return bool((tails.reshape(count, -1) & self._masks == self._tails).all())
