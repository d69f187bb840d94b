"""The batches of a service: their tickets, and how late each is formed."""

import contextvars
from collections import Counter, deque
from contextlib import aclosing
from functools import partial
from typing import Any

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.calls.options import Calls
from asyncpipe.core import faults
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream, Ticket
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.node import Node
from asyncpipe.core.spans import Span
from asyncpipe.elements.grouping import Rule
from asyncpipe.elements.scheduler import schedule
from asyncpipe.serving.isolation import collate_alike
from asyncpipe.serving.requests import Backlog, Entry, has_left
from asyncpipe.stages.batch import Batch

_OVERTAKEN = 256  # A rare bucket leaves, full or not, once this many requests have passed it.


class Line(Backlog):
    """The requests that wait for a batch, and the count of batches between here and unbatch."""

    def __init__(self) -> None:
        super().__init__()
        self.alone: deque[Entry] = deque()
        self.in_flight = 0
        self.sizes: Counter[int] = Counter()
        self.later_calls: list[Calls] = []  # Those between here and unbatch.
        self.last_calls = Calls()  # Of the last function among them.

    @property
    def has_room(self) -> bool:
        """One more full batch may be on its way than the functions can take together."""
        return self.in_flight <= (sum(calls.width for calls in self.later_calls) or 1)

    @property
    def is_idle(self) -> bool:
        return self.in_flight < self.last_calls.width


class BatchTicket:
    """The callers in one batch. If it fails, each goes round again in a batch of their own."""

    __slots__ = ("_items", "_line", "_members", "variables", "worked_on")
    late = False

    def __init__(self, line: Line, items: list[Any], members: list[Ticket]) -> None:
        self._line, self._items, self._members = line, items, members
        self.worked_on = False
        self.variables = contextvars.copy_context()  # The service's own, and so no caller's.
        line.in_flight += 1

    @property
    def abandoned(self) -> bool:
        # Until work has gone into it, a batch is cheap to form again without those who left.
        left = [member.abandoned for member in self._members]
        return all(left) if self.worked_on else any(left)

    def __len__(self) -> int:
        return len(self._members)

    def fail(self, error: BaseException) -> None:
        entries = list(zip(self._items, self._land(), strict=True))
        if type(error) is Abandoned:
            self._line.waiting.extendleft(reversed(entries))
        elif len(entries) > 1:
            self._line.alone += entries
        else:
            entries[0][1].fail(error)

    def dissolve(self, results: int) -> list[Ticket]:
        """The members, in order, if there is one result for each."""
        if results != len(self._members):
            raise ElementError(
                f"a batch of {len(self._members)} requests gave {results} results: between batch "
                "and unbatch, each function must return one result for each input, in order. "
                "A tuple stands for fields, so return a list of results"
            )
        return self._land()

    def _land(self) -> list[Ticket]:
        self._line.in_flight -= 1
        self._line.changed.wake()
        return self._members


class ServedBatch(Node):
    """Forms each batch as late as possible: a full one if there is room, a part only if idle."""

    def __init__(self, batch: Batch) -> None:
        self.kind = batch.kind
        super().__init__(batch.source)
        self._batch, self.line = batch, Line()

    def run(self, context: Context, state: State) -> Stream:
        batch, collate = self._batch, self._batch.collator(context)
        if batch.is_ours:
            collate = partial(collate_alike, collate)
        return batch.collated(context, self._groups, None, collate)

    async def _groups(self, context: Context, state: State) -> Stream:
        grouping, line = self._batch.grouping, self.line
        rule = grouping.rule()
        intake = _Intake(context, self._batch.elements(context, None), line, rule)
        async with aclosing(schedule(rule, intake, grouping.timeout or 0.0)) as steps:
            async for _ in steps:
                if live := [
                    each for each in _entries(rule.full.popleft()) if not has_left(each[1])
                ]:
                    items, members = [item for item, _ in live], [member for _, member in live]
                    line.sizes[len(live)] += 1
                    yield Chunk([items.copy()], NO_STATE, [BatchTicket(line, items, members)])
                    del items, members
                del live


class _Intake:
    """Requests stay in the line, where they can still be reordered, until a batch needs them."""

    def __init__(self, context: Context, source: Stream, line: Line, rule: Rule) -> None:
        self._context, self._line, self.changed = context, line, line.changed
        self._buffer = Buffer(context, source, rule.appetite, arrived=line.changed)

    async def offer(self, rule: Rule) -> bool:
        line, buffer = self._line, self._buffer
        while True:
            if buffer.ready and len(line.waiting) < 2 * rule.appetite:
                if (chunk := buffer.take()) is None:
                    return False
                line.waiting += zip(chunk.items, chunk.tickets or (), strict=True)
                del chunk
            if not line.has_room:
                await line.changed.wait()
                continue
            while line.waiting and not rule.full and not line.alone:
                await self._add(rule)
            oldest = rule.oldest
            if line.alone:
                item, ticket = line.alone.popleft()
                rule.full.appendleft(Chunk([[item]], NO_STATE, [[ticket]]))
            elif oldest is not None and rule.position - oldest > max(_OVERTAKEN, 4 * rule.appetite):
                rule.full.appendleft(rule.flush())
            if rule.full or not buffer.ready:
                return True

    def may_flush(self, rule: Rule) -> bool:
        return not rule.full and self._line.is_idle

    async def _add(self, rule: Rule) -> None:
        context, line = self._context, self._line
        held = 0 if rule.keyed or rule.oldest is None else rule.position - rule.oldest
        offered = line.take(rule.appetite - held)
        items, tickets, start = [e[0] for e in offered], [e[1] for e in offered], rule.position
        try:
            rule.add(Span(items, tickets, start, start + len(items), NO_STATE))
        except ElementError as error:
            index = rule.position - start
            line.waiting.extendleft(reversed(offered[index + 1 :]))
            await faults.report(
                context, "raise", error, items[index], "at a request", tickets[index]
            )


def _entries(group: Chunk) -> list[Entry]:
    """A chunk holds one group here, since the rule is offered no more than one needs."""
    return list(zip(group.items[0], (group.tickets or [])[0], strict=True))
