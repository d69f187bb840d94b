"""Where the blocks of a stream format end. A scan and a writer both cut by this rule."""

from typing import Any

import numpy as np

from asyncpipe.index.layout import BlockEntry, Layout, block_bytes

_RECORD_BYTES = 96  # About what a record takes in memory, beyond its bytes in the file.


class Cutter:
    """A block ends with the first record that reaches each multiple of the block size.

    That size follows from the file's length, which is known only at its end. So the cuts are kept
    as fine as may yet be needed, and thinned out later.
    """

    def __init__(self) -> None:
        self._cuts: list[tuple[int, int, int]] = []  # The offset, line and count of records.
        self._end = self._count = 0
        self._damage = ""

    def add(self, ends: Any, lines: Any = None) -> None:
        """Some more records, by the offset and the line number at which each ends."""
        ends = np.asarray(ends)
        marks = np.append(self._end, ends) // _step(self._end)
        for at in np.flatnonzero(np.diff(marks)).tolist():
            line = 0 if lines is None else int(lines[at])
            self._cuts.append((int(ends[at]), line, self._count + at + 1))
        self._end, self._count = int(ends[-1]), self._count + len(ends)

    def add_damaged(self, problem: str) -> None:
        self._count += 1
        self._damage = self._damage or problem

    def layout(self, version: str, size: int, *, seeks: bool) -> Layout:
        """`size` is the length of the content, which is inflated unless the file `seeks`."""
        step, entries = _step(self._end), []
        start = line = count = 0
        for stop, next_line, next_count in [*self._cuts, (max(size, self._end), 0, self._count)]:
            is_last = next_count == self._count
            if next_count > count and (is_last or stop // step > start // step):
                records = next_count - count
                # What follows the last record does not count, since a writer need not know it.
                weight = (self._end if is_last else stop) - start + _RECORD_BYTES * records
                stop = max(size, stop) if is_last else stop
                entries.append(BlockEntry(records, weight, not seeks, start, stop, line))
                start, line, count = stop, next_line, next_count
        return Layout.of(version, entries, self._damage)


def _step(size: int) -> int:
    """A power of two, so that the cuts of a longer file are among those of a shorter one."""
    return 1 << block_bytes(size).bit_length() - 1
