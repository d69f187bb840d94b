"""Gives out runs of a fixed range, and takes them back."""

from bisect import bisect_left


class FreeList:
    """The lowest run that fits is given, so that the same few pages are used again and again."""

    def __init__(self, offset: int, size: int) -> None:
        self._whole = (offset, size)
        self._runs = [self._whole]  # Offsets and sizes, ascending, and no two touch.

    @property
    def is_all_free(self) -> bool:
        return self._runs == [self._whole]

    def take(self, size: int) -> int | None:
        """The offset of `size` free places in a row, if there are so many."""
        for index, (offset, room) in enumerate(self._runs):
            if room >= size:
                rest = [(offset + size, room - size)] if room > size else []
                self._runs[index : index + 1] = rest
                return offset
        return None

    def give_back(self, offset: int, size: int) -> None:
        runs = self._runs
        index = bisect_left(runs, (offset, 0))
        if index < len(runs) and runs[index][0] == offset + size:
            size += runs.pop(index)[1]
        if index and sum(runs[index - 1]) == offset:
            runs[index - 1] = (runs[index - 1][0], runs[index - 1][1] + size)
        else:
            runs.insert(index, (offset, size))
