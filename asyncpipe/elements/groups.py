"""The stream of groups that a rule forms, from which every kind of batch is collated."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, Stream, join, refused
from asyncpipe.core.context import Context, Input
from asyncpipe.core.errors import ElementError
from asyncpipe.core.faults import locate
from asyncpipe.core.replay import Replay
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.core.spans import Span, Spans, spans
from asyncpipe.core.stopping import Stopped, cut_short
from asyncpipe.elements.grouping import BucketsState, Rule
from asyncpipe.elements.scheduler import schedule

_READ_AHEAD_FOR_TIMEOUT = 1024


class Grouping(NamedTuple):
    rule: Callable[..., Rule]
    drop_remainder: bool = False
    timeout: float | None = None
    reorders: bool = False  # Its groups are not consecutive, so it resumes by a replay.


async def groups(
    context: Context, source: Input, state: State, grouping: Grouping, *, is_last: bool
) -> Stream:
    """At an error, as at the end, the incomplete groups are given first.

    With `is_last`, nothing downstream depends on where a group ends, so one may end early.
    """
    if grouping.reorders:
        rule, saved = grouping.rule(state), BucketsState(*state or ()).bookmark
        inputs = Replay(context, source, saved, ahead=True).spans
    else:
        rule, inputs = grouping.rule(), spans(source(context, state), 0, state)
    if grouping.timeout is None:
        steps = _until_full(context, rule, inputs)
    else:
        steps = schedule(rule, _Buffered(context, rule, inputs), grouping.timeout)
    error = None
    try:
        async with aclosing(steps):
            async for _ in steps:
                yield _take_full(rule)
    except BaseException as caught:
        if is_our_cancel(caught):
            raise
        error = caught
    if rule.full:
        yield _take_full(rule)
    # A group that ends early is one that the unbroken run never forms.
    is_exact = error is None or (is_last and not grouping.reorders)
    if isinstance(error, Stopped):
        is_due = is_exact or (context.status.may_be_live and rule.position >= rule.replayed_until)
    else:
        is_due = not (error and grouping.reorders)
    while is_due and not grouping.drop_remainder and rule.oldest is not None:
        group = rule.flush_at_end()
        yield group if is_exact else group._replace(after=_ended_early(context, error))
    if error is not None:
        raise error


def _ended_early(context: Context, error: BaseException | None) -> After:
    if isinstance(error, Stopped):
        return cut_short(context.meter.kind)
    reason = f"this batch ended early, because of {error!r}. Use an earlier state"
    return partial(refused, reason)


async def _until_full(context: Context, rule: Rule, inputs: Spans) -> AsyncGenerator[None, None]:
    async with aclosing(inputs):
        async for span in inputs:
            _add(context, rule, span)
            del span
            if rule.full:
                yield


class _Buffered:
    """A task of its own waits for the input, since a timeout must not cancel that."""

    def __init__(self, context: Context, rule: Rule, inputs: Spans) -> None:
        size = _READ_AHEAD_FOR_TIMEOUT if rule.keyed else rule.appetite
        self._context, self._buffer = context, Buffer(context, _as_chunks(inputs), size)
        self.changed = self._buffer.arrived

    async def offer(self, rule: Rule) -> bool:
        while self._buffer.ready and not rule.full:
            if (chunk := self._buffer.take(everything=False)) is None:
                return False
            _add(self._context, rule, (chunk.tickets or [])[0])
        return True

    def may_flush(self, rule: Rule) -> bool:
        return rule.keyed or not rule.full  # Full buckets must not keep a rare one waiting.


async def _as_chunks(source: Spans) -> Stream:
    """For a Buffer: each span rides in place of the tickets, which only a service has."""
    async with aclosing(source):
        async for span in source:
            yield Chunk(span.items, span.at, [span])


def _add(context: Context, rule: Rule, span: Span) -> None:
    try:
        rule.add(span)
    except ElementError as error:
        raise locate(error, context, f"at element {rule.position}") from None


def _take_full(rule: Rule) -> Chunk:
    chunk = join(list(rule.full))
    rule.full.clear()
    return chunk
