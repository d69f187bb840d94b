"""A large object over several connections, once one has proved to be what holds the reader up."""

import asyncio
from collections import deque
from time import perf_counter

from asyncpipe.core.context import Context
from asyncpipe.core.memory import Hold
from asyncpipe.core.scope import Scope, Signal
from asyncpipe.storage.download import Download, RangeReader

PART = 4 << 20
_MOST_PARTS = 8  # For one file.
_PATIENCE = 0.01  # Seconds of waiting for the first connection before it is judged.
_FAST = 400e6  # Bytes a second past which the loop, not the connection, sets the pace.


def is_worth_splitting(download: Download, reader: RangeReader) -> bool:
    end = reader.size if reader.stop is None else reader.stop
    return download.ranged and end is not None and end - reader.position > 2 * PART


class _Part:
    """A range that a task reads ahead. What the task fails to get is read when it is due.

    So a server that allows only one connection, or refuses ranges after all, still works.
    """

    def __init__(self, download: Download, start: int, stop: int) -> None:
        self.stop = stop
        self.failed = False
        self._download = download
        self._reader = RangeReader(download, start, stop)
        self._blocks: deque[bytes] = deque()
        self._arrived = Signal()
        self._ended = False

    async def fill(self) -> None:
        download, reader = self._download, self._reader
        reader.retries = 0
        try:
            try:
                await reader.open()
                while download.ranged and (block := await reader.read()):
                    self._blocks.append(block)
                    self._arrived.wake()
            finally:
                await reader.aclose()
        except Exception:
            download.meter.retries += 1
        self.failed = reader.position != reader.stop
        self._reader = RangeReader(download, reader.position, reader.stop)
        self._ended = True
        self._arrived.wake()

    async def read(self) -> bytes:
        while not self._blocks and not self._ended:
            await self._arrived.wait()
        return self._blocks.popleft() if self._blocks else await self._reader.read()

    async def aclose(self) -> None:
        await self._reader.aclose()


class Ranges:
    """Gives what `reader` would give. Parts are read ahead only while memory is plentiful."""

    def __init__(self, context: Context, download: Download, reader: RangeReader) -> None:
        self.version = reader.version
        self.size = reader.size
        self._download = download
        self._stop = reader.stop or reader.size or 0
        self._head: RangeReader | _Part = reader
        self._ahead: deque[_Part] = deque()
        self._claimed = self._stop  # Where the head and the parts ahead end.
        self._width = min(download.file.storage.parallel_ranges, _MOST_PARTS)
        self._budget = context.shared.budget
        self._hold = Hold(self._budget, context.meter)
        self._scope = Scope()
        self._began = perf_counter()
        self._waited = 0.0
        self._received = self._connections = 0
        self._starved = False

    async def read(self) -> bytes:
        asked = perf_counter()
        self._absorb_failures()
        while not (block := await self._head.read()):
            await self._head.aclose()
            if isinstance(self._head, _Part):
                self._retire(self._head)
            if self._ahead:
                self._head = self._ahead.popleft()
            else:
                self._head = RangeReader(self._download, self._claimed, self._stop)
                if self._claimed == self._stop:
                    return b""
                self._claimed = self._stop
        if not self._starved:
            self._judge(asked, len(block))
        if self._starved:
            self._extend()
        return block

    def _absorb_failures(self) -> None:
        """Keep a working connection if new ones are refused, as when a signed URL has expired."""
        head, ahead = self._head, self._ahead
        while (
            ahead
            and ahead[0].failed
            and isinstance(head, RangeReader)
            and head.position != head.stop
        ):
            self._retire(part := ahead.popleft())
            head.stop = part.stop
            if not ahead:
                head.stop = self._claimed = self._stop

    def _retire(self, part: _Part) -> None:
        self._hold.set(self._hold.size - PART)
        if part.failed:
            self._width //= 2

    def _judge(self, asked: float, received: int) -> None:
        now = perf_counter()
        self._waited += now - asked
        self._received += received
        if self._waited > _PATIENCE:
            mostly_waiting = 2 * self._waited > now - self._began
            self._starved = mostly_waiting and self._received < _FAST * self._waited
            self._began, self._waited, self._received = now, 0.0, 0

    def _extend(self) -> None:
        download, head, session = self._download, self._head, self._download.session
        while (
            max(self._connections, len(self._ahead)) < self._width
            and session.extra_connections < download.file.storage.parallel_ranges
            and self._budget.used + PART <= self._budget.limit // 2
            and download.ranged
            and session.quota.try_keep()
        ):
            if (
                isinstance(head, RangeReader)
                and not self._ahead
                and head.position + PART < self._stop
            ):
                self._claimed = head.stop = head.position + PART
            if self._claimed == self._stop:
                session.quota.release()
                return
            start, self._claimed = self._claimed, min(self._claimed + PART, self._stop)
            self._ahead.append(part := _Part(download, start, self._claimed))
            self._hold.set(self._hold.size + PART)
            session.extra_connections += 1
            self._connections += 1
            self._scope.spawn(part.fill()).add_done_callback(self._disconnected)

    def _disconnected(self, _: asyncio.Task[None]) -> None:
        self._download.session.extra_connections -= 1
        self._download.session.quota.release()
        self._connections -= 1

    async def aclose(self) -> None:
        self._ahead.clear()
        self._hold.set(0)
        self._scope.defer(self._head.aclose)
        await self._scope.close()
