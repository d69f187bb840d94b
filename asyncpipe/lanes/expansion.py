"""The thread's part of `flat_map`: its function over many inputs, and their plain lanes."""

import inspect
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncIterable, Callable, Generator, Iterable
from types import GeneratorType
from typing import Any, NamedTuple

from asyncpipe.calls.iterables import traits_of
from asyncpipe.calls.iterators import is_container
from asyncpipe.calls.job import Failure
from asyncpipe.core.chunk import After, State
from asyncpipe.core.context import Context
from asyncpipe.core.history import Finished
from asyncpipe.core.replay import around
from asyncpipe.core.stopping import Stop
from asyncpipe.core.tree import table_problem
from asyncpipe.elements.reuse import WATCHED_CALLS, Guard
from asyncpipe.lanes.opening import Whole, admit, is_in_memory, not_a_lane, read_if_small


class FlatState(NamedTuple):
    bookmark: State = None  # Around the current input.
    lane: State = None


class Positions:
    """Where the outputs of consecutive inputs stand. It only grows, and holds no elements."""

    def __init__(self, at: After, first: int, finished: Finished) -> None:
        self.at, self.first = at, first
        self.starts: list[int] = []  # How many outputs came before those of each input.
        self.afters: dict[int, After] = {}  # Of the lanes whose state is more than a count.
        self._changes, self._finished = [0], [finished]  # What is finished, from which lane on.

    @property
    def newest(self) -> int:
        """The position of the last input that was begun."""
        return self.first + max(0, len(self.starts) - 1)

    @property
    def finished(self) -> Finished:
        return self._finished[-1]

    def finish(self, after: After, index: int) -> None:
        self._finished.append(self.finished.including(after, index))
        self._changes.append(len(self.starts))

    def state(self, given: int, index: int) -> State:
        lane = bisect_right(self.starts, given + index) - 1
        return self._marked(lane, self.afters.get(lane), given + index - self.starts[lane])

    def in_newest(self, lane: int, after: After, index: int) -> State:
        return self._marked(lane, after, index)

    def _marked(self, lane: int, after: After | None, index: int) -> State:
        state = FlatState(around(self.at, self.first + lane), after(index) if after else index + 1)
        return self._finished[bisect_right(self._changes, lane) - 1].noted(state)


class Expansion:
    """Gives the elements of one lane after another, and halts at one that it leaves to the loop."""

    def __init__(self, context: Context, fn: Callable[[Any], Any], positions: Positions) -> None:
        self._context, self._fn, self._positions = context, fn, positions
        self._guard = context.learned(Guard)  # Of what the function returns.
        self._ahead: deque[Any] = deque()  # Lanes that were made early.
        self.left_over: list[Any] = []

    def elements(
        self, items: list[Any], stop: Stop, *, is_resumed: bool, guard: Guard | None
    ) -> Generator[Any, None, None]:
        """`guard` watches the elements. Without one, an iterator is left to the loop."""
        fn, results, positions, count = self._fn, self._guard, self._positions, 0
        starts = positions.starts
        ahead, at_once = self._ahead, 1 if is_resumed else WATCHED_CALLS + 1
        for index, item in enumerate(items):
            if stop.requested:
                stop.check()
            starts.append(count)
            if results.checks_all or ahead:
                lane = self._guarded_lane(items[index : index + at_once])
            else:
                lane = fn(item)
            if not is_resumed and (type(lane) is list or is_in_memory(lane)):
                count += len(lane)
                yield from lane
                continue
            if type(lane) is not GeneratorType and not is_resumed:
                lane = self._prepared(lane)
            if is_resumed or _needs_loop(lane) or not (guard or is_container(lane)):
                self.left_over.append(lane)
                return
            if guard is not None and guard.checks_all:
                guard.start_over()
            try:
                for element in lane:
                    count += 1
                    yield element
            finally:
                if type(lane) is GeneratorType:
                    lane.close()

    def _guarded_lane(self, items: list[Any]) -> Any:
        """The lane of the first item. Calls for the next ones show if it needs to be a copy."""
        ahead, guard = self._ahead, self._guard
        if not ahead:
            lanes = [self._guarded_call(items[0])]
            for item in items[1:]:
                if not guard.is_undecided or type(lanes[-1]) is not list:
                    break
                try:
                    lanes.append(self._guarded_call(item))
                except Exception as error:
                    lanes.append(Failure(error))
            guard.settle(lanes, "copy arrays")
            ahead += lanes
        if type(lane := ahead.popleft()) is Failure:
            raise lane.error
        return lane

    def _guarded_call(self, item: Any) -> Any:
        self._guard.before_call()
        box = [self._fn(item)]
        if type(box[0]) is list:  # Only its elements are kept, so the list itself may be reused.
            box[0] = box[0].copy()
        return self._guard.after_call(box, item)

    def _prepared(self, lane: Any) -> Any:
        """A small file as its records. Notes the state of a lane if that is more than a count."""
        context, positions = self._context, self._positions
        after: After | None
        if type(lane := read_if_small(lane, context)) is Whole:
            chunk = lane.opened(context)
            lane, after = chunk.rows, chunk.after
        elif not isinstance(lane, set | frozenset) or not (
            after := admit(context, traits_of(lane))
        ):
            return lane
        positions.afters[len(positions.starts) - 1] = after
        if context.lineage.replayed and len(lane):
            positions.finish(after, len(lane) - 1)
        return lane


def _needs_loop(lane: Any) -> bool:
    if type(lane) is GeneratorType:
        return False
    if isinstance(lane, AsyncIterable) or inspect.isawaitable(lane):
        return True
    if not isinstance(lane, Iterable) or table_problem(lane):
        raise not_a_lane(lane)
    return False


def is_iterator_lane(lane: Any) -> bool:
    """Whether it is read on the thread, and may be live."""
    return not (is_container(lane) or _needs_loop(lane))
