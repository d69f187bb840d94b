"""The last stage of a pipeline that is written. Its elements are whole parts.

The state just past a part is the input's state just past its last row, so whoever iterates the run
can commit the two together, while the next part is being filled.
"""

import asyncio
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, Stream, constant, spaced
from asyncpipe.core.context import Context
from asyncpipe.core.errors import StateError
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node, Passing
from asyncpipe.core.scope import Signal
from asyncpipe.core.stopping import Stopped
from asyncpipe.core.traits import Needs
from asyncpipe.writing.filling import Filler
from asyncpipe.writing.identity import files_of, hash_of_files

_MOST_CHUNKS_TO_AN_ERROR = 16
_SMALL_BYTES = 1 << 20


class End(NamedTuple):
    """The last element, if the input was read to its end."""

    inputs: str | None


class Deadline:
    """Set on the loop: when a run that is stopping gives up on the calls still in progress."""

    def __init__(self) -> None:
        self.time = float("inf")
        self.changed = Signal()

    def set_in(self, seconds: float) -> None:
        self.time = min(self.time, monotonic() + seconds)
        self.changed.wake()


class Parts(Passing):
    kind = "write"

    def __init__(
        self, source: Node, filler: Filler, max_seconds: float | None, *, columns: bool
    ) -> None:
        super().__init__(source)
        self.length = None
        self.deadline = Deadline()
        self._filler, self._columns = filler, columns
        self._max_seconds = max_seconds or float("inf")
        self.declare_buffer()
        self.declare(makes_calls=True)  # So the engine does not drop a part at stop().

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs(buffered=True, last=True, columns=self._columns, unseen=self._columns)

    async def run(self, context: Context, state: State) -> Stream:
        files, inputs = [], None
        with suppress(OSError):  # A missing file is its reader's to report, or to skip.
            files = await files_of(context, self.source)

        async def look_at_inputs() -> None:
            """Beside the run, so that a slow server does not hold up its start."""
            nonlocal inputs
            with suppress(Exception, Stopped):  # The reader meets the same error.
                inputs = await hash_of_files(context, files)

        looking = context.spawn(look_at_inputs())
        stream = context.open_ahead(self.source, state)
        buffer = Buffer(context, stream, arrived=self.deadline.changed)
        # Always the same thread, since the allocators keep freed memory for each one.
        thread = ThreadPoolExecutor(1, "asyncpipe-writer")
        context.scope.defer(partial(thread.shutdown, wait=False))
        on_thread: Any = partial(asyncio.get_running_loop().run_in_executor, thread)
        filler, after = self._filler, partial(constant, state)
        due = None  # When the open part must end, if one is open.
        are_small = True  # Small chunks are joined, since each costs a hop to a thread.
        refusal: BaseException | None = None
        error: BaseException | None = None
        tickets: list[Any] = []  # Of the open part's rows, so that `on_done` follows its commit.

        async def finished() -> Chunk:
            own = tickets.copy()
            tickets.clear()
            return Chunk([await on_thread(filler.finish)], after, [own])

        while not (error or refusal):
            is_ready = await self._wait(buffer, due)
            if due is not None and monotonic() >= due:
                yield await finished()
                due = None
                continue
            try:
                if not is_ready:
                    raise Stopped
                if (chunk := buffer.take(everything=are_small)) is None:
                    break
            except (Exception, Stopped) as raised:
                error = raised
                break
            usable, refusal = self._usable(chunk)
            done, are_small = 0, weigh_all(chunk.items) < _SMALL_BYTES
            while done < usable and not error:
                began = monotonic()
                if count := await on_thread(filler.add, chunk.items[done:usable]):
                    tickets += (chunk.tickets or [])[done : done + count]
                    done += count
                    after = partial(spaced, chunk.after, done - 1, 1)
                    due = began + self._max_seconds if due is None else due
                if filler.is_full:
                    yield await finished()
                    due = None
                error = filler.misfit
            del chunk
        # What came before an error or a stop has been paid for, so it is kept.
        if due is not None:
            yield await finished()
        if error is not None:
            raise error
        if refusal is not None:
            raise await _cause(context, buffer, refusal)
        await looking
        yield Chunk([End(inputs)], after, [[]])

    async def _wait(self, buffer: Buffer, due: float | None) -> bool:
        """Until there is input, or a part is due, or the deadline has passed."""
        while not buffer.ready:
            left = min(self.deadline.time, due or float("inf")) - monotonic()
            if left <= 0:
                return False
            buffer.missed()
            await buffer.arrived.wait(None if left == float("inf") else left)
        return True

    def _usable(self, chunk: Chunk) -> tuple[int, StateError | None]:
        """How many rows a part may end with, and why not with the next.

        A batch that was cut short, for one, has no state. Its rows would come again after a
        resume, so they are left for then.
        """
        count = len(chunk.items)
        if self.traits.unresumable or (refusal := _refusal(chunk.after, count - 1)) is None:
            return count, None
        usable = bisect_left(range(count), True, key=lambda at: bool(_refusal(chunk.after, at)))
        return usable, refusal


def _refusal(after: After, index: int) -> StateError | None:
    try:
        after(index)
    except StateError as refusal:
        return refusal
    return None


async def _cause(context: Context, buffer: Buffer, refusal: BaseException) -> BaseException:
    """Raises the stop or the error that spoiled the positions, which follows right behind them."""
    context.stop.check()
    for _ in range(_MOST_CHUNKS_TO_AN_ERROR):
        if await buffer.get() is None:
            break
    return refusal
