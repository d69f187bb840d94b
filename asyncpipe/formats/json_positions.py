"""The positions of a JSON array's records, found only when a checkpoint or an index asks.

Finding them takes half as long as decoding the records does.
"""

import weakref
from collections import deque
from typing import Any

from asyncpipe.formats.base import Position
from asyncpipe.formats.json_ends import ends_in, line_breaks_before
from asyncpipe.formats.text import Offsets

# A stage may keep many states for long, so only the latest stand for their positions by their text.
_MOST_PUT_OFF = 32
_put_off: deque[weakref.ref["_Positions"]] = deque()


def positions(array: bytes, joint: bytes, count: int, start: Position) -> tuple[Any, Any]:
    """The `ends` and `lines` for the `count` records of a sound array whose first is at `start`."""
    both = _Positions(array, joint, count, start)
    _put_off.append(weakref.ref(both))
    if len(_put_off) > _MOST_PUT_OFF and (oldest := _put_off.popleft()()):
        oldest.find()
    return _Column(both, 0, count), _Column(both, 1, count)


class _Positions:
    """Any thread may ask."""

    _found: tuple[Offsets, Offsets]

    def __init__(self, array: bytes, joint: bytes, count: int, start: Position) -> None:
        self._array: bytes | None = array
        self._joint, self._count, self._start = joint, count, start

    def find(self) -> tuple[Offsets, Offsets]:
        if (array := self._array) is not None:
            ends, (offset, line) = ends_in(array, self._joint, self._count), self._start
            self._found = ends + (offset - len(b"[")), line_breaks_before(array, ends) + line
            self._array = None
        return self._found


class _Column:
    """Stands for the array of the ends or of the lines, and pickles as that."""

    def __init__(self, both: _Positions, which: int, count: int) -> None:
        self._both, self._which, self._count = both, which, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._both.find()[self._which][index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self[:].__array__(dtype, copy=copy)

    def __reduce__(self) -> Any:
        return self[:].__reduce__()
