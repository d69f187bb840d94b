"""The tickets of a caller who reads many outputs.

They form a tree: `flat_map` gives a part a branch for each output. Later stages finish the parts in
any order, and the reader walks the tree, so it gets them in the order in which they were made.
"""

from __future__ import annotations

import contextvars
import enum
from collections import deque
from collections.abc import Callable
from typing import Any, Final

from asyncpipe.calls.tickets import Skipped
from asyncpipe.core.scope import Signal
from asyncpipe.serving.skipping import was_skipped
from asyncpipe.serving.tickets import ServedTicket, Terms, for_caller

_BYTES_AHEAD = 8 << 20


class End(enum.Enum):
    """The type of `END`."""

    END = "END"

    def __repr__(self) -> str:
        return "END"


END: Final = End.END
"""In a row of a batched stream, it ends that caller's stream while the others go on."""

NOTHING: Final = object()


def is_end(row: Any) -> bool:
    """Whether the row is `END`, or has it as a field."""
    if isinstance(row, dict | tuple):
        return any(field is END for field in (row.values() if isinstance(row, dict) else row))
    return row is END


class Part(ServedTicket):
    """Ends with a result, an error or nothing, after the outputs that it has branched into."""

    __slots__ = (
        "_reader", "ahead", "error", "history", "is_done", "on_change", "outputs", "result",
    )  # fmt: skip

    def __init__(self, reader: Reader, variables: contextvars.Context) -> None:
        ServedTicket.__init__(self, reader.terms, variables)
        self._reader = reader
        self.result: Any = NOTHING
        self.error: BaseException | None = None
        self.is_done = False
        self.outputs: deque[Part] | None = None  # Those that the reader has not got to.
        self.ahead = 1  # How many of them there may be.
        self.on_change: Callable[[], None] | None = None  # It has room again, or is abandoned.
        self.history: Any = None  # For the batches that it streams in.

    @property
    def abandoned(self) -> bool:
        return self.is_done or self._reader.is_closed

    @property
    def has_room(self) -> bool:
        return self.outputs is None or len(self.outputs) < self.ahead

    def branch(self, variables: contextvars.Context, most_ahead: int, weight: int) -> Part:
        """The ticket of its next output, which weighs so many bytes."""
        part = Part(self._reader, variables)
        part.started, part.was_batched = self.started, self.was_batched
        if self.outputs is None:
            self.outputs = deque()
        self.outputs.append(part)
        self.ahead = max(1, min(most_ahead, _BYTES_AHEAD // (weight + 1)))
        return part

    def deliver(self, result: Any) -> None:
        if not self.abandoned:
            self.result, self.is_done, self.history = result, True, None
            self._reader.arrived.wake()

    def take(self) -> Any:
        """The result, which an idle stage that keeps the ticket should not keep alive."""
        result, self.result = self.result, NOTHING
        return result

    def finish(self) -> None:
        self.deliver(NOTHING)

    def fail(self, error: BaseException) -> None:
        is_left_out = type(error) is Skipped or was_skipped(error)
        if not self.abandoned and (self is self._reader.root or not is_left_out):
            self.error = for_caller(error)
        self.finish()


class Reader:
    """The caller's end of a stream."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.arrived = Signal()
        self.is_closed = False
        self.is_waiting = False
        self.has_read = True  # Since the service last looked.
        self.root: Part | None = Part(self, contextvars.copy_context())
        self._path = [self.root]  # From the root to the part that is due.
        self._error: BaseException | None = None

    async def next(self) -> Part | None:
        """The next part that has a result; None at the end."""
        self.has_read = True
        while (part := self._next_ready()) is None and self._path:
            if self._error is not None:
                raise self._error
            self.is_waiting = True
            try:
                await self.arrived.wait()
            finally:
                self.is_waiting, self.has_read = False, True
        if part is not None and part.error is not None:
            raise part.error
        return part

    def _next_ready(self) -> Part | None:
        path = self._path
        while path:
            part = path[-1]
            if part.outputs:
                path.append(part.outputs.popleft())
                # At half, so that the function makes several outputs for each time it is woken.
                if part.on_change is not None and len(part.outputs) <= part.ahead // 2:
                    part.on_change()
            elif not part.is_done:
                break
            elif path.pop().result is not NOTHING or part.error is not None:
                return part
        return None

    def fail(self, error: BaseException) -> None:
        """End the work. What is ready can still be read, and the error comes after it."""
        if not self.is_closed:
            self._error = error
            self._end_work()

    def close(self) -> None:
        for part in self._end_work():
            part.outputs, part.result, part.error, part.history = None, NOTHING, None, None
        self._path, self.root, self._error = [], None, None

    def _end_work(self) -> list[Part]:
        """Gives all the parts that have not been read."""
        self.is_closed = True
        self.arrived.wake()
        parts = self._path.copy()
        for part in parts:  # The list grows while it is walked.
            parts += part.outputs or ()
            if part.on_change is not None:
                part.on_change()
        return parts
