"""Resuming a stage that held elements, by reading that stretch of its input again.

This is the one place that checks whether a replay has given the same elements.
"""

import logging
import os
import threading
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import NamedTuple

from asyncpipe.core.chunk import After, State, constant
from asyncpipe.core.context import Context, Input
from asyncpipe.core.errors import StateError
from asyncpipe.core.history import (
    NO_HISTORY,
    FileLog,
    History,
    checksum,
    history_of,
    noted,
    without_note,
)
from asyncpipe.core.node import Node
from asyncpipe.core.spans import Mark, Span, Spans, spans
from asyncpipe.core.stopping import Stopped

WAY_OUT = "Start the epoch again with iterate(epoch=state['epoch'])"

_LOG_EVERY_SECONDS = 5.0
_MOST_NAMED = 10

_working_out = threading.local()

logger = logging.getLogger("asyncpipe")


class Bookmark(NamedTuple):
    """Where a replay starts, and how to tell that it has arrived where the saved run stood."""

    oldest: int = 0
    oldest_state: State = None
    newest: int = 0
    newest_checksum: int = 0


def bookmark(oldest: Mark, newest: Mark) -> State:
    """The state of a stage that holds elements from `oldest` on, and has read up to `newest`."""
    is_outermost = not hasattr(_working_out, "states")
    if is_outermost:
        _working_out.states = {}
    try:
        last = _state_of(newest)
        first = last if oldest.position == newest.position else _state_of(oldest)
    finally:
        if is_outermost:
            del _working_out.states
    saved = Bookmark(oldest.position, first, newest.position, checksum(last))
    history = history_of(last).minus(history_of(first))
    if first is last:
        return noted(saved, history)
    return {"at": saved, "history": list(history), "newest": last}


def trimmed(state: State, keeps_newest: bool) -> State:
    """Only a hand-over needs the state at a bookmark's newest element, and none inside another."""
    if isinstance(state, list | tuple):
        return [trimmed(part, keeps_newest) for part in state]
    if not isinstance(state, dict):
        return state
    if "newest" in state and keeps_newest:
        return state | {"at": trimmed(state["at"], False), "newest": trimmed(state["newest"], True)}
    if "newest" in state:
        return noted(trimmed(state["at"], False), History(*state["history"]))
    return {key: trimmed(part, keeps_newest and key == "at") for key, part in state.items()}


def _state_of(mark: Mark) -> State:
    """Each bookmark needs two states upstream, which would double the work with every stage."""
    states = _working_out.states
    if mark not in states:
        states[mark] = mark.state()
    return states[mark]


class Replay:
    """Opens an input at a `bookmark`, or at its start for None.

    The stage must give nothing until it has read up to `newest`, where the replay is checked.
    `spans` behaves at `stop()` like `Context.open` or, with `ahead`, like `Context.open_ahead`.
    """

    def __init__(
        self, context: Context, source: Node | Input, saved: State, *, ahead: bool = False
    ) -> None:
        self._saved = Bookmark(*without_note(saved)[0] or ())
        self._history = history_of(saved)
        self.oldest, state, self.newest, _ = self._saved
        self.origin = Mark(self.oldest, partial(constant, state))
        self._context, self._ahead = context, ahead
        self._log = FileLog(context.files_read)
        upstream = context.descend(replayed=True)
        if self.newest > self.oldest:
            upstream.files_read = self._log
        open_input = source.open_ahead if isinstance(source, Node) else source
        self.spans = self._checked(spans(open_input(upstream, state), self.oldest, state))
        context.scope.streams[self] = self.spans

    async def _checked(self, source: Spans) -> Spans:
        name, logged = self._context.meter.name, monotonic()
        arrived = self.newest == self.oldest
        try:
            async with aclosing(source):
                async for span in source:
                    if not arrived and span.stop >= self.newest:
                        self._check(span)
                        arrived = True
                    elif not arrived and monotonic() - logged > _LOG_EVERY_SECONDS:
                        done, total = span.stop - self.oldest, self.newest - self.oldest
                        logger.warning("resuming %s: read %d of %d again", name, done, total)
                        logged = monotonic()
                    yield span
                    del span
        except Stopped:
            # Before it has arrived, the stage holds elements that the saved run has delivered.
            if self._ahead or not arrived or not self._context.status.drain():
                raise
        if not arrived:
            raise went_another_way(name, None, self._log)

    def _check(self, span: Span) -> None:
        state = span.at(self.newest)
        difference = history_of(state).differs_by(self._history)
        if difference not in (None, NO_HISTORY) or checksum(state) != self._saved.newest_checksum:
            raise went_another_way(self._context.meter.name, difference, self._log)
        self._log.close()


def went_another_way(stage: str, difference: History | None, log: FileLog) -> StateError:
    """`difference` is between the histories of the two runs, if both are known."""
    files = log.by_identity()
    cause = "A filter decided otherwise, or a skipped error did not recur"
    if files and (difference is None or difference.versions):
        versions = {identity: version for identity, (_, version) in files.items()}
        changed = difference and difference.changed_file(versions)
        names = sorted((name for name, _ in files.values()), key=_modified, reverse=True)
        listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        if changed:
            cause = f"{files[changed][0]} has changed"
        else:
            cause += f", or one or more of these files changed (newest first): {listed}"
    return StateError(
        f"cannot resume exactly: {stage} read its input again and got other elements than the "
        f"saved run did. {cause}. {WAY_OUT}"
    )


def around(at: After, position: int) -> State:
    """The bookmark of a stage that is part of the way through one input."""
    return bookmark(Mark(position, at), Mark(position + 1, at))


def _modified(name: str) -> float:
    try:
        return os.path.getmtime(name)
    except OSError:
        return 0.0
