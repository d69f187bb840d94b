"""What stages pass to each other: a block of elements that knows its position.

`after(i)` is the stage's state just past `items[i]`: plain JSON, the same wherever the chunk
boundaries fall. A stage names its fields in a NamedTuple, which is stored as a list.
It is called only when a state is asked for, perhaps much later and
in another process, so it is pure, holds no elements, and is built with `functools.partial` from
module-level functions, which bind their values at once and can be pickled.
"""

import contextvars
from bisect import bisect_right
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn, Protocol

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import StateError

State = Any
After = Callable[[int], State]

_REFUSED = "this run cannot be resumed exactly: "
# Of the rows that are made at once, so that they are used while still in the CPU's cache.
_MOST_ROWS, _MOST_OBJECTS, _MOST_BYTES = 1024, 1 << 14, 1 << 20
_LARGEST_JOINED = 1 << 18


class Ticket(Protocol):
    """Stands for the callers of a service who wait for one element."""

    worked_on: bool  # A function of the user's has run on the element as it is now grouped.
    variables: contextvars.Context  # In which the user's functions are called for it.
    started: float  # The `perf_counter()` of the first such call, or 0.

    @property
    def abandoned(self) -> bool:
        """Whether work on the element would be wasted."""

    @property
    def late(self) -> bool:
        """Whether over half of the time to its deadline has passed."""

    def fail(self, error: BaseException) -> None:
        """The element will not arrive, for this reason."""


class Chunk(NamedTuple):
    """Never empty. Receivers may keep `items` but not change it."""

    items: Block
    after: After
    tickets: list[Any] | None = None

    @property
    def rows(self) -> list[Any]:
        return blocks.rows(self.items)

    def cut(self, start: int, stop: int | None = None, step: int = 1) -> "Chunk":
        part = slice(start, stop, step)
        after = self.after if (start, step) == (0, 1) else partial(spaced, self.after, start, step)
        return Chunk(self.items[part], after, self.tickets and self.tickets[part])


Stream = AsyncGenerator[Chunk, None]


def in_rows(chunk: Chunk) -> Iterator[Chunk]:
    """A chunk of columns as chunks of lists."""
    block, count = chunk.items, len(chunk.items)
    fitting = min(
        _MOST_ROWS, _MOST_OBJECTS // block.width, _MOST_BYTES * count // (block.nbytes + 1)
    )
    step = max(1, fitting)
    for start in range(0, count, step):
        items, after, tickets = chunk if step >= count else chunk.cut(start, start + step)
        yield Chunk(items.rows(), after, tickets)


def stays_apart(block: Block) -> bool:
    """Whether joining it to others would cost more, in copying, than one more chunk does."""
    return type(block) is not list and block.nbytes > _LARGEST_JOINED


def join(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    items = blocks.concat([chunk.items for chunk in chunks])
    tickets = [ticket for chunk in chunks for ticket in chunk.tickets or ()]
    starts = list(accumulate([len(chunk.items) for chunk in chunks[:-1]], initial=0))
    return Chunk(items, partial(_joined, starts, [c.after for c in chunks]), tickets or None)


def _joined(starts: list[int], afters: list[After], index: int) -> State:
    part = bisect_right(starts, index) - 1
    return afters[part](index - starts[part])


def spaced(after: After, start: int, step: int, index: int) -> State:
    """For outputs that stand at evenly spaced inputs."""
    return after(start + index * step)


def counted(before: int, index: int) -> State:
    """For a stage whose whole state is how many elements it has given."""
    return before + index + 1


def numbered(before: int, after: After, index: int) -> State:
    """`[count, upstream]`, for a stage that counts what passes through."""
    return [before + index + 1, after(index)]


def tagged(tag: State, after: After, index: int) -> State:
    """`[tag, upstream]`, for a stage whose own part is constant over a chunk."""
    return [tag, after(index)]


def constant(state: State, index: int) -> State:
    return state


def refused(reason: str, index: int) -> NoReturn:
    """For a position from which no run could continue exactly."""
    raise StateError(_REFUSED + reason.removeprefix(_REFUSED))


NO_STATE: After = partial(refused, "a live source has no position")
