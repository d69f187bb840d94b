"""The blocks of a list of files, numbered in one line."""

import numpy as np

from asyncpipe.core.locations import digest, identity
from asyncpipe.core.order import Blocks
from asyncpipe.index.layout import BlockEntry, Layout
from asyncpipe.storage.config import File


class Catalog:
    def __init__(self, files: list[File], layouts: list[Layout]) -> None:
        self.files, self.layouts = files, layouts
        table = np.frombuffer(b"".join([layout.table for layout in layouts]), "<i8")
        records, weights, follows, *_ = table.reshape(-1, len(BlockEntry._fields)).T
        self._first_blocks = np.cumsum([0, *(layout.blocks for layout in layouts)])
        starts_unit = np.append(follows == 0, True)
        starts_unit[self._first_blocks] = True
        edges = np.append(0, np.cumsum(records))
        self.blocks = Blocks(edges, weights.astype(np.int64), np.cumsum(starts_unit[:-1]) - 1)
        self.length = int(edges[-1])
        self.tag = digest(
            *map(identity, files), *(str(each.version) for each in layouts), self.length
        )

    def place(self, block: int) -> tuple[int, int]:
        """The number of its file, and its number there."""
        file = int(self._first_blocks.searchsorted(block, "right")) - 1
        return file, block - int(self._first_blocks[file])
