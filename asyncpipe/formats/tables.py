"""What a decoder of a format that describes itself is: Parquet, Arrow, or arrays.

A file is a row of groups, each of which can be decoded without the others. A position in it is a
group, and a count of rows from the start of that group. Everything here blocks.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from asyncpipe.core.errors import FormatError, StorageError
from asyncpipe.formats.ranges import Fetcher

DAMAGE = (FormatError, OSError, ValueError, ArithmeticError)
TEXT_OVERHEAD = 56  # What a str or bytes object takes beside its text.


class Limits(NamedTuple):
    """Sizes are in decoded bytes."""

    row: int  # The user's `max_record_size`.
    piece: int  # How much to give at a time.
    rows: int = 0  # How many rows that should be, if it matters.

    def too_large(self, what: str, size: int) -> str:
        return (
            f"{what} takes {size:,} bytes, which is over the limit of {self.row:,} bytes for one "
            "record. If the file is sound, raise max_record_size="
        )


class Merged(NamedTuple):
    """Stands for small groups that were decoded as one."""

    groups: list[int]
    starts: list[int]  # The rows before each.


def locate(group: int | Merged, row: int) -> tuple[int, int]:
    """The group that has this row, and how many of its rows come before."""
    if isinstance(group, int):
        return group, row
    number = bisect_right(group.starts, row) - 1
    return group.groups[number], row - group.starts[number]


class Rows(NamedTuple):
    """Rows of a group from `start` on, as an Arrow record batch or a NumPy array."""

    group: int | Merged
    start: int
    data: Any

    @property
    def size(self) -> int:
        return len(self.data)


class Lost(NamedTuple):
    """Rows that cannot be read. `size` is 0 if nobody knows how many they are."""

    group: int | Merged
    start: int
    size: int
    problem: str | Exception


class Extent(NamedTuple):
    """Rows that can be read without those before them, from `group` up to `stop`."""

    group: int
    stop: int
    rows: int
    weight: int  # About how many bytes they take in memory.


class Decoder:
    """What one file says about itself. Several threads may read with it at once."""

    width = 1  # How many columns it decodes.

    def read(
        self, file: Fetcher, limits: Limits, group: int, given: int, stop: int | None = None
    ) -> Iterator[Rows | Lost]:
        """All that follows a position, up to the group `stop`."""
        raise NotImplementedError

    def extents(self, file: Fetcher, wanted: Callable[[int], int]) -> Iterator[Extent]:
        """All rows. Where there is a choice, each extent weighs `wanted(the file's weight)`."""
        raise NotImplementedError

    def place(self, group: int, row: int) -> str:
        """For an error message."""
        raise NotImplementedError


def problem_of(error: Exception) -> str | Exception:
    """A storage error stays what it is, so that a user can tell it from a damaged file."""
    return error if isinstance(error, StorageError) else str(error)


def without_first(count: int, outputs: Iterable[Rows | Lost]) -> Iterator[Rows | Lost]:
    """What follows the first `count` rows. Faults among those have been reported before."""
    for output in outputs:
        if not count:
            yield output
        elif output.size <= count:
            count -= output.size
        elif isinstance(output, Rows):
            yield Rows(output.group, output.start + count, output.data[count:])
            count = 0
        else:
            yield output._replace(start=output.start + count, size=output.size - count)
            count = 0


def check_columns(wanted: Sequence[str], names: list[str]) -> None:
    for name in wanted:
        if names.count(name) != 1:
            how_many = "more than one" if name in names else "no"
            raise FormatError(f"there is {how_many} column {name!r} among {names[:50]}")
