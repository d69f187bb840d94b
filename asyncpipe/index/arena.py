"""One long block that holds many, so that elements from all of them are gathered in one call."""

from asyncpipe.core.blocks import Block, Columnar, form_of
from asyncpipe.core.free_list import FreeList


class Arena:
    """Room is given out from the start on, since the system backs only the pages that are used."""

    def __init__(self, like: Columnar, capacity: int) -> None:
        self.items, self.form = like.blank(capacity), form_of(like)
        self._free = FreeList(0, capacity)

    @property
    def is_empty(self) -> bool:
        return self._free.is_all_free

    def reserve(self, count: int) -> slice | None:
        start = self._free.take(count)
        return None if start is None else slice(start, start + count)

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
        self._free.give_back(room.start, room.stop - room.start)
