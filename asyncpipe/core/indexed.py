"""Sources that can give any element at once, so that reordering and skipping are arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asyncpipe.calls.iterating import IteratorThread, elements
from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, StateError
from asyncpipe.core.faults import locate
from asyncpipe.core.meter import Meter
from asyncpipe.core.node import Node
from asyncpipe.core.pace import MOST_BYTES, Pace
from asyncpipe.core.scope import is_our_cancel

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Indices = NDArray[np.int64]

_LONGEST = 1 << 62
_BLOCK = 1024


def _same(positions: Indices) -> Indices:
    return positions


class View(NamedTuple):
    """An indexed stage in one pass: `take(locate(positions))` gives its elements.

    A checkpoint must match `tag`. If `take` is `slow` it runs on a thread, and may be lazy.
    """

    length: int
    take: Callable[[Indices], Iterable[Any]]
    tag: State = None
    locate: Callable[[Indices], Indices] = _same
    element_bytes: int = 1
    slow: bool = False

    def through(self, length: int, move: Callable[[Indices], Indices]) -> View:
        """The view whose position p is this one's `move(p)`."""
        return self._replace(length=length, locate=lambda positions: self.locate(move(positions)))

    def indices(self, start: int, count: int) -> Indices:
        return self.locate(np.arange(start, min(start + count, self.length), dtype=np.int64))

    def resume(self, state: State) -> int:
        """The position that `state`, which is `[position, tag]`, stands for."""
        position, tag = state or (0, self.tag)
        if tag != self.tag:
            raise StateError(
                "cannot resume: the source's files or length have changed since the state was "
                "saved. Restore them, or start the epoch again with iterate(epoch=state['epoch'])"
            )
        return int(position)

    def after(self, start: int, step: int = 1) -> Callable[[int], State]:
        return partial(_position, start, step, self.length, self.tag)


def _position(start: int, step: int, length: int, tag: State, index: int) -> State:
    return [min(start + (index + 1) * step, length), tag]


class Indexed(Node):
    """A source, or a stage that stays indexed if its input is and otherwise runs as `stream`."""

    indexed = True
    # Given `allocate`, a function from a source's indices to what the default collate would make.
    gatherer: Callable[[Callable[..., Any]], Callable[[Indices], Any]] | None = None
    element_bytes = 1
    on_disk = False

    def __init__(self, *inputs: Node, **settings: Any) -> None:
        super().__init__(*inputs, **settings)
        if inputs:
            self.indexed = self.indexed and self.source.indexed
        if inputs and self.indexed and isinstance(self.source, Indexed):
            self.gatherer, self.element_bytes = self.source.gatherer, self.source.element_bytes
            self.on_disk = self.source.on_disk

    async def view(self, context: Context) -> View:
        raise NotImplementedError

    async def source_view(self, context: Context) -> View:
        assert isinstance(self.source, Indexed)
        return await self.source.view(context)

    def stream(self, context: Context, state: State) -> Stream:
        raise NotImplementedError

    def run(self, context: Context, state: State) -> Stream:
        return self._read(context, state) if self.indexed else self.stream(context, state)

    def meters(self, own: Meter) -> list[Meter]:
        """The meters of the stages upstream, which never open but still belong in the report."""
        if not self.inputs:
            return []
        assert isinstance(self.source, Indexed)
        meter = own.child(0, self.source.name, self.source.kind)
        return [meter, *self.source.meters(meter)]

    async def _read(self, context: Context, state: State) -> Stream:
        view = await self.view(context)
        position, upstream = view.resume(state), self.meters(context.meter)
        if view.slow:
            generator = elements(_each(view, position), 0, context.stop)
            lists = IteratorThread(context).read(generator, on_demand=self.traits.on_demand)
        else:
            lists = _paced(view, position, context, on_demand=self.traits.on_demand)
        try:
            async with aclosing(lists):
                async for items in lists:
                    for meter in upstream:
                        meter.elements += len(items)
                    yield Chunk(items, view.after(position))
                    position += len(items)
                    del items
        except BaseException as error:
            if is_our_cancel(error):
                raise
            raise locate(error, context, f"at element {position}")  # noqa: B904


async def _paced(view: View, position: int, context: Context, *, on_demand: bool) -> Any:
    pace = Pace(context.meter)
    while position < view.length and not context.stop.requested:
        count = 1 if on_demand else pace.next_size(view.element_bytes)
        items = view.take(view.indices(position, count))
        yield items if isinstance(items, list) else list(items)
        position += count


def _each(view: View, position: int) -> Generator[Any, None, None]:
    count = max(1, min(_BLOCK, MOST_BYTES // view.element_bytes))
    for start in range(position, view.length, count):
        yield from view.take(view.indices(start, count))


class Range(Indexed):
    kind = "range"

    def __init__(self, numbers: range) -> None:
        super().__init__(start=numbers.start, stop=numbers.stop, step=numbers.step)
        if numbers[_LONGEST:]:
            raise ArgumentError("a range can have at most 2**62 elements")
        self._numbers = numbers
        self.length = len(numbers)
        self._fits = max(abs(numbers.start), abs(numbers.stop), abs(numbers.step)) <= _LONGEST

    async def view(self, context: Context) -> View:
        return View(len(self._numbers), self._take)

    def _take(self, indices: Indices) -> list[int]:
        if not self._fits:
            return _pick(self._numbers, indices)
        values: list[int] = (indices * self._numbers.step + self._numbers.start).tolist()
        return values


class FromSequence(Indexed):
    kind = "from_iterable"

    def __init__(self, data: Sequence[Any], read_ahead: bool | None) -> None:
        super().__init__()
        self._data = data
        self.content = (data,)
        self.length = len(data)
        self.declare(on_demand=read_ahead is False)

    async def view(self, context: Context) -> View:
        data = self._data
        if type(data) in (list, tuple, range, str, bytes, np.ndarray):
            return View(len(data), partial(_pick, data), len(data))
        # Any other __getitem__ is the user's code, and may read files.
        return View(len(data), partial(_pick_lazily, data), len(data), slow=True)


def _pick(data: Sequence[Any], indices: Indices) -> list[Any]:
    return [data[index] for index in indices.tolist()]


def _pick_lazily(data: Sequence[Any], indices: Indices) -> Iterable[Any]:
    return (data[index] for index in indices.tolist())
