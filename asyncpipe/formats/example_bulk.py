"""All the Examples of a block at once: NumPy walks their wire format in lockstep.

It knows only the encoding that the usual writers produce. For anything else, faults included, it
gives up, and protobuf reads the records one by one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import FormatError
from asyncpipe.elements.columnar import Slices, Values
from asyncpipe.formats.features import BYTES, FLOATS, INTEGERS, Feature
from asyncpipe.formats.rows import as_block

Codes = NDArray[np.uint8]
Offsets = NDArray[np.intp]

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # The tags of fields 1 to 3 when they have a length.
_TAGS = {BYTES: _FIRST, FLOATS: _SECOND, INTEGERS: _THIRD}
_LONGEST_VARINT = 10
_WORTH_A_SLICE = 32  # Longer lists are copied one by one, and shorter ones gathered by index.


class _Unusual(Exception):
    pass


def slices(data: bytes, starts: Offsets, stops: Offsets) -> list[bytes]:
    return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def parse(
    data: bytes, starts: Offsets, stops: Offsets, features: dict[str, Feature]
) -> Block | None:
    codes = np.frombuffer(data, np.uint8)
    try:
        owners, entry_starts, entry_stops = _repeated(codes, _sole(codes, starts, stops), stops)
        key_starts, key_stops = _field(codes, entry_starts)
        value_starts = _sole(codes, key_stops, entry_stops, _SECOND)
        key_sizes, columns = key_stops - key_starts, []
        for name, feature in features.items():
            found = _named(codes, key_starts, key_sizes, name.encode())
            ends = entry_stops[found]
            lists = _sole(codes, value_starts[found], ends, _TAGS[feature.kind])
            values = _column(data, codes, lists, ends, feature) if found.size else []
            columns.append(_spread(values, owners[found], len(starts), feature))
    except (_Unusual, FormatError, IndexError):
        return None
    return as_block(list(features), columns)


def of_rows(rows: list[dict[str, Any]], features: dict[str, Feature]) -> Block:
    """Examples that protobuf has read, in the form that `parse` gives."""
    columns = [_as_column([row[name] for row in rows], each) for name, each in features.items()]
    return as_block(list(features), columns)


def _as_column(values: list[Any], feature: Feature) -> Block:
    is_fixed = feature.kind != BYTES and feature.size > 0
    if not is_fixed or list in map(type, values):  # The steps of a sequence are a list.
        return values
    return _numbers(np.array(values, feature.dtype), feature)


def _numbers(values: Any, feature: Feature) -> Block:
    return Values(values) if feature.plain and not feature.shape else Slices(values)


def _expect(holds: Any) -> None:
    if not holds.all():
        raise _Unusual


def _field(codes: Codes, at: Offsets, tag: int = _FIRST) -> tuple[Offsets, Offsets]:
    """Where the content of the field at each offset starts and stops."""
    _expect(codes.take(at) == tag)
    byte = codes.take(at + 1)
    starts, sizes, shift = at + 2, (byte & 127).astype(np.intp), 7
    while (more := byte > 127).any():
        if shift > 21:
            raise _Unusual
        byte = codes.take(starts) * more
        sizes |= (byte & 127).astype(np.intp) << shift
        starts += more
        shift += 7
    return starts, starts + sizes


def _sole(codes: Codes, at: Offsets, stops: Offsets, tag: int = _FIRST) -> Offsets:
    """Where the content starts of a field that must reach to `stops`."""
    starts, ends = _field(codes, at, tag)
    _expect(ends == stops)
    return starts


def _repeated(codes: Codes, at: Offsets, stops: Offsets) -> tuple[Offsets, Offsets, Offsets]:
    """The owner, start and stop of every field from `at` to `stops`, ordered by owner."""
    owners = np.arange(len(at))
    rounds = [(owners[:0], at[:0], at[:0])]
    while True:
        if not (going := at < stops).all():
            _expect(at <= stops)
            owners, at, stops = owners[going], at[going], stops[going]
        if not owners.size:
            break
        starts, at = _field(codes, at)
        rounds.append((owners, starts, at))
    owners, starts, ends = map(np.concatenate, zip(*rounds, strict=True))
    order = owners.argsort(kind="stable")
    return owners[order], starts[order], ends[order]


def _named(codes: Codes, starts: Offsets, sizes: Offsets, name: bytes) -> Offsets:
    """Which of the keys are `name`."""
    if not name:
        raise _Unusual
    candidates = np.flatnonzero(sizes == len(name))
    keys = np.ndarray(len(codes) - len(name) + 1, f"S{len(name)}", codes, strides=(1,))
    found: Offsets = candidates[keys[starts[candidates]] == name]
    return found


def _column(data: bytes, codes: Codes, at: Offsets, stops: Offsets, feature: Feature) -> Block:
    """A feature's value in each of the lists from `at` to `stops`."""
    values: Any
    if feature.kind == BYTES and not feature.shape:
        texts: list[Any] = feature.cast(slices(data, _sole(codes, at, stops), stops))
        return texts
    if feature.kind == BYTES:
        owners, starts, ends = _repeated(codes, at, stops)
        values, counts = slices(data, starts, ends), np.bincount(owners, minlength=len(at))
    else:
        starts, filled = at.copy(), at < stops
        starts[filled] = _sole(codes, at[filled], stops[filled])
        sizes = stops - starts
        ends = sizes.cumsum()
        if ends[-1] > _WORTH_A_SLICE * len(at):
            packed = np.frombuffer(bytearray().join(slices(data, starts, stops)), np.uint8)
        else:
            packed = codes.take(np.repeat(stops - ends, sizes) + np.arange(ends[-1]))
        if feature.kind == FLOATS:
            _expect(sizes & 3 == 0)
            values, counts = packed.view("<f4"), sizes >> 2
        else:
            _expect(codes.take(stops[filled] - 1) < 128)
            last = np.flatnonzero(packed < 128)
            values, counts = _varints(packed, last), np.diff(last.searchsorted(ends), prepend=0)
    _expect(feature.fits(counts))
    values = feature.cast(values)
    if feature.kind != BYTES and feature.size > 0:
        return _numbers(values.reshape(-1, *feature.shape), feature)
    if len(feature.shape) > 1:
        values, counts = values.reshape(feature.shape), counts // -feature.size
    ends = counts.cumsum()
    return slices(values, ends - counts, ends)


def _varints(packed: Codes, last: Offsets) -> NDArray[np.int64]:
    """The numbers whose last, and highest, bytes are at `last`."""
    values = packed.take(last).astype(np.int64)
    sizes = np.diff(last, prepend=-1)
    _expect(sizes <= _LONGEST_VARINT)
    longer, back = np.flatnonzero(sizes > 1), 1
    while longer.size:
        values[longer] = values[longer] << 7 | packed.take(last[longer] - back) & 127
        back += 1
        longer = longer[sizes[longer] > back]
    return values


def _spread(values: Block, owners: Offsets, count: int, feature: Feature) -> Block:
    """One value for each record, with the default in those that have none."""
    _expect(owners[1:] > owners[:-1])
    if len(values) == count:
        return values
    if feature.default is None:
        raise _Unusual
    given = dict(zip(owners.tolist(), blocks.rows(values), strict=True))
    rows = [given[row] if row in given else feature.fresh_default() for row in range(count)]
    return _as_column(rows, feature)
