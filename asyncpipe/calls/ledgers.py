"""The position of a map: which of its inputs have been delivered."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from asyncpipe.core.chunk import After, State, spaced
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import scramble
from asyncpipe.core.spans import Mark, Replay, Span, Trail, bookmark, spans

Runs = list[tuple[int, int]]

_LONGEST_REPLAY = 1 << 17


class InOrder:
    """State: `[inputs done, upstream's state there, a hash of the positions dropped]`.

    The hash lets a replay downstream notice that it was not given the same elements.
    """

    def __init__(self, context: Context, source: Node, state: State, *, bare: bool) -> None:
        self._bare = bare  # The state is upstream's alone.
        done, upstream, dropped = (0, state, 0) if bare else state or (0, None, 0)
        self._done: int = done
        self._hash: int = dropped
        self._hashing = context.lineage.replayed
        self._trail = Trail()
        self.spans = spans(context.open(source, upstream), self._done, upstream)
        self.full = False

    def admit(self, span: Span) -> Runs:
        """Which of the span's inputs are still to be done."""
        self._trail.add(span)
        return [(span.start, span.stop)]

    def deliver(self, runs: Runs, kept: Sequence[int]) -> After:
        """The inputs in `runs` are done, and those at `kept` give one output each."""
        start, self._done = self._done, runs[-1][1]
        at, before = self._trail.since(start), self._hash
        if self._bare:
            return partial(spaced, at, start + 1, 1)
        if self._hashing and len(kept) < self._done - start:
            self._hash = _with_dropped(before, start, self._done, kept)
        return partial(_in_order, at, start, kept, before, self._hashing)


def _in_order(
    at: After, start: int, kept: Sequence[int], dropped: int, hashing: bool, index: int
) -> State:
    done = int(kept[index]) + 1
    if hashing and index + 1 < done - start:
        dropped = _with_dropped(dropped, start, done, kept[: index + 1])
    return [done, at(done), dropped]


def _with_dropped(before: int, start: int, stop: int, kept: Sequence[int]) -> int:
    missing = np.ones(stop - start, bool)
    missing[np.array(kept, np.int64) - start] = False
    positions = (np.flatnonzero(missing) + (start + 1)).astype(np.uint64)
    return (before + int(scramble(positions).sum())) % (1 << 32)


class AnyOrder:
    """State: `[bookmark from the oldest input not done, the runs of inputs done beyond it]`."""

    def __init__(self, context: Context, source: Node, state: State) -> None:
        saved, ahead = state or (None, [])
        replay = Replay(context, source, saved)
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
    return [bookmark(*marks), [list(run) for run in runs[1:]]]


def _merged(runs: Iterable[tuple[int, int]]) -> Runs:
    merged: Runs = []
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged
