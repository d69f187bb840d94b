"""How a decoder, on its thread, gets ranges of a file and has the next ones on their way."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from asyncpipe.core.errors import FormatError

T = TypeVar("T")
Range = tuple[int, int]

_LARGEST_GAP = 1024  # Ranges this close are read as one.
_PARTS_AHEAD = 4
_BLOCKS_AHEAD = 8


class Pending(Protocol):
    def result(self) -> Any:
        """Waits for the bytes, or a writable view of them that nobody else has."""


class Fetcher(Protocol):
    """One open file."""

    size: int
    share: int  # About how many of its bytes may be in memory at a time.
    is_cached: bool  # A read costs only the copy, and is made only once its result is wanted.

    def request(self, start: int, stop: int) -> Pending:
        """Starts to read. The bytes count against the memory limit while what this gives lives."""

    def empty(self, size: int) -> Any:
        """An array of so many bytes, in memory that is used again."""


def read(file: Fetcher, start: int, stop: int) -> bytes:
    return bytes(file.request(start, stop).result())


def merged(ranges: Iterable[Range]) -> list[Range]:
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and start - result[-1][1] <= _LARGEST_GAP:
            result[-1] = result[-1][0], max(result[-1][1], stop)
        else:
            result.append((start, stop))
    return result


def size_of(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def joined(file: Fetcher, pieces: list[Any]) -> Any:
    """A writable array of their bytes. Unlike `bytes.join`, this frees the GIL while it copies."""
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces or [b""]]
    return np.concatenate(arrays, out=file.empty(sum(map(len, arrays))))


def _beyond(offset: int) -> FormatError:
    return FormatError(f"there should be data at offset {offset}: the file is damaged or cut short")


class Pieces:
    """Some ranges, which are all requested at once."""

    def __init__(self, file: Fetcher, ranges: Iterable[Range]) -> None:
        self._futures = {(start, stop): file.request(start, stop) for start, stop in ranges}

    def read(self, start: int, stop: int) -> memoryview:
        for (first, end), future in self._futures.items():
            if first <= start and stop <= end:
                view = memoryview(future.result())[start - first : stop - first]
                if len(view) == stop - start:
                    return view
        raise _beyond(start)


def ahead(
    file: Fetcher, parts: Iterable[T], ranges_of: Callable[[T], list[Range]]
) -> Iterator[tuple[T, Pieces]]:
    """Each part with its ranges, while those of the next few are on their way."""
    started: deque[tuple[T, Pieces]] = deque()
    sizes: deque[int] = deque()
    for part in parts:
        size = size_of(ranges := ranges_of(part))
        while started and (len(started) > _PARTS_AHEAD or sum(sizes) + size > file.share):
            sizes.popleft()
            yield started.popleft()
        started.append((part, Pieces(file, ranges)))
        sizes.append(size)
    while started:
        yield started.popleft()


class Sequential:
    """A long range in blocks. The longer that it is read in order, the further it reads ahead."""

    def __init__(self, file: Fetcher, start: int, stop: int, block: int, share: int) -> None:
        self._file, self._start, self._block = file, start, block
        self._stop = min(stop, file.size)
        self._most_ahead = max(1, min(_BLOCKS_AHEAD, share // block - 2))
        self._futures: dict[int, Pending] = {}
        self._latest, self._ahead = 0, 0

    def read(self, start: int, stop: int) -> Any:
        views = self.views(start, stop)
        return views[0] if len(views) == 1 else memoryview(joined(self._file, views))

    def views(self, start: int, stop: int) -> list[memoryview]:
        """The range in the pieces that it came in."""
        if not self._start <= start <= stop <= self._stop:
            raise _beyond(start)
        if self._file.is_cached and stop - start > self._block:  # Blocks would have to be joined.
            return [Pieces(self._file, [(start, stop)]).read(start, stop)]
        views = []
        while start < stop:
            number, offset = divmod(start - self._start, self._block)
            data = self._reach(number, (stop - 1 - self._start) // self._block)
            if offset >= len(data):
                raise _beyond(start)
            views.append(memoryview(data)[offset : offset + stop - start])
            start += len(views[-1])
        return views

    def _reach(self, number: int, last_needed: int) -> Any:
        if number != self._latest or not self._futures:
            in_order = 0 < number - self._latest <= 1 + self._ahead
            self._ahead = min(self._most_ahead, 2 * self._ahead + 1) if in_order else 0
            self._latest = number
            last = max(number + self._ahead, min(last_needed, number + _BLOCKS_AHEAD))
            # Those nearby stay, since a reader may look ahead and then go back.
            near = range(number - 1, number + _BLOCKS_AHEAD + 1)
            kept = {n: future for n, future in self._futures.items() if n in near}
            for n in range(number, last + 1):
                start = self._start + n * self._block
                if n not in kept and start < self._stop:
                    kept[n] = self._file.request(start, min(start + self._block, self._stop))
            self._futures = kept
        return self._futures[number].result()


class AsFile(io.RawIOBase):
    """For a library that wants a file. `read_range` may be replaced between reads."""

    def __init__(self, size: int, read_range: Callable[[int, int], Any]) -> None:
        self.read_range = read_range
        self._size, self._at = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1, /) -> Any:
        data = self.read_range(self._at, self._at + size)
        self._at += size
        return data


class InTurn(io.RawIOBase):
    """Pieces as one file. A read that lies within one of them copies nothing."""

    def __init__(self, file: Fetcher, pieces: list[Any]) -> None:
        self._file, self._pieces = file, deque(memoryview(piece) for piece in pieces)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> Any:
        views = []
        while size and self._pieces:
            piece = self._pieces.popleft()
            views.append(piece[:size])
            if size < len(piece):
                self._pieces.appendleft(piece[size:])
            size -= len(views[-1])
        return views[0] if len(views) == 1 else joined(self._file, views).data
