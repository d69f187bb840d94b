"""One long block that holds many, so that elements from all of them are gathered in one call."""

from bisect import bisect_left

from asyncpipe.core.blocks import Block, Columnar, form_of


class Arena:
    """Room is given out from the start on, since the system backs only the pages that are used."""

    def __init__(self, like: Columnar, capacity: int) -> None:
        self.items, self.form = like.blank(capacity), form_of(like)
        self._free = [(0, capacity)]  # Ascending, and no two touch.

    @property
    def is_empty(self) -> bool:
        return self._free == [(0, len(self.items))]

    def reserve(self, count: int) -> slice | None:
        for number, (start, stop) in enumerate(self._free):
            if start + count <= stop:
                rest = [(start + count, stop)] if start + count < stop else []
                self._free[number : number + 1] = rest
                return slice(start, start + count)
        return None

    def write(self, room: slice, parts: list[Block]) -> None:
        """Several threads may write at once, each to its own room."""
        start = room.start
        for part in parts:
            for ours, theirs in zip(self.items.arrays or (), part.arrays, strict=True):
                ours[start : start + len(part)] = theirs
            start += len(part)

    def release(self, room: slice) -> None:
        for array in self.items.arrays or ():
            if array.dtype == object:
                array[room] = None
        free, start, stop = self._free, room.start, room.stop
        first = last = bisect_left(free, (start, stop))
        if first and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        if last < len(free) and free[last][0] == stop:
            stop = free[last][1]
            last += 1
        free[first:last] = [(start, stop)]
