"""`File.open()`: any file as a blocking, seekable one."""

import asyncio
import io
from typing import Any, BinaryIO

from asyncpipe.core.context import Context
from asyncpipe.core.locations import is_local, shown
from asyncpipe.core.recent import Recent
from asyncpipe.storage import local, local_zips
from asyncpipe.storage.config import File
from asyncpipe.storage.plain import RandomFile
from asyncpipe.storage.portal import OwnPortal
from asyncpipe.storage.reader import open_as_it_is

BLOCK = 1 << 20  # Ranges are always the same blocks, so that the file cache has them next time.
_MOST_AT_ONCE = 8
_BLOCKS_KEPT = 2 * _MOST_AT_ONCE


def open_blocking(file: File) -> BinaryIO:
    if is_local(file):
        if (found := local_zips.read_member(file, BLOCK)) is None:
            try:
                return local.open_to_read(local.path_of(file))
            except OSError as error:
                raise local.failure(file, error) from None
        if found[0] is not None:
            whole = io.BytesIO(found[0])
            whole.name = shown(file)
            return io.BufferedReader(whole)
    portal = OwnPortal()
    try:
        return io.BufferedReader(_Blocks(shown(file), portal, portal.call(open_as_it_is, file)))
    except BaseException:
        portal.close()
        raise


class _Blocks(io.RawIOBase):
    """Fetches one block after a seek, and ever more at once while the reading goes straight on."""

    mode = "rb"

    def __init__(self, name: str, portal: OwnPortal, file: RandomFile) -> None:
        self.name, self._portal, self._file = name, portal, file
        self._blocks: Recent[int, bytes] = Recent(_BLOCKS_KEPT)
        self._fetched = range(0)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek before the start of {self.name}")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        piece = self._next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._file.size), b""))

    def _next(self, wanted: int) -> memoryview:
        if self._position >= self._file.size:
            return memoryview(b"")
        number, within = divmod(self._position, BLOCK)
        if number not in self._blocks:
            self._fetch(number, -(-(within + wanted) // BLOCK))
        piece = memoryview(self._blocks.use(number, bytes))[within : within + wanted]
        self._position += len(piece)
        return piece

    def _fetch(self, first: int, count: int) -> None:
        if first == self._fetched.stop:
            count = max(count, 2 * len(self._fetched))
        stop = min(first + min(count, _MOST_AT_ONCE), -(-self._file.size // BLOCK))
        self._fetched = range(first, stop)
        missing = [number for number in self._fetched if number not in self._blocks]
        for number, block in self._portal.call(_read_blocks, self._file, missing).items():
            self._blocks.use(number, block.__bytes__)

    def close(self) -> None:
        if not self.closed:
            self._blocks.clear()
            self._portal.close()
        super().close()


async def _read_blocks(context: Context, file: RandomFile, numbers: list[int]) -> dict[int, bytes]:
    """Only the first is needed now. One of the others that fails is asked for again when due."""
    reads = (file.read(number * BLOCK, (number + 1) * BLOCK) for number in numbers)
    blocks = await asyncio.gather(*reads, return_exceptions=True)
    if isinstance(blocks[0], BaseException):
        raise blocks[0]
    pairs = zip(numbers, blocks, strict=True)
    return {number: bytes(block) for number, block in pairs if not isinstance(block, BaseException)}
