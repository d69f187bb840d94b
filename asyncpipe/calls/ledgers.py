"""The position of a stream of calls: which of its inputs have been delivered."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from asyncpipe.core import handover
from asyncpipe.core.chunk import After, Chunk, State, spaced
from asyncpipe.core.context import Context, Input
from asyncpipe.core.handover import Change
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import scramble
from asyncpipe.core.replay import Replay, bookmark
from asyncpipe.core.spans import Mark, Span, Spans, Trail, spans
from asyncpipe.core.split import Places

Runs = list[tuple[int, int]]

_LONGEST_REPLAY = 1 << 17


class Ledger(Protocol):
    spans: Spans
    place: Places | None  # If the input is one worker's part: where its elements really stand.
    checked_at: int  # No call may start before the input has been read this far.

    @property
    def full(self) -> bool:
        """Whether no more should be read until some has been delivered."""

    def admit(self, span: Span) -> Runs:
        """Which of the span's inputs are still to be done."""

    def deliver(self, runs: Runs, kept: Sequence[int]) -> After:
        """The inputs in `runs` are done, and those at `kept` give one output each."""


class _InOrderState(NamedTuple):
    done: int = 0
    upstream: State = None
    dropped: int = 0  # A hash of their positions, so that a replay notices if others are dropped.


def hand_over_in_order(states: list[State], convert: Callable[[list[State]], State]) -> State:
    """For a state that is an `InOrder`'s. Its count goes on, so that no random draw comes twice."""
    done = max([_InOrderState(*each).done for each in handover.started(states)], default=0)
    return _InOrderState(done, convert(handover.parts_of(states, input_state)))


def hand_over_calls(source: Node, states: list[State], change: Change) -> State:
    """The same, where the calls are on the elements of `source`."""
    return hand_over_in_order(states, lambda inputs: handover.convert(source, inputs, change))


def input_state(state: State) -> State:
    return _InOrderState(*state).upstream


class InOrder:
    checked_at = 0
    full = False

    def __init__(self, context: Context, source: Input, state: State, *, bare: bool) -> None:
        self._bare = bare  # The state is upstream's alone.
        saved = _InOrderState(upstream=state) if bare else _InOrderState(*state or ())
        self.done, self._hash = saved.done, saved.dropped
        self._hashing = context.lineage.replayed
        self.place = context.lineage.split.places(self.done) if context.lineage.split else None
        self._trail = Trail()
        self.chunks = source(context, saved.upstream)
        self.spans = spans(self.chunks, saved.done, saved.upstream)

    def span_of(self, chunk: Chunk) -> Span:
        """For a reader of `chunks` that has delivered all the earlier ones."""
        at = partial(spaced, chunk.after, -1 - self.done, 1)
        return Span(chunk.items, chunk.tickets, self.done, self.done + len(chunk.items), at)

    def after_one(self, after: After) -> After:
        """What `deliver` would have given for the last of those, if it had one element."""
        return after if self._bare else partial(_one_in_order, self.done, after, self._hash)

    def admit(self, span: Span) -> Runs:
        self._trail.add(span)
        return [(span.start, span.stop)]

    def deliver(self, runs: Runs, kept: Sequence[int]) -> After:
        start, self.done = self.done, runs[-1][1]
        at, before = self._trail.since(start), self._hash
        if self._bare:
            return partial(spaced, at, start + 1, 1)
        if self._hashing and len(kept) < self.done - start:
            self._hash = _with_dropped(before, start, self.done, kept)
        after = partial(_in_order, at, start, kept, before, self._hashing)
        return partial(_in_the_whole, self.place, after) if self.place else after


def _in_the_whole(place: Places, after: After, index: int) -> State:
    state = after(index)
    return state._replace(done=place(state.done - 1) + 1)


def _one_in_order(done: int, after: After, dropped: int, index: int) -> State:
    return _InOrderState(done, after(0), dropped)


def _in_order(
    at: After, start: int, kept: Sequence[int], dropped: int, hashing: bool, index: int
) -> State:
    done = int(kept[index]) + 1
    if hashing and index + 1 < done - start:
        dropped = _with_dropped(dropped, start, done, kept[: index + 1])
    return _InOrderState(done, at(done), dropped)


def _with_dropped(before: int, start: int, stop: int, kept: Sequence[int]) -> int:
    missing = np.ones(stop - start, bool)
    missing[np.array(kept, np.int64) - start] = False
    positions = (np.flatnonzero(missing) + (start + 1)).astype(np.uint64)
    return (before + int(scramble(positions).sum())) % (1 << 32)


class _AnyOrderState(NamedTuple):
    bookmark: State = None  # From the oldest input that is not done.
    done_beyond: Sequence[Any] = ()  # Runs of inputs.


class AnyOrder:
    place: Places | None = None

    def __init__(self, context: Context, source: Input, state: State) -> None:
        saved, ahead = _AnyOrderState(*state or ())
        replay = Replay(context, source, saved, ahead=True)
        self.spans = replay.spans
        self.checked_at = replay.newest
        self._oldest = self._newest = replay.oldest
        self._passed: Runs = [(start, stop) for start, stop in ahead]
        self._ahead = dict(self._passed)
        # Only ever appended to, so that a position can be a length of it rather than a copy.
        self._log = self._passed.copy()
        self._compact_at = 0
        self._trail = Trail()

    @property
    def full(self) -> bool:
        """One element is so late that resuming would replay too much."""
        return self._newest > self.checked_at and self._newest - self._oldest > _LONGEST_REPLAY

    def admit(self, span: Span) -> Runs:
        self._trail.add(span)
        self._newest = span.stop
        runs, position = [], span.start
        while self._passed and self._passed[0][0] < span.stop:
            start, stop = self._passed[0]
            runs.append((position, start))
            position = stop
            if stop > span.stop:
                break
            del self._passed[0]
        return [(start, stop) for start, stop in [*runs, (position, span.stop)] if start < stop]

    def deliver(self, runs: Runs, kept: Sequence[int]) -> After:
        oldest = self._oldest
        if len(self._log) > self._compact_at:
            self._log = _merged(run for run in self._log if run[1] > oldest)
            self._compact_at = 64 + 2 * len(self._log)
        after = partial(
            _any_order, self._trail.since(oldest), oldest, self._log, len(self._log), kept
        )
        self._log += runs
        self._ahead.update(runs)
        while self._oldest in self._ahead:
            self._oldest = self._ahead.pop(self._oldest)
        return after


def _any_order(
    at: After, oldest: int, log: Runs, logged: int, kept: Sequence[int], index: int
) -> State:
    given = np.array(kept[: index + 1])
    breaks = np.flatnonzero(np.diff(given) != 1)
    starts, stops = given[np.append(0, breaks + 1)], given[np.append(breaks, index)] + 1
    runs = _merged(
        [(-1, oldest), *log[:logged], *zip(starts.tolist(), stops.tolist(), strict=True)]
    )
    marks = Mark(runs[0][1], at), Mark(runs[-1][1], at)
    return _AnyOrderState(bookmark(*marks), runs[1:])


def _merged(runs: Iterable[tuple[int, int]]) -> Runs:
    merged: Runs = []
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged
