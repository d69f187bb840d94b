"""`read_arrays`."""

import logging
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.core.context import Context
from asyncpipe.core.faults import OnError
from asyncpipe.core.locations import shown
from asyncpipe.elements.columnar import Slices
from asyncpipe.formats.npy import Arrays
from asyncpipe.formats.ranges import Fetcher
from asyncpipe.sources.tables import Opener, ReadTable
from asyncpipe.storage.config import File

logger = logging.getLogger("asyncpipe")


class _Warned:
    already = False


class ReadArrays(ReadTable):
    def __init__(
        self,
        dtype: Any,
        length: int | None,
        limit: int,
        on_error: OnError,
        file: File,
        number: int = 0,
    ) -> None:
        name = None if dtype is None else np.lib.format.dtype_to_descr(dtype)
        super().__init__("read_arrays", file, on_error, limit, dtype=name, length=length)
        self._dtype, self._length = dtype, length

    async def opener(self, context: Context) -> Opener:
        return partial(self._open, context.learned(_Warned))

    def _open(self, warned: _Warned, file: Fetcher) -> Arrays:
        # Rows that only a batch will copy can stay in the bytes that were read.
        arrays = Arrays(file, shown(self.file), self._dtype, self._length, not self.needs.unseen)
        if arrays.left_over and not warned.already:
            warned.already = True
            logger.warning(
                "read_arrays leaves out the last %d values of %s, which fill no row of %d, and "
                "does the same for any other file",
                arrays.left_over, shown(self.file), self._length,
            )  # fmt: skip
        return arrays

    def to_block(self, data: Any) -> Block:
        return Slices(data)

    def to_lasting_block(self, data: Any, texts: dict[Any, Any], *, is_swollen: bool) -> Block:
        is_a_part = getattr(data.base, "nbytes", 0) > data.nbytes
        return Slices(data.copy() if is_a_part else data)
