"""JSON Lines."""

import gc
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError
from asyncpipe.writing.encoders.base import Piece, StreamEncoder, joined

_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")  # How such a float begins in MessagePack.
_BYTES = (bytes, bytearray, memoryview)
_SCALARS = frozenset({str, int, float, bool, type(None), msgspec.Raw})
_LONG = 8  # Entries of a list, from which `sum` is the quicker way to see that all are numbers.


def _plain(value: Any) -> Any:
    """For what msgspec does not know."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        return value.astype(str).tolist()  # tolist() alone gives bare integers for nanoseconds.
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    for number in int, float:
        if isinstance(value, number):
            return number(value)
    raise ElementError(f"JSON has no form for a {type(value).__name__}")


_JSON = msgspec.json.Encoder(enc_hook=_plain)
_PACK = msgspec.msgpack.Encoder(enc_hook=_plain)


def _may_have_lost_floats(value: Any, text: bytes) -> bool:
    """msgspec writes NaN and the infinities as null. They are quick to find in MessagePack."""
    try:
        return b"null" in text and _NOT_FINITE.search(_PACK.encode(value)) is not None
    except OverflowError:  # An integer of over 64 bits.
        return True


def _refuse_bytes(values: Any) -> None:
    """msgspec writes them as base64, which would be read back as text. It has no option not to."""
    while not _SCALARS.issuperset(kinds := set(map(type, values))):
        if any(issubclass(kind, _BYTES) for kind in kinds):
            raise ElementError(
                "JSON has no form for bytes. Decode them, or use base64.b64encode(x).decode(), or "
                "write Parquet or WebDataset"
            )
        if kinds != {dict}:
            values = [_inside(each) for each in values if type(each) not in _SCALARS]
        values = gc.get_referents(*values)  # The entries of all these, with no loop in Python.


def _inside(value: Any) -> Any:
    """A plain container of whatever in the value may be bytes."""
    if type(value) is dict:
        return value
    if type(value) in (list, tuple):
        if len(value) >= _LONG and type(value[0]) in (int, float):
            with suppress(Exception):
                if type(sum(value)) in (int, float):
                    return ()
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ()
    return [msgspec.to_builtins(value, builtin_types=(*_BYTES, msgspec.Raw), enc_hook=_plain)]


def to_json(value: Any) -> bytes:
    """NaN and Infinity are written as Python's `json` writes them, and as our reader reads them."""
    text = _JSON.encode(value)
    _refuse_bytes([value])
    if not _may_have_lost_floats(value, text):
        return text
    plain = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode()


class JsonLines(StreamEncoder):
    format, suffix = "jsonl", ".jsonl"
    has_lines = True

    def encode(self, block: Block, first: int) -> Piece:
        data = _JSON.encode_lines(block)
        if _may_have_lost_floats(block, data):
            return joined([to_json(row) + b"\n" for row in block])
        _refuse_bytes(block)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        if len(ends) != len(block):
            raise ElementError("it holds raw JSON with a line break")
        return Piece(data, ends)
