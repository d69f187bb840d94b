"""What a reader tells the index about one file, and how it reads one block of it.

To support `index=`, a `FileNode` returns a `FileBlocks` from `blocks(context)`. The index does the
rest: it stores each `Layout`, orders the blocks, reads them ahead and reports `Damage`.

The order of a shuffle follows from the layouts. So a layout may depend only on the file's content
and the reader's settings, and never on timing, memory, the machine or a library's version.
"""

from collections.abc import AsyncGenerator, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from asyncpipe.core.blocks import Block

_SMALLEST_BLOCK, _LARGEST_BLOCK = 32 << 10, 2 << 20
_BLOCKS_A_FILE = 32


def block_bytes(file_bytes: int) -> int:
    """About how large to make the blocks. Small files get small ones, so that they mix too."""
    return min(_LARGEST_BLOCK, max(_SMALLEST_BLOCK, file_bytes // _BLOCKS_A_FILE))


class BlockEntry(NamedTuple):
    """One block of a file: neighbouring records that are read together."""

    records: int  # At least one. Damaged ones count too.
    weight: int  # About how many bytes they take in memory.
    follows: int = 0  # 1 if the way to it is through the block before, as in a compressed stream.
    # Where it is, in the reader's own terms.
    start: int = 0
    stop: int = 0
    mark: int = 0


class Layout(NamedTuple):
    version: str  # Of the file, as the storage gave it.
    table: bytes  # Its `BlockEntry`s, as little-endian 64-bit integers.
    damage: str = ""  # The first fault that was seen, with its place: "line 3: ...".
    is_written: bool = False  # It is from the file's writer, so later damage has not been seen.

    @classmethod
    def of(cls, version: str, entries: Iterable[BlockEntry], damage: str = "") -> Self:
        return cls(version, np.array(list(entries), "<i8").tobytes(), damage)

    def __repr__(self) -> str:
        return f"Layout({self.version!r}, {self.blocks} blocks)"

    @property
    def blocks(self) -> int:
        return len(self.table) // (8 * len(BlockEntry._fields))

    def entry(self, number: int) -> BlockEntry:
        width = len(BlockEntry._fields)
        return BlockEntry(*np.frombuffer(self.table, "<i8", width, 8 * width * number).tolist())


class Damage(NamedTuple):
    """Stands for records that cannot be read. They keep their positions."""

    records: int
    problem: str | Exception  # These three are the arguments of `FileNode.skip`.
    where: str
    record: Any = None


Parts = list[Block | Damage]  # The records of one block, in order.


class FileBlocks:
    """One file in one run. It may keep what it has learned, such as a footer, between calls.

    Up to a thousand are kept at once, and calls may overlap. What it leaves in its context's scope
    is closed when it is dropped. A `StorageError` is raised, and is never `Damage`.
    """

    async def layout(self) -> Layout:
        """A file that cannot be read at all has no blocks, and says why in `damage`."""
        raise NotImplementedError

    def read(self, layout: Layout, first: int) -> AsyncGenerator[Parts, None]:
        """Block `first`, and then each next one for as long as it `follows`.

        `first` may itself follow others. The file is opened with `version=layout.version`. Sixteen
        or more of these generators may be paused for long, so each should hold only a few MiB. A
        block must own its memory, since it can outlive its neighbours.
        """
        raise NotImplementedError
